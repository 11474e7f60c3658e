"""Measurements of speed, memory and accuracy. They run from a clone, and are not in the wheel."""
