"""Labelling by a person: the answers on disk, and the learner that is fitted to them. It needs no agent or server."""
