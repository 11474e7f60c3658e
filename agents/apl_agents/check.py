"""`check_agent`: play an agent on a small made-up task, and tell its author what is wrong."""

import contextlib
import copy
import dataclasses
import numbers
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv

from apl_agents.base import Agent, for_tianshou, task_of
from apl_agents.heuristics.pcb import PCB
from apl_agents.registry import Method, resolve, split_pcb_settings
from apl_gym.bank.bank import Bank
from apl_gym.core.oracle import Annotator
from apl_gym.core.state import OBSERVATION_KEYS, Observation, State, Task
from apl_gym.data.junk import JUNK
from apl_gym.envs.active_prompt import make_env
from apl_gym.envs.keywords import WrapperChoice
from apl_gym.errors import InputError
from apl_gym.utils.plugins import plugin_class

# All sizes differ, so that a wrong axis shows. The pool runs out: the last round has five candidates.
POOL_SIZE, N_CLASSES, DIM, QUERY_SIZE, ROUNDS = 41, 3, 10, 12, 4
INITIAL_LABELS = 6
SEED = 1

GLOBAL_GENERATORS: dict[str, Callable[[], object]] = {
    "Python's `random`": random.getstate,
    "`np.random`": lambda: [np.asarray(part).tolist() for part in np.random.get_state()],  # noqa: NPY002
    "torch's global generator": lambda: torch.get_rng_state().tolist(),
}
"""A function for each, whose result changes when the generator is drawn from."""

TORCH_HINT = (
    " For torch's layers, work inside `with torch.random.fork_rng():`, and call "
    "`torch.manual_seed(int(self.rng.integers(2**63)))` there first."
)


def check_agent(
    agent: type[Agent] | str, *, wrappers: WrapperChoice | Sequence[WrapperChoice] = (), **settings: Any
) -> None:
    """Check that an agent keeps the contract of `Agent`, as Gymnasium's `check_env` does for an environment.

    It plays a made-up task on the CPU, with 41 samples, 3 classes and 10 dimensions, and checks that:

    - the constructor takes `(task, seed=None, **settings)` and passes them on, and the settings are a dataclass;
    - `weights` gives a finite, non-negative weight for each candidate and leaves the state unchanged, also in the
      first round, which has no labels, and in the last, which has fewer candidates than the task's query size;
    - it copes with junk, also when every answer so far has been junk;
    - `observe` leaves the observations unchanged, `pop_metrics` and `reset` work, and a second episode can follow;
    - the same seed gives the same actions;
    - it works inside PCB, which asks for a larger query, and in a Tianshou `Collector`.

    Args:
        agent: A subclass of `Agent`, or a name that `make` takes.
        wrappers: The environment's `wrappers`, for an agent that reads `state.extras`.
        **settings: The agent's settings.

    Raises:
        InputError: At the first fault, with what to do about it. An exception of the agent's own is its cause.

    Warns:
        UserWarning: About what is allowed but seldom meant, such as fewer positive weights than the query needs.
    """
    if isinstance(agent, Agent):
        raise InputError(f"check_agent makes its own agents, so give it the class: {type(agent).__name__}.")
    if not isinstance(agent, str | type):
        raise InputError(f"check_agent takes a subclass of apl_agents.Agent, or an agent's name, not {agent!r}.")
    method = resolve(agent) if isinstance(agent, str) else Method(plugin_class(agent, "agent", Agent))
    checker = _Checker(agent if isinstance(agent, str) else agent.__name__, method, wrappers, settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\S+ is untrained")  # a policy is best checked before it is trained
        checker.check_construction()
        checker.check_ordinary_round()
        checker.check_episodes()
        checker.check_junk()
        checker.check_inside_pcb()
        checker.check_collector()
    for message in checker.doubts.values():
        warnings.warn(f"{checker.name} {message}", stacklevel=2)


class _FindsJunk(Annotator):
    """Calls the whole first query junk, and every fourth image after that."""

    def reset(self, rng: np.random.Generator) -> None:
        self._is_first = True

    def answer(self, rows: np.ndarray, true_labels: np.ndarray) -> np.ndarray:
        is_junk, self._is_first = self._is_first | (rows % 4 == 0), False
        return np.where(is_junk, JUNK, true_labels)


class _Checker:
    """The checks of one agent. `doubts` collects the first warning of each kind."""

    def __init__(self, name: str, method: Method, wrappers: Any, settings: dict[str, Any]) -> None:
        self.name, self.method, self.wrappers, self.settings = name, method, wrappers, settings
        self.env = self._make_env()
        self.doubts: dict[str, str] = {}

    def check_construction(self) -> None:
        """Call the class itself, since `make` resets a new agent, which would hide a seed that was dropped."""
        settings = split_pcb_settings(self.settings)[0] if self.method.balanced else self.settings
        if self.method.strategy is not None:
            settings = settings | {"strategy": self.method.strategy}
        agent_class, task = self.method.agent_class, task_of(self.env)
        with self._explain("cannot be made by a call with (task, seed=1, **settings)"):
            first, second = (agent_class(task, seed=SEED, **settings) for _ in range(2))
        if "rng" not in vars(first):
            raise self._fault("does not call super().__init__(task, seed, **settings) in its __init__.")
        if first.rng.random() != second.rng.random():
            raise self._fault("does not pass its seed on. Call super().__init__(task, seed, **settings).")
        if first.settings is not None and not dataclasses.is_dataclass(first.settings):
            raise self._fault(
                f"has a {type(first.settings).__name__} as its `settings`, so results cannot record them. "
                "Return a frozen dataclass from default_settings(task), and leave self.settings to Agent."
            )
        with contextlib.suppress(InputError, TypeError):
            agent_class(task, seed=SEED, **settings, no_such_setting=1)
            self.doubts["settings"] = "accepts any setting, even a misspelt one. Pass **settings to super().__init__."
        first.rng.random()
        with self._explain("fails in reset(seed)"):
            first.reset(SEED)
            second.reset(SEED)
        if first.rng.random() != second.rng.random():
            raise self._fault("does not restart self.rng in reset(seed). Call super().reset(seed).")

    def check_ordinary_round(self) -> None:
        """Play a round that has labels, so that a fault of every round is not blamed on the first having none."""
        obs, _ = self.env.reset(seed=SEED, options={"initial_labels": INITIAL_LABELS})
        self._step(self.env, self._make_agent(), obs, "in an ordinary round")

    def check_episodes(self) -> None:
        before = {name: read() for name, read in GLOBAL_GENERATORS.items()}
        actions = self._play(self._make_agent())
        used = " and ".join(name for name, read in GLOBAL_GENERATORS.items() if read() != before[name])
        advice = "Draw only from self.rng." + (TORCH_HINT if "torch" in used else "")
        agent = self._make_agent()
        if not np.array_equal(actions, self._play(agent)):
            cause = f"It draws from {used}." if used else "Look for an unseeded generator, or state kept on the class."
            raise self._fault(f"acts differently in two runs with one seed. {cause} {advice}")
        if used:
            self.doubts["global"] = f"uses {used}, which other code shares. {advice}"
        with self._explain("fails in reset(seed) after an episode"):
            agent.reset(SEED + 1)
        self._play(agent, " of its second episode")

    def check_junk(self) -> None:
        """Play with junk. An agent that acts differently when the junk's embeddings are others must be reading them."""
        env, agent, where = self._make_env(_FindsJunk()), self._make_agent(), " on a pool with junk"
        actions = self._play(agent, where, env)
        if agent.reads_junk:
            return
        moved = gym.wrappers.TransformObservation(env, lambda obs: obs | {"junk_features": -obs["junk_features"]}, None)
        if not np.array_equal(actions, self._play(self._make_agent(), where, moved)):
            self.doubts["junk"] = (
                "uses state.junk_features. Put `reads_junk = True` in its class, or the labelling tool will list junk "
                "among its labelled images too."
            )

    def check_inside_pcb(self) -> None:
        if self.method.balanced:
            return
        agent, size = self._make_agent(), QUERY_SIZE + 5
        self._play(PCB(agent, SEED, proposal_size=size), " inside PCB")
        # PCB's own action always has a full query, so look at a proposal.
        agent = self._make_agent()
        obs, _ = self.env.reset(seed=SEED)
        _, next_obs, _ = self._step(self.env, agent, obs, _describe_round(obs))
        when = "when PCB raises state.query_size above task.query_size"
        self._act(agent, next_obs | {"query_size": np.int64(size)}, when)

    def check_collector(self) -> None:
        envs = DummyVectorEnv([lambda: for_tianshou(self._make_env())] * 2)
        envs.seed(SEED)
        with self._explain(
            "fails in a Tianshou Collector, which plays two environments in turn and never calls observe"
        ):
            collector = Collector[Any](self._make_agent(), envs, VectorReplayBuffer(4 * ROUNDS, 2))
            collector.reset()
            collector.collect(n_episode=2)

    def _play(self, agent: Agent, where: str = "", env: gym.Env | None = None) -> list[np.ndarray]:
        """Play one episode, checking each step, and return the actions."""
        env = env or self.env
        obs, _ = env.reset(seed=SEED)
        actions, terminated = [], False
        while not terminated:
            action, obs, terminated = self._step(env, agent, obs, _describe_round(obs, where))
            actions.append(action)
        return actions

    def _step(self, env: gym.Env, agent: Agent, obs: Observation, when: str) -> tuple[np.ndarray, Observation, bool]:
        """Play and check one round. Return the action, the next observation, and whether the episode ended."""
        action = self._act(agent, obs, when)
        next_obs, reward, terminated, _, _ = env.step(action)
        shown, next_shown = copy.deepcopy((obs, next_obs))
        call = "It is called as observe(obs, action, reward, next_obs, terminated), with the environment's dicts."
        with self._explain(f"fails in observe {when}", call):
            agent.observe(shown, action, float(reward), next_shown, terminated)
        self._check_unchanged(obs, shown, "obs[{!r}] in observe")
        self._check_unchanged(next_obs, next_shown, "next_obs[{!r}] in observe")
        with self._explain(f"fails in pop_metrics {when}"):
            metrics = agent.pop_metrics()
        if not isinstance(metrics, Mapping) or not all(
            isinstance(name, str) and isinstance(value, numbers.Real) for name, value in metrics.items()
        ):
            raise self._fault(f"must return a dict of floats by name from pop_metrics, not {metrics!r}.")
        return action, next_obs, terminated

    def _act(self, agent: Agent, obs: Observation, when: str) -> np.ndarray:
        """Ask for one action, and check it."""
        state, shown = State.from_observation(obs), copy.deepcopy(obs)
        with self._explain(f"fails {when}"):
            action = agent.compute_action(shown)
        self._check_unchanged(obs, shown, "state.{} in place")
        if not self.env.action_space.contains(action):
            raise self._fault(f"gives an action outside {self.env.action_space}. Write weights, not compute_action.")
        weights = action[state.indices]
        positive, size = np.count_nonzero(weights), len(weights)
        if size > QUERY_SIZE and np.allclose(np.sort(weights), np.linspace(0, 1, size)):
            self.doubts["order"] = (
                "gives the numbers 0 to n − 1 as its weights. If they come from argsort, they are positions: give "
                "the first state.query_size of those a weight of 1, and the other candidates 0."
            )
        if positive < state.query_size < size and (positive or len(state.labels)):
            self.doubts.setdefault(
                "few",
                f"gives {positive} positive weights for a query of {state.query_size} {when}, so the rest is drawn at "
                "random. Give at least state.query_size.",
            )
        return action

    def _check_unchanged(self, obs: Observation, shown: Observation, what: str) -> None:
        """Refuse a change to the copy of `obs` that the agent was `shown`. The key goes into `what`."""
        for key in OBSERVATION_KEYS:
            if key not in shown or not np.array_equal(shown[key], obs[key]):
                raise self._fault(f"changes {what.format(key)}, which replay buffers and PCB share. Copy it first.")

    def _make_agent(self) -> Agent:
        with self._explain("cannot be made"):
            return self.method.build(self.env, SEED, **self.settings)

    def _make_env(self, oracle: Annotator | None = None) -> gym.Env:
        return make_env(
            data=_made_up_bank(),
            oracle=oracle,
            learner="residual",
            device="cpu",
            self_training=False,
            query_size=QUERY_SIZE,
            rounds=ROUNDS,
            wrappers=self.wrappers,
        )

    def _fault(self, message: str) -> InputError:
        return InputError(f"{self.name} {message}")

    @contextlib.contextmanager
    def _explain(self, what: str, hint: str = "") -> Iterator[None]:
        """Turn an exception of the agent's into an `InputError` that says when it happened."""
        try:
            yield
        except Exception as error:
            detail = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise self._fault(f"{what}. {detail.removesuffix('.')}. {_hint(error) or hint}".rstrip()) from error


def _hint(error: Exception) -> str:
    """Return advice on an exception that comes from a usual misreading of the state or the task, or else nothing."""
    owner = error.obj if isinstance(error, AttributeError) else None
    if isinstance(owner, State) or "'State' object is not subscriptable" in str(error):
        return f"The state has the attributes {', '.join(OBSERVATION_KEYS)}, and a wrapper's keys in the dict extras."
    if isinstance(owner, Task):
        return f"An agent is given a Task, and never the environment. It has {', '.join(vars(owner))}."
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        return "If a wrapper adds this key to the observation, give check_agent that wrapper in `wrappers`."
    return ""


def _describe_round(obs: Observation, where: str = "") -> str:
    if len(obs["labels"]) == 0 and len(obs["junk_indices"]):
        return "when every answer so far is junk, so that state.labels is empty after the first round"
    if len(obs["labels"]) == 0:
        return f"in the first round{where}, when nothing is labelled yet"
    if (left := len(obs["indices"])) < QUERY_SIZE:
        return f"in the last round{where}, when all {left} candidates that are left must be picked"
    return f"in round {obs['round'] + 1}{where}"


def _made_up_bank() -> Bank:
    """Return overlapping Gaussian clusters on the unit sphere, the same on every call."""
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(N_CLASSES, DIM)), np.arange(POOL_SIZE) % N_CLASSES

    def near(points: np.ndarray) -> np.ndarray:
        moved = points + rng.normal(size=points.shape)
        return (moved / np.linalg.norm(moved, axis=1, keepdims=True)).astype(np.float32)

    return Bank(
        pool=near(centres[labels]),
        pool_labels=labels,
        test=near(centres[labels]),
        test_labels=labels,
        text=near(centres),
        class_names=tuple(f"class {index}" for index in range(N_CLASSES)),
        logit_scale=10.0,
    )
