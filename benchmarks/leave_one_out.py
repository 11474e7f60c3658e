"""Judge `learned` on sets that it was not trained on. docs/results.md has the method."""

from apl_app.cli import run_alone
from apl_perf.leave_one_out import leave_one_out

if __name__ == "__main__":
    run_alone(leave_one_out)
