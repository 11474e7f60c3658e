"""Studies with commands of their own: wrong labels, and training across tasks."""
