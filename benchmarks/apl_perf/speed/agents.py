"""The agents' speed and memory, and what PSP's approximations cost in accuracy.

`data` is an embedding file throughout. Without one, a random bank of the same shape stands in.
"""

import os
import tracemalloc
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.stats import sem
from torch.profiler import ProfilerActivity, profile

import apl_agents
from apl_agents.registry import AGENTS, PCB_SUFFIX
from apl_gym.bank.bank import Bank
from apl_gym.core.state import State, Task
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_perf.episodes import play_episode
from apl_perf.speed.baselines import PlainPSP, skactiveml_queries
from apl_perf.speed.measure import Row, best_time, format_duration, interleaved_times, speed_up_row
from apl_perf.synthetic import enlarge_pool, load_or_random_bank

PSP_VARIANTS: dict[str, dict[str, Any]] = {
    "the band": {"full_table_rows": 0},
    "rank 16": {"rank": 16},
    "no updates": {"updates_per_round": 0},
}
_SLOW = 0.5  # seconds of a round, above which one timing is steady enough


class Transition(NamedTuple):
    """A step from the middle of a real episode, on which agents are timed."""

    task: Task
    state: State
    reward: float
    next_state: State

    @classmethod
    def from_bank(cls, bank: Bank) -> Self:
        """Play half an episode of random queries, and keep the step that follows."""
        env = ActivePromptEnv(data=bank, learner="residual", self_training=False)
        env.reset(seed=0)
        for _ in range(env.task.rounds // 2):
            before, *_ = env.step(np.ones(env.task.pool_size))
        after, reward, *_ = env.step(np.ones(env.task.pool_size))
        return cls(env.task, State.from_observation(before), reward, State.from_observation(after))

    def agent_step(self, name: str, **settings: Any) -> Callable[[], None]:
        """Return a function in which the named agent acts on this step and observes it.

        PSP's updates begin with the second call, unless the settings say otherwise.
        """
        agent = apl_agents.make(name, self.task, seed=0, **settings)
        return lambda: agent.observe(self.state, agent.compute_action(self.state), self.reward, self.next_state, False)


def heuristics(data: Path | None) -> list[Row]:
    """Time one query of each heuristic against scikit-activeml's."""
    bank = load_or_random_bank(data)
    transition = Transition.from_bank(bank)
    theirs = skactiveml_queries(transition.state)
    note = f"{transition.task.query_size} of {len(transition.state.indices):,} rows; theirs is handed the probabilities"
    rows = []
    for name, target, repeats in (("badge", 100, 1), ("entropy", 1, 20), ("coreset", 1, 5)):
        ours, baseline = interleaved_times(transition.agent_step(name), theirs[name], repeats=repeats)
        rows.append(speed_up_row(f"{name} on {bank.name}, against scikit-activeml", ours, baseline, target, note))
    return rows


def psp(data: Path | None) -> list[Row]:
    """Time PSP's action and one update against dense rows and a plain Soft-DTW."""
    bank = load_or_random_bank(data)
    transition = Transition.from_bank(bank)
    plain = PlainPSP(transition.task, transition.next_state)
    work = transition.agent_step("psp", updates_per_round=1, buffer_threshold=0, replay_size=1)
    ours, baseline = interleaved_times(
        work, lambda: plain.act_and_update(transition.state, transition.reward), repeats=2
    )
    note = "ours has a first layer of rank 32, the baseline a full one; both fill Soft-DTW's whole table"
    return [speed_up_row(f"psp on {bank.name}: acting and one update", ours, baseline, 10, note)]


def psp_accuracy(data: Path | None, seeds: int = 5, full_rank: bool = False) -> list[Row]:
    """Compare PSP's final accuracy with a lower rank, Soft-DTW's band or no updates against its defaults.

    `full_rank` adds a first layer of full rank, which takes minutes for each seed.
    """
    bank = load_or_random_bank(data)
    env = ActivePromptEnv(data=bank, learner="residual", self_training=True, ust={"weight": 1})

    def accuracies(settings: dict[str, Any]) -> np.ndarray:
        return np.array([100 * play_episode(env, "psp", seed, **settings)[-1] for seed in range(seeds)])

    shipped, rows = accuracies({}), []
    for name, settings in (PSP_VARIANTS | {"full rank": {"rank": None}} if full_rank else PSP_VARIANTS).items():
        changed = accuracies(settings)
        rows.append(
            Row(
                work=f"psp's accuracy on {bank.name} with {name}, against rank 32 and the whole table",
                ours=f"{changed.mean():.1f}%",
                baseline=f"{shipped.mean():.1f}%",
                figure=float(np.mean(changed - shipped)),
                unit=" points",
                note=f"residual, ust.weight=1, {seeds} seeds; standard error {sem(changed - shipped):.1f} points",
            )
        )
    return rows


def scaling(data: Path | None) -> list[Row]:
    """Measure every agent's round at its defaults, on the pool and on ten times the pool."""
    return scaling_rows(load_or_random_bank(data))


def scaling_with_few_classes(data: Path | None) -> list[Row]:
    """Do as `scaling` from eurosat-20pct's shape, where a tenth of the pool is many times the query."""
    return scaling_rows(load_or_random_bank(data, classes=10, pool=2700))


def scaling_rows(bank: Bank, names: Sequence[str] = ()) -> list[Row]:
    """Measure how time and memory grow with ten times the pool, by default for all agents with and without PCB."""
    small, large = Transition.from_bank(bank), Transition.from_bank(enlarge_pool(bank, 10))
    note = f"{small.task.pool_size:,} rows, then {large.task.pool_size:,} with noisy copies; default settings"
    rows = []
    for name in names or [name + suffix for name in AGENTS for suffix in ("", PCB_SUFFIX)]:
        works = [transition.agent_step(name) for transition in (small, large)]
        times = _time_both(*works)
        sizes = [working_memory(work) for work in works]
        for kind, (before, after), shown in (("time", times, format_duration), ("memory", sizes, _megabytes)):
            rows.append(
                Row(
                    work=f"ten times the pool, {name}: {kind}",
                    ours=shown(after),
                    baseline=shown(before),
                    figure=after / before,
                    target=12,
                    at_most=True,
                    note=note,
                )
            )
    return rows


def _time_both(small: Callable[[], object], large: Callable[[], object]) -> list[float]:
    """Time both. The smaller runs ten times over, so that each is exposed to a busy machine for as long."""
    if (once := best_time(small, repeats=1, warm_up=2)) > _SLOW:
        return [once, best_time(large, repeats=1)]
    ten_small, one_large = interleaved_times(lambda: [small() for _ in range(10)], large, repeats=3)
    return [ten_small / 10, one_large]


def working_memory(work: Callable[[], object]) -> float:
    """Return the most bytes that NumPy holds during `work`, plus the most that torch does.

    What exists before, such as the state, is not counted.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would print two lines each time
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        work()
        _, in_numpy = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert profiler.profiler is not None
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return in_numpy + max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.3g} MB"
