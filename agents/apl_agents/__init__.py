"""Sampling agents."""
