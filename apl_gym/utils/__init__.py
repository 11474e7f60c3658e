"""Plumbing that every package shares: files, text, devices, progress and plug-ins."""
