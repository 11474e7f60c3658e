"""Check the report's bootstrap intervals and its counts of more seeds on simulated runs. See docs/results.md."""

from apl_app.cli import run_alone
from apl_perf.intervals import intervals

if __name__ == "__main__":
    run_alone(intervals)
