"""Show whether memory stays level over many episodes, or over a long one. docs/results.md has the method."""

from apl_app.cli import run_alone
from apl_perf.episode_memory import episode_memory

if __name__ == "__main__":
    run_alone(episode_memory)
