"""Score agents on each family of tasks, beside `herding` and the family's best rule. docs/results.md has the table."""

from apl_app.cli import run_alone
from apl_perf.families import families

if __name__ == "__main__":
    run_alone(families)
