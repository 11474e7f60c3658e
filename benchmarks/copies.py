"""Measure the search for near copies on folders of images. docs/results.md has the method."""

from apl_app.cli import run_alone
from apl_perf.copies import copies

if __name__ == "__main__":
    run_alone(copies)
