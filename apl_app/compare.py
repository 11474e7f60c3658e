"""`apl compare`: agents side by side, on the same seeds, splits and learner."""

import json
import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from apl_app.data import DataRoot
from apl_app.embed import Size
from apl_gym.errors import InputError


class Switch(StrEnum):
    on = "on"
    off = "off"


def _option(text: str, default: str | bool = False, **more: Any) -> Any:
    return typer.Option(help=text, show_default=default, **more)


def compare(
    context: typer.Context,
    agents: Annotated[
        str, _option("Names such as psp, random or badge_pcb, or module:Class, with commas between.", True)
    ] = "psp,badge_pcb",
    data: Annotated[str, _option("Names of sets, or paths, with commas between. See `apl data`.", True)] = "demo",
    data_root: DataRoot = None,
    learner: Annotated[str, _option("coop learns prompts; residual is far faster, and needs no model.", True)] = "coop",
    seeds: Annotated[int | None, _option("Episodes for each agent.", "5; 1 for prompts on a CPU", min=1)] = None,
    self_training: Annotated[Switch | None, _option("For every agent.", "as published: on for psp only")] = None,
    out: Annotated[Path, _option("The folder for results.csv.", True)] = Path("results"),
    backbone: Annotated[str | None, _option("An open_clip name:tag, a transformers id or a folder.")] = None,
    preset: Annotated[str | None, _option("`paper` is the published protocol; other flags override it.")] = None,
    descriptions: Annotated[str | None, _option("builtin, a JSON file, or none.")] = None,
    template: Annotated[str | None, _option('The zero-shot prompt, such as "a photo of a {}."')] = None,
    rounds: Annotated[int | None, _option("Queries in an episode.", "8")] = None,
    query_size: Annotated[int | None, _option("Labels in a query.", "the number of classes")] = None,
    initial_labels: Annotated[int | None, _option("Random labels given before the first round.", "0")] = None,
    max_candidates: Annotated[int | None, _option("Show a seeded subset of the pool each round.")] = None,
    reward: Annotated[str | None, _option("hybrid, accuracy or likelihood.", "hybrid")] = None,
    sampling: Annotated[str | None, _option("multinomial or top_k.", "multinomial")] = None,
    evaluate_on: Annotated[str | None, _option("test, or val for choosing settings.", "test")] = None,
    views: Annotated[int | None, _option("Augmented views of each pool image.", "5")] = None,
    pool_size: Size = None,
    val_size: Size = None,
    test_size: Size = None,
    skip_unreadable: Annotated[bool | None, typer.Option("--skip-unreadable", help="Leave out damaged images.")] = None,
    device: Annotated[str | None, _option("auto, cpu, cuda or cuda:N.", "auto")] = None,
    precision: Annotated[str | None, _option("auto, fp32 or bf16.", "auto")] = None,
    finer: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A finer setting, as prompt.steps=20 or psp.gamma=0.5."),
    ] = None,
) -> None:
    """Compare sampling agents by accuracy after each round, and write results.csv."""
    own = ("context", "agents", "data", "seeds", "out", "finer")
    keywords = {name: value for name, value in locals().items() if value is not None and name not in (*own, "own")}

    from rich.console import Console

    from apl_bench.comparison import run_comparison, show
    from apl_bench.plan import default_seeds, plan
    from apl_bench.results_file import ResultsFile

    if self_training is not None:
        keywords["self_training"] = self_training is Switch.on
    if descriptions is not None and descriptions.lower() == "none":
        keywords["descriptions"] = None
    agent_names = _split(agents)
    for assignment in finer or ():
        _assign(keywords, assignment, agent_names)

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    sources = [data] if os.path.exists(data) else _split(data)  # noqa: PTH110 (never raises)
    with ResultsFile(out.expanduser()) as file:
        entries = plan(agent_names, sources, keywords)
        results = run_comparison(entries, seeds or default_seeds(entries), file, console)
    show(results, console)
    if len({result.self_training for result in results}) > 1:
        matched = shlex.join([*_own_arguments(context), "--self-training", "on"])
        console.print(
            "\nThese agents differ in self-training, as published, so a gap is not due to the sampling alone. "
            f"The matched comparison is:\n  apl compare {matched}"
        )
    console.print(f"\nWrote {file.path}" + (f"; the earlier one is now {file.earlier}" if file.earlier else ""))


def _split(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _assign(keywords: dict[str, Any], assignment: str, agents: list[str]) -> None:
    """Put `group.name=value` in its place. A value is JSON if it can be, and otherwise text."""
    key, has_value, text = assignment.partition("=")
    if not has_value:
        raise InputError(f"--set takes NAME=VALUE, such as prompt.steps=20, not {assignment!r}.")
    try:
        value = json.loads(text)
    except ValueError:
        value = None if text.lower() == "none" else text
    key = key.strip()
    agent = next((name for name in agents if key.startswith(f"{name}.")), None)
    path = key.removeprefix(f"{agent}.").replace("-", "_").split(".")
    *groups, name = [agent, *path] if agent else path
    for group in groups:
        keywords = keywords.setdefault(group, {})
        if not isinstance(keywords, dict):
            raise InputError(f"--set {assignment}: {group} is not a group of settings.")
    keywords[name] = value


def _own_arguments(context: typer.Context) -> list[str]:
    """The flags that were given, rebuilt from their values."""
    words = []
    for option in context.command.params:
        value = context.params[option.name or ""]
        if value in (None, ()) or (str(value) == str(option.default) and option.name != "agents"):
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            words += option.opts[:1] if each is True else [option.opts[0], str(each)]
    return words
