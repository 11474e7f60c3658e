"""The Gymnasium environment, its picture, and the tasks that it can be given."""
