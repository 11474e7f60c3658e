"""`apl noise`: JoAPR's experiment on wrong labels.

`apl train`: an agent that learns across tasks.
"""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from apl_app.commands import options as flags
from apl_app.commands.datasets import DataRoot, Size
from apl_app.commands.options import Switch, assign, option, split, split_paths
from apl_gym.errors import InputError

Number = TypeVar("Number", int, float)


def noise(
    data: Annotated[str, option("Names of sets, or paths, with commas between. See `apl data`.", True)] = "demo",
    data_root: DataRoot = None,
    learner: Annotated[str, option("residual, coop or cocoop; the last two are far slower.", True)] = "residual",
    training: Annotated[str, option("Ways of training, with commas between.", "plain,gce,joapr,joapr_star")] = "",
    noise: Annotated[str, option("Kinds of noise.", "symmetric,pair")] = "",
    noise_rate: Annotated[str, option("Shares of wrong labels, as 0,0.5 or 50%.", "0 to 75% by 12.5, and 100%")] = "",
    shots: Annotated[str, option("Numbers of labels for each class.", "16; also 2, 4 and 8 at 50%")] = "",
    seeds: Annotated[int, option("Runs of each.", True, min=1)] = 3,
    out: Annotated[Path, option("The folder for noise.csv, which a rerun continues.", True)] = Path("results"),
    backbone: flags.Backbone = None,
    preset: Annotated[str | None, option("`paper` is the published schedule and warm-up.")] = None,
    descriptions: Annotated[str | None, option("builtin, or a JSON file.", "none, with either preset")] = None,
    template: flags.Template = None,
    evaluate_on: flags.EvaluateOn = None,
    views: Annotated[int | None, option("Augmented views of each image; only the paper's schedule uses them.")] = None,
    pool_size: Size = None,
    val_size: Size = None,
    test_size: Size = None,
    skip_unreadable: flags.SkipUnreadable = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    finer: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A finer setting, as robust.warm_up=5.")
    ] = None,
) -> None:
    """Train on a few labels a class, some of them wrong: plainly, with GCE and with JoAPR."""
    own = ("data", "training", "noise", "noise_rate", "shots", "seeds", "out", "finer", "own")
    keywords: dict[str, Any] = {name: each for name, each in locals().items() if each is not None and name not in own}

    from rich.console import Console

    from apl_bench.studies.noise import grid

    keywords["descriptions"] = None if (descriptions or "none").lower() == "none" else descriptions
    for assignment in finer or ():
        assign(keywords, assignment, [])
    cells = grid(split(noise), _numbers(noise_rate, _share, "--noise-rate"), _numbers(shots, int, "--shots"))

    from apl_bench.studies.noise import run_study, show

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    trials = run_study(
        split_paths(data),
        cells,
        trainings=split(training),
        seeds=seeds,
        keywords=keywords,
        out=out.expanduser(),
        console=console,
    )
    show(trials, console)


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _numbers(text: str, parse: Callable[[str], Number], flag: str) -> list[Number]:
    try:
        return [parse(word) for word in split(text)]
    except ValueError:
        raise InputError(f"{flag} takes numbers with commas between, not {text!r}.") from None


Banks = Annotated[str, option("Names of sets, or paths, with commas between. Each needs a validation part.", True)]
Episodes = Annotated[int, option("Episodes in all, counting earlier sittings. Whole updates only.", True, min=1)]
Finer = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A finer setting, as tasks.classes=[5,20] or psp.gamma=0.5."),
]


def train(
    agent: Annotated[str, option("learned or psp.", True)] = "learned",
    data: Banks = "demo",
    data_root: DataRoot = None,
    episodes: Episodes = 2048,
    out: Annotated[Path | None, option("The run's folder. The same command goes on in it.", "trained/AGENT")] = None,
    seed: Annotated[int, option("Fixes the tasks and the exploration.", True, min=0)] = 0,
    learner: Annotated[str | None, option("The learner inside each task.", "residual")] = None,
    reward: Annotated[str | None, option("likelihood or accuracy; for psp also hybrid.", "likelihood")] = None,
    self_training: Annotated[Switch | None, option("Inside each task.", "off")] = None,
    rounds: Annotated[int | None, option("Queries in an episode.", "drawn")] = None,
    query_size: Annotated[int | None, option("Labels in a query.", "drawn")] = None,
    backbone: Annotated[str | None, option("For data that is not embedded yet.")] = None,
    device: Annotated[str | None, option("auto, cpu, cuda or cuda:N.", "auto")] = None,
    check_every: Annotated[int, option("Episodes between scores on fixed tasks; 0 for none.", True, min=0)] = 1000,
    finer: Finer = None,
) -> None:
    """Train an agent on tasks drawn from any banks, rewarded on their validation data."""
    given: dict[str, Any] = {
        "data_root": data_root,
        "learner": learner,
        "reward": reward,
        "backbone": backbone,
        "device": device,
    }
    given |= {"rounds": rounds, "query_size": query_size}
    keywords: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if self_training is not None:
        keywords["self_training"] = self_training is Switch.on
    for assignment in finer or ():
        assign(keywords, assignment, [agent])
    out = (out or Path("trained", agent)).expanduser()

    from rich.console import Console

    from apl_bench.studies import train as loop
    from apl_bench.studies.train import Recipe

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        file = loop.train(Recipe(agent, split_paths(data), seed, keywords), episodes, out, console, check_every)
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from the last checkpoint.")
        raise typer.Exit(130) from None
    use = ["apl", "compare", "--agents", f"{agent},herding", "--set", f"{agent}.checkpoint={file}"]
    console.print(f"Wrote {file}. To use it, add your --data and --learner to:\n  {shlex.join(use)}")
