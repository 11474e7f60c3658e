"""The training loop: collect, learn, log, save."""

from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.utils.tensorboard import SummaryWriter

from apl_bench.training.course import derived_seed
from apl_bench.training.folder import RunFolder
from apl_bench.training.held_out import area
from apl_bench.training.recipe import Recipe
from apl_gym.errors import InputError

CHECK_TASKS = 32
_TRAINING, _CHECKING = 0, 1  # streams of seeds


def train(recipe: Recipe, episodes: int, out: Path, console: Console, check_every: int = 1000) -> Path:
    """Train until `episodes` are played, counting those of earlier sittings in `out`. Gives the agent's file."""
    with RunFolder(out, recipe.record()) as folder:
        done = _resume(recipe, folder)
        if done >= episodes:
            console.print(f"{out} has been trained for {done} episodes already. Raise --episodes to go on.")
            return folder.agent_file
        console.print(f"Going on from episode {done}." if done else f"Training {recipe.agent} in {out}.")
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # Purging drops what a killed sitting logged after its last checkpoint.
        with (
            SummaryWriter(out / "logs", purge_step=done + 1 if done else 0, flush_secs=10) as log,
            Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        ):
            bar = progress.add_task("episodes", total=episodes, completed=done)
            if check_every and not done:
                _report_check(recipe, done, log, console)
            while done < episodes:
                before, done = done, _advance(recipe, done, folder, log)
                progress.update(bar, completed=done)
                if check_every and (done >= episodes or done // check_every > before // check_every):
                    _report_check(recipe, done, log, console)
                elif not console.is_terminal and 10 * done // episodes > 10 * before // episodes:
                    console.print(f"episode {done} of {episodes}")
        return folder.agent_file


def check(recipe: Recipe) -> float:
    """The mean area under the validation curves of some tasks, which are the same at every check."""
    seeds = (derived_seed(recipe.seed, _CHECKING, number) for number in range(CHECK_TASKS))
    return float(np.mean([area(recipe.course.agent, recipe.sampler, seed) for seed in seeds]))


def _resume(recipe: Recipe, folder: RunFolder) -> int:
    if not (checkpoints := folder.checkpoints()):
        return 0
    done, latest = max(checkpoints.items())
    try:
        recipe.course.load(latest, done)
    except InputError as error:
        raise InputError(f"{error} Delete it to go on from the checkpoint before it.") from None
    folder.publish()
    return done


def _advance(recipe: Recipe, done: int, folder: RunFolder, log: SummaryWriter) -> int:
    collected, learned = recipe.course.advance(derived_seed(recipe.seed, _TRAINING, done))
    done += collected.n_collected_episodes
    figures = {"return": collected.returns.mean(), "steps_per_second": collected.collect_speed}
    for name, value in (figures | learned.get_loss_stats_dict()).items():
        log.add_scalar(f"train/{name}", value, done)
    folder.save(done, lambda path: recipe.course.save(path, recipe.command(done)))
    return done


def _report_check(recipe: Recipe, done: int, log: SummaryWriter, console: Console) -> None:
    score = check(recipe)
    log.add_scalar("check/area", score, done)
    console.print(f"episode {done}: area {score:.2%} on the validation data of {CHECK_TASKS} fixed tasks")
