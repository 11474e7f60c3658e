"""Embeddings of a data set: computed once, then all that an episode touches."""
