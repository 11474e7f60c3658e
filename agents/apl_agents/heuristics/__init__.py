"""Agents that follow a fixed rule, and learn nothing from rewards."""
