"""Check the labelling tool's estimate of accuracy, and its answer to junk. docs/results.md has the method."""

from apl_app.cli import run_alone
from apl_perf.label_trust import label_trust

if __name__ == "__main__":
    run_alone(label_trust)
