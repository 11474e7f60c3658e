"""The parts of an active-learning round, free of Gymnasium's interface."""
