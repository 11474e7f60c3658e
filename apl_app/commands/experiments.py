"""`apl compare` plays an experiment, `apl report` analyses its results, and `apl replay` verifies them.

Each imports what it needs only when it runs, and `compare` checks every name before it imports torch.
"""

import atexit
import gc
import importlib
import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from apl_app.commands import options
from apl_app.commands.datasets import DataRoot, Size
from apl_app.commands.options import given_flags, option, split, split_or_none, split_paths
from apl_gym.errors import AplError, InputError

if TYPE_CHECKING:
    from apl_bench.experiment import Experiment
    from apl_bench.runner.session import Outcome

_AGENTS_HELP = (
    "Agents with commas between: names such as psp, random or badge_pcb, your own module:Class, or "
    "skactiveml:Strategy. With _published after it, a name is the whole published system: the paper preset, and the "
    "agent's own self-training. With an experiment file, it picks rows by name."
)
_LEARNER_HELP = (
    "coop, distilled, cocoop, upl, upl_star, plot and xpl learn prompts; residual and transductive are far faster, "
    "and need no model; module:Class is your own. Several, with commas between, get a table each."
)
_VARIES_HELP = (
    "The settings of the task that the comparison is about, with commas between, such as budget, learner or "
    "self_training. A row that differs in any other is shown, but not ranked."
)
_OVERLAP_HELP = (
    "Seeds whose queries are compared with those of entropy, coreset and badge. With prompts all are, unless this is 0."
)
_KEEP_MODELS_HELP = (
    "Keep each run's final classifier, and its prompts if it has any, in OUT/runs/ID/seed-N.model. A finished run "
    "that lacks them is played again."
)
_TENSORBOARD_HELP = (
    "Log each round's accuracy, reward and agent metrics under OUT/tensorboard, also for the runs that are there "
    "already."
)
_STORED_PLUGINS_HELP = (
    "Run the folder's copies of your learner, reward, oracle, wrappers and rules, if the originals have changed or "
    "are not here. This runs code from the folder, so use it only on one that you trust."
)

ResultsFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `apl compare` wrote.")]
RowNames = Annotated[str | None, option("Only these rows, with commas between.", "all")]
Baseline = Annotated[str | None, option("The row that the others are tested against.", "random, or else the first")]
Varies = Annotated[str | None, option(_VARIES_HELP, "none", metavar="SETTINGS")]


class SelfTraining(StrEnum):
    """The values of `--self-training`."""

    on = "on"
    off = "off"
    published = "published"


_SELF_TRAINING_VALUES: dict[str | None, bool | str] = {"on": True, "off": False, "published": "published"}


def compare(
    context: typer.Context,
    agents: Annotated[str, option(_AGENTS_HELP, True)] = "psp,badge_pcb",
    data: Annotated[
        str, option("Names of data sets, or paths, with commas between. See `apl data`.", True)
    ] = "demo-clip",
    data_root: DataRoot = None,
    learner: Annotated[str, option(_LEARNER_HELP, True)] = "coop",
    seeds: Annotated[
        int | None, option("Episodes for each agent, with seeds from 0.", "5; 1 for prompts on a CPU", min=1)
    ] = None,
    self_training: Annotated[
        SelfTraining | None,
        option("Whether the learner also gets pseudo-labels. `published` is on for psp and psp_pcb only.", "on"),
    ] = None,
    out: Annotated[Path, option("The folder for the results. Runs that it holds are not played again.", True)] = Path(
        "results"
    ),
    backbone: options.Backbone = None,
    preset: Annotated[str | None, option("`paper` is the published protocol; other flags override it.")] = None,
    descriptions: Annotated[str | None, option("Sentences about each class: builtin, a JSON file, or none.")] = None,
    template: options.Template = None,
    rounds: Annotated[int | None, option("Queries in an episode.", "8")] = None,
    query_size: Annotated[int | None, option("Labels in a query.", "the number of classes")] = None,
    initial_labels: Annotated[int | None, option("Random labels given before the first round.", "0")] = None,
    max_candidates: Annotated[
        int | None, option("Show agents only a seeded subset of the pool of this size, drawn anew each round.")
    ] = None,
    reward: Annotated[
        str | None,
        option("hybrid (PSP's), the gain in validation accuracy or likelihood, or your own module:Class.", "hybrid"),
    ] = None,
    oracle: options.Oracle = None,
    wrappers: options.Wrappers = None,
    rules: options.Rules = None,
    sampling: Annotated[
        str | None, option("How a query is drawn from an agent's weights: multinomial or top_k.", "multinomial")
    ] = None,
    evaluate_on: options.EvaluateOn = None,
    views: Annotated[int | None, option("Augmented views of each pool image, for self-training.", "5")] = None,
    train_views: Annotated[
        int | None, option("Cropped and flipped views of each pool image, for the paper's schedule to train on.", "0")
    ] = None,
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
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Any other setting, such as prompt.steps=20, or an agent's, such as psp.gamma=0.5. May be repeated.",
        ),
    ] = None,
    noise: Annotated[
        str | None, option("How the oracle errs: symmetric, pair, or the file of a confusion matrix.")
    ] = None,
    noise_rate: Annotated[float | None, option("The share of wrong answers, such as 0.25.")] = None,
    long_tail: Annotated[
        float | None, option("Thin the pool until its largest class is this many times its smallest, such as 20.")
    ] = None,
    junk: Annotated[
        float | None, option("The share of the pool that belongs to no class, such as 0.3.", "what the data has")
    ] = None,
    near_copies: Annotated[float | None, option("The share of the pool that is near copies of the rest.", "0")] = None,
    misleading_names: Annotated[
        float | None, option("The share of classes whose names are swapped among themselves.", "0")
    ] = None,
    pool_share: Annotated[
        float | None,
        option("The share of the pool that each seed draws, the same for every agent.", "0.8; 1 with the paper preset"),
    ] = None,
    training: Annotated[
        str | None, option("The learner's loss: plain, or for wrong answers gce, joapr or joapr_star.", "plain")
    ] = None,
    shots: Annotated[str | None, option("Labels of each class given before the first round: a number, or all.")] = None,
    bounds: Annotated[
        str | None,
        option("Add rows without queries, by labels for each class: 0,8,all is zero-shot, 8-shot and fully labelled."),
    ] = None,
    baseline: Baseline = None,
    varies: Varies = None,
    overlap_seeds: Annotated[int | None, option(_OVERLAP_HELP, "1")] = None,
    keep_models: Annotated[bool, typer.Option("--keep-models", help=_KEEP_MODELS_HELP)] = False,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help=_TENSORBOARD_HELP)] = False,
    jobs: Annotated[int, option("Episodes at a time, each in a process; they share out the GPUs.", True, min=1)] = 1,
    threads: Annotated[int | None, option("Threads for each episode.", "1; every core for prompts", min=1)] = None,
    cluster: Annotated[
        str | None, option("Play on a Dask cluster: its scheduler's address or file.", metavar="ADDRESS")
    ] = None,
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
    from apl_bench.experiment import Experiment, check_distinct, find_experiment, read_experiment
    from apl_bench.runner.grid import all_variants, bound_name, check_experiment, setting_groups
    from apl_gym.config.overrides import apply_assignments

    env_flags = {
        "data_root": data_root,
        "self_training": _SELF_TRAINING_VALUES.get(self_training),
        "backbone": backbone,
        "preset": preset,
        "descriptions": descriptions,
        "template": template,
        "rounds": rounds,
        "query_size": query_size,
        "initial_labels": initial_labels,
        "max_candidates": max_candidates,
        "reward": reward,
        "oracle": oracle,
        "wrappers": split_or_none(wrappers),
        "rules": split_or_none(rules),
        "sampling": sampling,
        "evaluate_on": evaluate_on,
        "views": views,
        "train_views": train_views,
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
        "noise": noise,
        "noise_rate": noise_rate,
        "long_tail": long_tail,
        "junk": junk,
        "near_copies": near_copies,
        "misleading_names": misleading_names,
        "pool_share": pool_share,
        "training": training,
        "shots": None if shots is None else _count_or_all(shots, "--shots"),
    }

    home = None if file is None else find_experiment(file)
    experiment = Experiment() if home is None else read_experiment(home)
    check_distinct("agent", names := split(agents))
    fields = {
        "agents": None if home else names,
        "data": split_paths(data) if not home or _was_typed(context, "data") else None,
        "learners": split(learner) if _was_typed(context, "learner") else None,
        "bounds": None if bounds is None else [_count_or_all(each, "--bounds") for each in split(bounds)],
        "seeds": seeds,
        "baseline": baseline,
        "varies": [*experiment.varies, *split(varies or "")],
        "overlap_seeds": overlap_seeds,
    }
    groups = setting_groups([*names, *(variant.agent for variant in all_variants(experiment))])
    keywords = apply_assignments(given_flags(env_flags), assignments or (), sorted(groups))
    experiment = _with_flags(experiment, given_flags(fields), keywords)
    only = names if home and _was_typed(context, "agents") else None
    if only and bounds:
        only = list(dict.fromkeys([*only, *map(bound_name, experiment.bounds)]))
    check_experiment(experiment, only, home)

    _import_runner()
    from apl_bench.runner import session

    console, out = options.plain_console(), out.expanduser()
    shared: dict[str, Any] = {"only": only, "home": home, "jobs": jobs, "threads": threads, "keep_models": keep_models}
    if dry_run:
        session.dry_run(experiment, out, console, **shared)
        return
    outcome = session.run_experiment(
        experiment, out, cluster=cluster, tensorboard=tensorboard, console=console, **shared
    )
    _print_comparison(outcome, console)
    _print_files(outcome, console, keep_models=keep_models, tensorboard=tensorboard)
    if failed := outcome.failed:
        typer.echo(f"\n{failed[0].traceback}".rstrip(), err=True)
        raise AplError(
            f"{len(failed)} run{'s' * (len(failed) > 1)} failed, and the same command tries again. "
            f"The first: {failed[0].error}"
        )


def report(
    folder: ResultsFolder = Path("results"),
    out: Annotated[Path | None, option("The folder for the page, the figures and the tables.", "DIR/report")] = None,
    baseline: Baseline = None,
    agents: RowNames = None,
    varies: Varies = None,
) -> None:
    """Test the differences between agents, and write one HTML page, PDF figures, and LaTeX and Markdown tables."""
    from apl_bench.report.document import write_report
    from apl_bench.report.output import PAGE
    from apl_bench.report.summary import print_summary

    folder = folder.expanduser()
    out = out.expanduser() if out else (folder.parent if folder.is_file() else folder) / "report"
    console = options.plain_console()
    for chapter in write_report(folder, out, baseline, split(agents or "") or None, split(varies or "")):
        print_summary(chapter.comparison, chapter.heading, console, with_conditions=True)
    typer.echo(f"\nWrote {out / PAGE}, with its figures and tables beside it.")


def replay(
    folder: ResultsFolder = Path("results"),
    agents: RowNames = None,
    seeds: Annotated[int | None, option("Replay only this many seeds of each row.", "all", min=1)] = None,
    data_root: Annotated[Path | None, option("Where the data is now, if it has moved.")] = None,
    stored_plugins: Annotated[bool, typer.Option("--stored-plugins", help=_STORED_PLUGINS_HELP)] = False,
) -> None:
    """Play a folder's runs again from their recorded queries, and check that every round comes out the same."""
    from apl_bench.runner.replay import replay_folder

    only, count, different = split(agents or "") or None, 0, 0
    runs = replay_folder(
        folder.expanduser(), only=only, seeds=seeds, data_root=data_root, stored_plugins=stored_plugins
    )
    for cell, record, difference in runs:
        count, different = count + 1, different + (difference is not None)
        typer.echo(f"{cell.name}, seed {record.seed}: {difference or 'the same'}")
    if not count:
        raise InputError(f"No run in {folder} has finished yet.")
    if different:
        raise AplError(
            f"{different} of {count} runs differ. The code may have changed since, and another processor, GPU or "
            "version of torch rounds differently; each run's files say which it had."
        )
    typer.echo(f"{count} of {count} runs came out the same.")


def _was_typed(context: typer.Context, flag: str) -> bool:
    source = context.get_parameter_source(flag)
    return source is not None and source.name != "DEFAULT"


def _count_or_all(text: str, flag: str) -> int | str:
    if text.isdecimal():
        return int(text)
    if text.lower() != "all":
        raise InputError(f"{flag} takes a number of labels for each class, or all, not {text!r}.")
    return "all"


def _with_flags(experiment: "Experiment", fields: dict[str, Any], keywords: dict[str, Any]) -> "Experiment":
    """Change an experiment's fields and settings. A flag takes the place of a setting, or of its list in the grid."""
    from apl_bench.experiment import as_experiment
    from apl_gym.config.env_settings import EnvSettings
    from apl_gym.config.overrides import deep_merge, flatten_keys

    if "learner" in keywords:
        fields["learners"] = [keywords.pop("learner")]
    fixed = {*flatten_keys(keywords), *(["learner"] if "learners" in fields else [])}
    settings = {name: value for name, value in experiment.settings.items() if name not in fixed}
    grid = {name: values for name, values in flatten_keys(experiment.grid).items() if name not in fixed}
    checked = as_experiment(dict(experiment) | fields, "the flags")
    return checked.model_copy(update={"settings": deep_merge(settings, keywords, EnvSettings), "grid": grid})


def _import_runner() -> None:
    """Import torch with the garbage collector off. Sweeping its million objects, now and at exit, takes seconds."""
    gc.disable()
    try:
        importlib.import_module("apl_bench.runner.session")
    finally:
        gc.enable()
    atexit.register(gc.freeze)


def _print_comparison(outcome: "Outcome", console: Console) -> None:
    """Print the runs that were asked for, and then the verdicts on all of results.csv, which the report gives too."""
    from apl_bench.analysis.sources import read_sources
    from apl_bench.report.summary import print_summary
    from apl_bench.results.terminal import print_results

    [source] = read_sources(outcome.path)
    comparisons = source.comparisons()
    marked = {(each.condition, name): each.label(name) for each in comparisons for name in each.names}
    print_results(outcome.results, marked, console)
    if len(source.results) > len(outcome.results):
        console.print(f"\n{outcome.path} has more runs than this command asked for. What follows is about them all.")
    for comparison in comparisons:
        print_summary(comparison, comparison.condition, console)


def _print_files(outcome: "Outcome", console: Console, *, keep_models: bool, tensorboard: bool) -> None:
    from apl_bench.results.records import model_folder
    from apl_bench.results.tensorboard_logs import LOG_FOLDER

    out = outcome.path.parent
    console.print(f"\nFor tests, curves and tables: apl report {shlex.quote(str(out))}")
    if tensorboard:
        console.print(f"For each run's curves: tensorboard --logdir {shlex.quote(str(out / LOG_FOLDER))}")
    models = (model_folder(out, result.setup, result.seed) for result in outcome.results)
    if keep_models and (first := next(filter(Path.is_dir, models), None)):
        console.print(f"Each run's model is in a folder such as {first}, named by its `setup` and `seed` columns.")
    console.print(f"Wrote {outcome.path}" + f"; the earlier one is now {outcome.earlier}" * bool(outcome.earlier))
