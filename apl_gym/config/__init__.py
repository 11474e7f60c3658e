"""The settings of the environment and the learners, and how they are overridden."""
