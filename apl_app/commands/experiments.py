"""`apl compare`: agents side by side, on the same seeds, splits and learner.

`apl report`: statistics, figures and tables from a folder of results.

`apl replay`: recorded runs again, from their queried ids.
"""

import atexit
import gc
import importlib
import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from apl_app.commands import options as flags
from apl_app.commands.datasets import DataRoot, Size
from apl_app.commands.options import assign, count_or_all, given, option, split, split_paths
from apl_gym.errors import AplError, InputError

if TYPE_CHECKING:
    from rich.console import Console

    from apl_bench.experiment import Experiment
    from apl_bench.runner.session import Outcome

_AGENTS = (
    "Names such as psp, random or badge_pcb, or module:Class, with commas between. With _published after it, a name "
    "is the whole published system: the paper preset, and the agent's own self-training."
)
_LEARNERS = (
    "coop, cocoop, upl and distilled learn prompts; residual and transductive are far faster, and need no model. "
    "Several, with commas between, get a table each."
)
_NOT_KEYWORDS = (
    *("context", "file", "agents", "data", "learner", "seeds", "out", "finer"),
    *("bounds", "baseline", "overlap_seeds", "jobs", "threads", "cluster", "dry_run"),
)


class SelfTraining(StrEnum):
    on = "on"
    off = "off"
    published = "published"


def compare(
    context: typer.Context,
    agents: Annotated[str, option(_AGENTS, True)] = "psp,badge_pcb",
    data: Annotated[str, option("Names of sets, or paths, with commas between. See `apl data`.", True)] = "demo-clip",
    data_root: DataRoot = None,
    learner: Annotated[str, option(_LEARNERS, True)] = "coop",
    seeds: Annotated[int | None, option("Episodes for each agent.", "5; 1 for prompts on a CPU", min=1)] = None,
    self_training: Annotated[
        SelfTraining | None, option("For every agent. `published` is on for psp and psp_pcb only.", "on")
    ] = None,
    out: Annotated[Path, option("The folder for the results. Runs that it holds are not played again.", True)] = Path(
        "results"
    ),
    backbone: flags.Backbone = None,
    preset: Annotated[str | None, option("`paper` is the published protocol; other flags override it.")] = None,
    descriptions: Annotated[str | None, option("builtin, a JSON file, or none.")] = None,
    template: flags.Template = None,
    rounds: Annotated[int | None, option("Queries in an episode.", "8")] = None,
    query_size: Annotated[int | None, option("Labels in a query.", "the number of classes")] = None,
    initial_labels: Annotated[int | None, option("Random labels given before the first round.", "0")] = None,
    max_candidates: Annotated[int | None, option("Show a seeded subset of the pool each round.")] = None,
    reward: Annotated[str | None, option("hybrid, accuracy or likelihood.", "hybrid")] = None,
    sampling: Annotated[str | None, option("multinomial or top_k.", "multinomial")] = None,
    evaluate_on: flags.EvaluateOn = None,
    views: Annotated[int | None, option("Augmented views of each pool image.", "5")] = None,
    train_views: Annotated[
        int | None, option("Cropped and flipped views of each pool image, for the paper's schedule to train on.", "0")
    ] = None,
    pool_size: Size = None,
    val_size: Size = None,
    test_size: Size = None,
    skip_unreadable: flags.SkipUnreadable = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    finer: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A finer setting, as prompt.steps=20 or psp.gamma=0.5."),
    ] = None,
    noise: Annotated[str | None, option("An oracle that errs: symmetric, pair, or a confusion matrix's file.")] = None,
    noise_rate: Annotated[float | None, option("The share of wrong answers, such as 0.25.")] = None,
    training: Annotated[str | None, option("plain, or for wrong answers gce, joapr or joapr_star.", "plain")] = None,
    shots: Annotated[str | None, option("Labels of each class given before the first round: a number, or all.")] = None,
    bounds: Annotated[
        str | None, option("Rows without queries, by labels a class: 0,8,all is zero-shot, 8-shot, fully labelled.")
    ] = None,
    baseline: Annotated[str | None, option("The agent that the others are tested against.", "random")] = None,
    overlap_seeds: Annotated[int | None, option("Seeds whose queries are set beside the heuristics'.", "1")] = None,
    jobs: Annotated[int, option("Episodes at a time, each in a process; they share out the GPUs.", True, min=1)] = 1,
    threads: Annotated[int | None, option("For each episode.", "1; every core for prompts", min=1)] = None,
    cluster: Annotated[str | None, option("A Dask scheduler's address or file.", metavar="ADDRESS")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the runs and estimate the time.")] = False,
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[EXPERIMENT]",
            help="A TOML file, or a shipped one such as leaderboard or psp-table1. Flags override it.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Compare sampling agents by accuracy after each round, and write results.csv. Run it again to resume."""
    keywords = {name: value for name, value in locals().items() if value is not None and name not in _NOT_KEYWORDS}

    _load_libraries()
    from rich.console import Console

    from apl_bench.experiment import Experiment, check_names, find_experiment, read_experiment
    from apl_bench.runner.grid import all_variants, bound_name, setting_groups

    home = None if file is None else find_experiment(file)
    experiment = Experiment() if home is None else read_experiment(home)
    listed = {
        "data": split_paths(data),
        "learners": split(learner),
        "bounds": [count_or_all(each, "--bounds") for each in split(bounds or "")],
    }
    changes: dict[str, Any] = {"seeds": seeds, "baseline": baseline, "overlap_seeds": overlap_seeds}
    changes = {name: value for name, value in changes.items() if value is not None}
    changes |= {name: value for name, value in listed.items() if given(context, name.replace("learners", "learner"))}
    names = split(agents)
    check_names("agent", names)
    if home is None:
        changes |= {"agents": names, "data": listed["data"]}
    only = names if home and given(context, "agents") else None
    known = sorted(setting_groups([*names, *(variant.agent for variant in all_variants(experiment))]))
    experiment = _overridden(experiment, changes, _settings(keywords, finer or [], known))
    if only and bounds:
        only = list(dict.fromkeys([*only, *map(bound_name, experiment.bounds)]))

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    how: dict[str, Any] = {"only": only, "home": home, "jobs": jobs, "threads": threads, "console": console}
    if dry_run:
        from apl_bench.runner import session as trial

        trial.dry_run(experiment, out.expanduser(), **how)
    else:
        from apl_bench.runner.session import run_experiment

        outcome = run_experiment(experiment, out.expanduser(), cluster=cluster, **how)
        _show(outcome, experiment, console)


def _load_libraries() -> None:
    """Sweeping torch's million objects for garbage, as they are imported and again at exit, would take seconds."""
    gc.disable()
    try:
        importlib.import_module("apl_bench.runner.session")
    finally:
        gc.enable()
    atexit.register(gc.freeze)


def _settings(keywords: dict[str, Any], finer: list[str], agents: list[str]) -> dict[str, Any]:
    if "self_training" in keywords:
        choice = keywords["self_training"]
        keywords["self_training"] = choice.value if choice is SelfTraining.published else choice is SelfTraining.on
    if "shots" in keywords:
        keywords["shots"] = count_or_all(keywords["shots"], "--shots")
    for name in ("descriptions", "noise"):
        if keywords.get(name, "").lower() == "none":
            keywords[name] = None
    for assignment in finer:
        assign(keywords, assignment, agents)
    return keywords


def _overridden(experiment: "Experiment", changes: dict[str, Any], keywords: dict[str, Any]) -> "Experiment":
    """A flag takes the place of the file's setting, or of its grid's list."""
    from apl_bench.experiment import as_experiment
    from apl_gym.config.overrides import dotted, merged

    if "learner" in keywords:
        changes["learners"] = [keywords.pop("learner")]
    fixed = {*dotted(keywords), *["learner"] * ("learners" in changes)}
    settings = {name: value for name, value in experiment.settings.items() if name not in fixed}
    grid = {name: values for name, values in dotted(experiment.grid).items() if name not in fixed}
    checked = as_experiment(dict(experiment) | changes, "the flags")
    return checked.model_copy(update={"settings": merged(settings, keywords), "grid": grid})


def _show(outcome: "Outcome", experiment: "Experiment", console: "Console") -> None:
    from apl_bench.analysis.significance import doubts, mismatches, verdict
    from apl_bench.analysis.stats import studies
    from apl_bench.comparison import show

    show(outcome.results, console)
    for study in studies(outcome.results, experiment.baseline):
        for data in study.sets:
            if sentences := verdict(study, data):
                name = ", ".join(filter(None, (data, study.condition)))
                console.print("\n  ".join([f"\nFinal accuracy on {name}, by paired tests:", *sentences]))
        for caution in (*mismatches(study), *doubts(study)):
            console.print(f"\n{caution}")
    console.print(f"\nFor tests, curves and tables: apl report {shlex.quote(str(outcome.path.parent))}")
    console.print(f"Wrote {outcome.path}" + f"; the earlier one is now {outcome.earlier}" * bool(outcome.earlier))
    if failed := outcome.failed:
        typer.echo(f"\n{failed[0].traceback}", err=True)
        raise AplError(
            f"{len(failed)} run{'s' * (len(failed) > 1)} failed, and the same command tries again. "
            f"The first: {failed[0].error}"
        )


Results = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `apl compare` wrote.")]
Rows = Annotated[str | None, option("Only these rows, with commas between.")]


def report(
    folder: Results = Path("results"),
    out: Annotated[Path | None, option("The folder for the page, the figures and the tables.", "DIR/report")] = None,
    baseline: Annotated[str | None, option("The row that the others are tested against.", "random")] = None,
    agents: Rows = None,
) -> None:
    """Test the differences between agents, and write one HTML page, PDF figures, and LaTeX and Markdown tables."""
    from apl_bench.report.document import PAGE, write_report

    folder = folder.expanduser()
    out = out.expanduser() if out else (folder.parent if folder.is_file() else folder) / "report"
    for chapter in write_report(folder, out, baseline, split(agents or "") or None):
        lines = [f"{data}: {' '.join(sentences)}" for data, sentences in chapter.verdicts.items()]
        typer.echo("".join(f"{line}\n" for line in [chapter.heading, *lines, *chapter.cautions] if line))
    typer.echo(f"Wrote {out / PAGE}, with its figures and tables beside it.")


def replay(
    folder: Results = Path("results"),
    agents: Rows = None,
    seeds: Annotated[int | None, option("Only the first of each row's seeds.", "all", min=1)] = None,
    data_root: Annotated[Path | None, option("Where the data is now, if it has moved.")] = None,
) -> None:
    """Play a folder's runs again from their recorded queries, and check that every round comes out the same."""
    from apl_bench.runner.replay import replay_folder

    count = different = 0
    runs = replay_folder(folder.expanduser(), only=split(agents or "") or None, seeds=seeds, data_root=data_root)
    for cell, record, difference in runs:
        count, different = count + 1, different + (difference is not None)
        typer.echo(f"{', '.join(filter(None, cell.place))}, seed {record.seed}: {difference or 'the same'}")
    if not count:
        raise InputError(f"No run in {folder} has finished yet.")
    if different:
        raise AplError(
            f"{different} of {count} runs differ. Another processor, GPU or version of torch rounds differently; "
            "each run's file says which it had."
        )
    typer.echo(f"{count} of {count} runs came out the same.")
