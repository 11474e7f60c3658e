"""Set `apl compare`'s estimate of the time beside the time that runs take. docs/results.md has the method."""

from apl_app.cli import run_alone
from apl_perf.estimates import estimates

if __name__ == "__main__":
    run_alone(estimates)
