"""Policies that score candidates one pick at a time, which `apl train` trains across tasks. `learned` is one."""
