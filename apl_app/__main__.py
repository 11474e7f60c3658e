"""`python -m apl_app` is the `apl` command."""

from apl_app.cli import app

app(prog_name="apl")
