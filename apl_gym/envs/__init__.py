"""The Gymnasium environment, its keywords, its rendering, and random tasks to give it."""
