"""The `apl` command."""
