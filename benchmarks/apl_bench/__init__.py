"""Comparisons of agents, and the speed benchmark."""
