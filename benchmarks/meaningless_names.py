"""Compare learners that are given meaningless class names with learners of the labels alone. See docs/results.md."""

from apl_app.cli import run_alone
from apl_perf.meaningless_names import meaningless_names

if __name__ == "__main__":
    run_alone(meaningless_names)
