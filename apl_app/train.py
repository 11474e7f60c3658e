"""`apl train`: an agent that learns across tasks."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from apl_app.data import DataRoot
from apl_app.flags import Switch, assign, option, split_paths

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

    from apl_bench.training import loop
    from apl_bench.training.recipe import Recipe

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        file = loop.train(Recipe(agent, split_paths(data), seed, keywords), episodes, out, console, check_every)
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from the last checkpoint.")
        raise typer.Exit(130) from None
    use = ["apl", "compare", "--agents", f"{agent},herding", "--set", f"{agent}.checkpoint={file}"]
    console.print(f"Wrote {file}. To use it, add your --data and --learner to:\n  {shlex.join(use)}")
