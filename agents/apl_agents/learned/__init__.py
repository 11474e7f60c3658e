"""A policy that is trained across tasks."""
