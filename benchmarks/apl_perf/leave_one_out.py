"""The command line of benchmarks/leave_one_out.py."""

from pathlib import Path
from typing import Annotated, Any

from apl_app.commands.options import assign, option, split
from apl_app.commands.studies import Banks, Episodes, Finer
from apl_gym.errors import InputError


def leave_one_out(
    data: Banks,
    rivals: Annotated[str, option("The agents to set beside it.", True)] = "herding,badge_pcb,badge,margin,random",
    episodes: Episodes = 2048,
    seeds: Annotated[int, option("Scored episodes for each agent and set.", True, min=2)] = 20,
    pool_share: Annotated[float, option("Of the pool, drawn anew for each seed.", True, min=0.01, max=1)] = 0.8,
    learner: Annotated[str, option("The learner of the scored episodes.", True)] = "residual",
    evaluate_on: Annotated[str, option("test, or val for choosing settings.", True)] = "test",
    out: Annotated[Path, option("The folder for the trainings, which resume.", True)] = Path("trained/held-out"),
    finer: Finer = None,
) -> None:
    """Train `learned` without each set in turn, and score it on that set. --set changes the training."""
    from rich.console import Console

    import apl_agents
    from apl_bench.studies import train as loop
    from apl_bench.studies.train import Recipe
    from apl_gym.bank.build import open_bank
    from apl_gym.config.env_settings import env_settings
    from apl_gym.envs.active_prompt import check_against_data
    from apl_perf import held_out

    training: dict[str, Any] = {}
    for assignment in finer or ():
        assign(training, assignment, ["learned"])
    for name in split(rivals):
        if apl_agents.resolve(name).agent_class.learns_from_reward:
            raise InputError(f"{name} learns as it plays, and the rivals here are told no reward. Use `apl compare`.")
    scoring = {"learner": learner, "self_training": False, "evaluate_on": evaluate_on}
    banks = [open_bank(env_settings(data=name, views=0, **scoring)) for name in split(data)]
    names = [bank.name for bank in banks]
    if len(banks) < 2 or len(set(names)) < len(names):
        raise InputError(f"--data needs two sets or more, each with a name of its own, but has {names}.")
    for bank in banks:
        check_against_data(env_settings(reward="likelihood", **scoring), bank)

    console, results = Console(markup=False, highlight=False, emoji=False), []
    for bank in banks:
        recipe = Recipe("learned", [other for other in banks if other is not bank], 0, training)
        file = loop.train(recipe, episodes, out.expanduser() / f"without-{bank.name}", console, check_every=0)
        console.print(f"Scoring on {bank.name}.")
        agents: dict[str, Any] = {name: {} for name in split(rivals)} | {"learned": {"checkpoint": file}}
        results.append(held_out.areas_on(bank, agents, seeds, pool_share, **scoring))
        console.print(held_out.table([bank.name], results[-1:]))
    console.print(held_out.table(names, results))
