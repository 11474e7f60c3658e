"""Plays an experiment into a folder: here, in several processes, or on a cluster."""
