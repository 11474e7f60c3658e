"""Time the batched environment beside the single one. docs/results.md has the figures."""

from apl_app.cli import run_alone
from apl_perf.batch_speed import batch_speed

if __name__ == "__main__":
    run_alone(batch_speed)
