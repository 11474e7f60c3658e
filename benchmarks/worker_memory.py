"""Show how much memory each env of a vector env takes for itself. docs/results.md has the method."""

from apl_app.cli import run_alone
from apl_perf.worker_memory import worker_memory

if __name__ == "__main__":
    run_alone(worker_memory)
