"""Reinforcement learning across episodes: the trainers behind `apl train`, and their algorithms."""
