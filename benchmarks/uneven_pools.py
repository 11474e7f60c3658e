"""Compare the `transductive` and `residual` learners on uneven pools. docs/results.md has the method."""

from apl_app.cli import run_alone
from apl_perf.uneven_pools import uneven_pools

if __name__ == "__main__":
    run_alone(uneven_pools)
