"""Time the comparison's own overhead, and two jobs against one. docs/results.md has the figures."""

from apl_app.cli import run_alone
from apl_perf.scaling import scaling

if __name__ == "__main__":
    run_alone(scaling)
