"""Ask and tell: the environment's loop, with a person as the oracle."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from apl_agents.base import Agent
from apl_agents.registry import make, resolve
from apl_gym.bank.bank import Bank
from apl_gym.core import rewards
from apl_gym.core.query import Query, draw_query, row_weights
from apl_gym.core.self_training import Labelled
from apl_gym.core.state import State, Task
from apl_gym.data.class_lists import ClassList
from apl_gym.errors import InputError
from apl_gym.labelling import dataset as choices
from apl_gym.labelling.dataset import PathLike
from apl_gym.labelling.fitting import Fit, rows_of
from apl_gym.labelling.project import Project
from apl_gym.labelling.store import NO_CLASS, NONE_OF_THESE, Answer, Question

DEFAULT_AGENT = "herding"


class _Step(NamedTuple):
    state: State
    action: np.ndarray
    query: Query


class Labeller(Project):
    """`ask` gives a batch of images and `tell` takes the answers. docs/labelling.md has the arguments."""

    def __init__(
        self,
        data: PathLike | Bank,
        classes: ClassList | None = None,
        *,
        agent: str | None = None,
        agent_settings: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(agent_settings, Mapping | None):
            raise InputError(f"An agent's settings go by name, as in herding.width=0.5, not as {agent_settings!r}.")
        if agent is not None:
            keywords.setdefault("self_training", resolve(agent).self_training)
        super().__init__(data, classes, **keywords)
        name, settings = self.database.fact("agent") or (DEFAULT_AGENT, {})
        if ":" in name:  # a file must not be able to make us import a module
            name, settings = DEFAULT_AGENT, {}
        self.agent_name: str = agent or name
        self._agent_settings = choices.merged(settings if self.agent_name == name else {}, agent_settings or {})
        self._new_agent(self.classes)
        if self.database.set_fact("agent", [self.agent_name, choices.plain(self._agent_settings)]):
            self.batches.withdraw()

    def ask(self) -> list[Question]:
        """What is unanswered of the open batch, or else a new one from a refitted learner. Empty when none is left."""
        with self._thinking:
            while self.batches.open_number() is None and self.progress().left:
                self._pose()
        return [question for question in self.batch() if question.label is None]

    def batch(self) -> list[Question]:
        """The open batch with the answers that it has, or nothing. This never fits."""
        return [self.question(*row) for row in self.batches.questions(self.batches.open_number())]

    def _new_agent(self, names: tuple[str, ...]) -> None:
        settings, text, size = self.settings, self.embeddings.classes(names).text, len(self.collection.names)
        task = Task(
            pool_size=size,
            n_classes=len(names),
            dim=text.shape[1],
            query_size=min(settings.query_size or len(names), size),
            rounds=settings.rounds,
            preset=settings.preset,
            device=str(text.device),
            sampling=settings.sampling,
            reward_has_indicator=settings.hybrid.indicator != "drop",
        )
        self.agent: Agent = make(self.agent_name, task, self.seed, **self._agent_settings)
        self._agent_classes = names
        self._step: _Step | None = None

    def _pose(self) -> None:
        names, answers = self._standing()
        if names != self._agent_classes:
            self._new_agent(names)
        fit, number = self._fitter.fit(names, answers), self.batches.count()
        episode = fit.episode
        episode.round = min(number, self.settings.rounds - 1)  # a person's episode has no known end
        episode.show_candidates(without=fit.ids(rows_of(answers, self.collection.rows, *NO_CLASS)))
        if not len(episode.candidates):
            return
        state = self._state(fit, answers)
        if self._step is not None:
            self._reward(self._step, fit, state)
        action = self.agent.compute_action(state.to_observation())
        weights = row_weights(action, state.indices, len(action))
        query = draw_query(
            weights, episode.query_size, np.random.default_rng((self.seed, number, 1)), self.settings.sampling
        )
        self._step = _Step(state, action, query) if self.agent.learns_from_reward else None
        rows, images = state.indices[query.positions], list(self.collection.names)
        asked = zip((images[row] for row in rows), self._guesses(fit, rows.tolist()), strict=True)
        self.batches.pose(dict(sorted(asked, key=lambda pair: pair[1][0][0])))  # like with like is quicker to check

    def _state(self, fit: Fit, answers: list[Answer]) -> State:
        """With the collection's rows for pool ids, since those stay the same from batch to batch.

        An image that is none of the classes is shown as labelled with its guess. Otherwise an agent would take that
        part of the pool for unexplored, and ask about it in every batch.
        """
        state, names = fit.episode.state(), fit.episode.pool.classes.names
        strays = np.array(rows_of(answers, self.collection.rows, NONE_OF_THESE), np.int64)
        samples = self.embeddings.pool(names, strays).samples(np.arange(len(strays)))
        return dataclasses.replace(
            state,
            indices=fit.rows[state.indices],
            labelled_indices=np.concatenate([fit.rows[state.labelled_indices], strays]),
            labelled_features=np.concatenate([state.labelled_features, samples.features.cpu().numpy()]),
            labels=np.concatenate([state.labels, fit.episode.logits(samples).argmax(dim=1).cpu().numpy()]),
        )

    def _reward(self, step: _Step, fit: Fit, state: State) -> None:
        """The hybrid reward needs no label but the answers, so an agent that learns can do so here too."""
        episode, hybrid = fit.episode, self.settings.hybrid
        is_new = np.isin(fit.rows[episode.labelled.ids], step.state.indices[step.query.positions])
        answers = Labelled(episode.labelled.ids[is_new], episode.labelled.labels[is_new])
        real, pseudo = (rewards.student_gap(episode, some, hybrid) for some in (answers, episode.pseudo_labelled))
        reward = rewards.hybrid_reward(step.query.ms_indicator, real, pseudo, hybrid)
        self.agent.observe(step.state.to_observation(), step.action, reward, state.to_observation(), False)
