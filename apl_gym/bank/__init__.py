"""Banks: a data set's embeddings, which are computed once and are all that an episode reads."""
