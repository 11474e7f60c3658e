"""The parts of an active-learning round, which the environment and the labelling tool share."""
