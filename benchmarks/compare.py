"""Compare sampling agents. This is the same program as `apl compare`."""

from apl_app.cli import run_alone
from apl_app.commands.experiments import compare

if __name__ == "__main__":
    run_alone(compare)
