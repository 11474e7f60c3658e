"""Training an agent across tasks, and judging it on sets that it has not seen."""
