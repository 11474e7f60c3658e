"""The commands `apl noise` and `apl train`. Each checks its flags before it imports torch."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from apl_app.commands import options
from apl_app.commands.datasets import DataRoot, Size
from apl_app.commands.options import Switch, given_flags, option, plain_console, split, split_or_none, split_paths
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.plugins import check_plugin_name, is_plugin

TRAINABLE_AGENTS = ("learned", "psp")  # as in `apl_bench.studies.train`, which imports torch

Number = TypeVar("Number", int, float)
Banks = Annotated[
    str, option("Data sets, by name or path, with commas between. Each needs pool labels and a validation part.", True)
]
Episodes = Annotated[
    int, option("Episodes to reach, counting those already played. It is rounded up to a whole update.", True, min=1)
]
TrainSettings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="A setting of the tasks, the agent or the environment, as tasks.classes=[5,20] or psp.gamma=0.5.",
    ),
]


def noise(
    data: Annotated[str, option("Data sets, by name or path, with commas between. See `apl data`.", True)] = "demo",
    data_root: DataRoot = None,
    learner: Annotated[
        str, option("residual, coop or cocoop (both far slower), or module:Class for a GradientLearner.", True)
    ] = "residual",
    training: Annotated[str, option("Ways of training, with commas between.", "plain,gce,joapr,joapr_star")] = "",
    noise: Annotated[str, option("Kinds of label noise, with commas between.", "symmetric,pair")] = "",
    noise_rate: Annotated[str, option("Shares of wrong labels, as 0,0.5 or 50%.", "0 to 75% by 12.5, and 100%")] = "",
    shots: Annotated[str, option("Numbers of labels for each class.", "16; also 2, 4 and 8 at 50%")] = "",
    seeds: Annotated[int, option("Runs of each combination.", True, min=1)] = 3,
    out: Annotated[Path, option("The folder for noise.csv, which a rerun continues.", True)] = Path("results"),
    backbone: options.Backbone = None,
    preset: Annotated[str | None, option("`paper` gives the published schedule and warm-up.")] = None,
    descriptions: Annotated[
        str | None, option("Class descriptions: builtin, or a JSON file.", "none, with either preset")
    ] = None,
    template: options.Template = None,
    evaluate_on: options.EvaluateOn = None,
    views: Annotated[int | None, option("Augmented views of each image; only the paper's schedule uses them.")] = None,
    pool_size: Size = None,
    val_size: Size = None,
    test_size: Size = None,
    skip_unreadable: options.SkipUnreadable = None,
    path_column: options.PathColumn = None,
    label_column: options.LabelColumn = None,
    sheet: options.Sheet = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    precision: options.Precision = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Any other setting of the environment, as robust.warm_up=5."),
    ] = None,
) -> None:
    """Train on a few labels a class, some of them wrong: plainly, with GCE and with JoAPR."""
    from apl_bench.studies.noise_grid import TRAININGS, check_study_keywords, noise_grid
    from apl_gym.config.overrides import apply_assignments

    flags = {
        "data_root": data_root,
        "learner": learner,
        "backbone": backbone,
        "preset": preset,
        "descriptions": descriptions or "none",
        "template": template,
        "evaluate_on": evaluate_on,
        "views": views,
        "pool_size": pool_size,
        "val_size": val_size,
        "test_size": test_size,
        "skip_unreadable": skip_unreadable,
        "path_column": path_column,
        "label_column": label_column,
        "sheet": sheet,
        "pixel_range": pixel_range,
        "device": device,
        "precision": precision,
    }
    keywords = apply_assignments(given_flags(flags), assignments or ())
    conditions = noise_grid(split(noise), _numbers(noise_rate, _share, "--noise-rate"), _numbers(shots, int, "--shots"))
    trainings = split(training) or TRAININGS
    check_study_keywords(keywords, trainings)

    from apl_bench.runner.grid import plugins_beside
    from apl_bench.studies.noise import print_trials, run_study

    console = plain_console()
    with plugins_beside(None):
        trials = run_study(
            split_paths(data),
            conditions,
            trainings=trainings,
            seeds=seeds,
            keywords=keywords,
            out=out.expanduser(),
            console=console,
        )
    print_trials(trials, console)


def train(
    agent: Annotated[
        str, option("The agent to train: learned, psp, or module:Class for a CandidatePolicy.", True)
    ] = "learned",
    data: Banks = "demo",
    data_root: DataRoot = None,
    episodes: Episodes = 2048,
    out: Annotated[Path | None, option("The run's folder. The same command resumes in it.", "trained/AGENT")] = None,
    seed: Annotated[int, option("Fixes the tasks and the exploration.", True, min=0)] = 0,
    learner: Annotated[str | None, option("The learner inside each task: a name, or module:Class.", "residual")] = None,
    reward: Annotated[
        str | None,
        option(
            "The gain in validation accuracy or likelihood, or module:Class; for psp also hybrid.",
            "accuracy; for psp likelihood",
        ),
    ] = None,
    oracle: options.Oracle = None,
    wrappers: options.Wrappers = None,
    rules: options.Rules = None,
    self_training: Annotated[Switch | None, option("Whether each task's learner gets pseudo-labels.", "off")] = None,
    rounds: Annotated[int | None, option("Queries in an episode.", "8; for psp drawn for each task")] = None,
    query_size: Annotated[int | None, option("Labels in a query.", "drawn for each task")] = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    check_every: Annotated[
        int, option("Episodes between evaluations on 32 fixed tasks; 0 for none.", True, min=0)
    ] = 1000,
    assignments: TrainSettings = None,
) -> None:
    """Train an agent on tasks drawn from any banks, rewarded on their validation data."""
    from apl_gym.config.names import check_keywords
    from apl_gym.config.overrides import apply_assignments

    if is_plugin(agent):
        check_plugin_name(agent, "agent")
    elif agent not in TRAINABLE_AGENTS:
        raise unknown_name("agent to train", agent, TRAINABLE_AGENTS)
    flags = {
        "data_root": data_root,
        "learner": learner,
        "reward": reward,
        "oracle": oracle,
        "wrappers": split_or_none(wrappers),
        "rules": split_or_none(rules),
        "backbone": backbone,
        "device": device,
        "rounds": rounds,
        "query_size": query_size,
        "self_training": None if self_training is None else self_training is Switch.on,
    }
    keywords = apply_assignments(given_flags(flags), assignments or (), [agent])
    # `rounds` belongs to the tasks here, and may be a range.
    not_of_the_env = (agent, "tasks", "rounds")
    check_keywords(
        {name: value for name, value in keywords.items() if name not in not_of_the_env and value is not None}
    )
    out = (out or Path("trained", re.sub("[.:]", "-", agent))).expanduser()  # Windows refuses a colon

    from apl_bench.runner.grid import plugins_beside
    from apl_bench.studies import train as training

    console = plain_console()
    try:
        with plugins_beside(None):
            run = training.TrainingRun(agent, split_paths(data), seed, keywords)
            file = training.train(run, episodes, out, console, check_every)
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from the last checkpoint.")
        raise typer.Exit(130) from None
    *to_add, last = ["--data", "--learner", *(f"--{name}" for name in ("wrappers", "rules") if keywords.get(name))]
    console.print(f"Wrote {file}. To use it, add your {', '.join(to_add)} and {last} to:\n  {run.comparison(file)}")


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _numbers(text: str, parse: Callable[[str], Number], flag: str) -> list[Number]:
    try:
        return [parse(word) for word in split(text)]
    except ValueError:
        raise InputError(f"{flag} takes numbers with commas between, not {text!r}.") from None
