"""Playing an experiment into a results folder: in this process, in several, or on a cluster."""
