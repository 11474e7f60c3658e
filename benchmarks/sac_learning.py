"""Show that PSP's actor learns to prefer the samples that are worth more. docs/results.md has the method."""

from apl_app.cli import run_alone
from apl_perf.sac_learning import sac_learning

if __name__ == "__main__":
    run_alone(sac_learning)
