"""The subcommands of `apl`."""
