"""Label a folder with its true classes as the answers. docs/results.md has the method."""

import statistics
from typing import Annotated

import typer

from apl_app.cli import run_alone
from apl_app.commands.datasets import DataRoot
from apl_app.commands.options import option


def label_accuracy(
    data: Annotated[str, typer.Argument(help="A folder for each class, or a table of paths and labels.")],
    data_root: DataRoot = None,
    answers: Annotated[int, option("Labels to give.", True, min=1)] = 80,
    seeds: Annotated[int, option("Runs.", True, min=1)] = 5,
    share: Annotated[float, option("Of the images, drawn anew for each seed.", True, min=0, max=1)] = 1.0,
    mistakes: Annotated[float, option("The chance that an answer is another class.", True, min=0, max=1)] = 0.0,
    template: str | None = None,
    backbone: str | None = None,
    agent: str | None = None,
    learner: str | None = None,
) -> None:
    """Print the accuracy on the images that were not asked, with the defaults of `apl label`."""
    from apl_perf.labelling import Outcome, simulate_labelling, true_classes

    named = {"template": template, "backbone": backbone, "agent": agent, "learner": learner}
    keywords, files = {name: value for name, value in named.items() if value}, true_classes(data, data_root)
    outcomes = [
        simulate_labelling(files, seed, answers=answers, share=share, mistakes=mistakes, keywords=keywords)
        for seed in range(seeds)
    ]
    for name, values in zip(Outcome._fields, zip(*outcomes, strict=True), strict=True):
        typer.echo(f"{name:14} mean {statistics.mean(values):6.3f}   from {min(values):.3f} to {max(values):.3f}")


if __name__ == "__main__":
    run_alone(label_accuracy)
