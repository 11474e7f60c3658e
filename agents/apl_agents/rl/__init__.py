"""Training agents across episodes."""
