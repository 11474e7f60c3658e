"""Ask and tell: the environment's round, with a person as the oracle."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np

from apl_agents.base import Agent
from apl_agents.registry import make, resolve
from apl_gym.bank.bank import Bank
from apl_gym.config.overrides import deep_merge
from apl_gym.core.rewards import HybridReward, Outcome
from apl_gym.core.self_training import Labelled
from apl_gym.core.state import State, Task, with_junk_as_labelled
from apl_gym.data.class_lists import ClassList
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.envs.keywords import PathLike
from apl_gym.errors import InputError
from apl_gym.labelling.dataset import LabellingKeywords
from apl_gym.labelling.fitting import Fit, rows_with_label
from apl_gym.labelling.project import Project
from apl_gym.labelling.settings import DEFAULT_AGENT, to_json, warn_not_loaded
from apl_gym.labelling.store import NO_CLASS, Answer, Question
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.plugins import is_plugin

_LEAST_CANDIDATES = 12  # that a batch waits for, while images are still being embedded


class _PendingStep(NamedTuple):
    """The agent's last step, whose reward is known only once its batch has been answered."""

    state: State
    action: np.ndarray
    rows: np.ndarray  # of the collection
    ms_indicator: float


class Labeller(Project):
    """Label your own images: `ask` gives the batch that an agent picks, and `tell` takes your answers.

    The learner is refitted before each batch, by the same `Episode` that the environment runs. The classes, answers
    and settings are stored, so opening the same data again resumes. An agent or learner given as `module:Class` must
    be named each time, since a store never makes apl-gym import a module; otherwise the default is used, with a
    warning. Threads may share a labeller, and it is a context manager.

    Args:
        data: A folder or an archive of images, a table or parquet file, an embedding file (.npz), or a `Bank`. Any
            labels in it are ignored.
        classes: The class names: a list, a text with commas between, or a file. By default they are the stored ones,
            or else those of the embedding file or of `labels`.
        agent: What picks each batch, as `make` takes it. By default the stored one, or else "herding". An agent that
            learns gets the hybrid reward, and starts afresh after a restart or a change of classes.
        agent_settings: The agent's settings, by name.
        store: The SQLite file for the answers. By default it is `apl-labels.sqlite` in the folder, or
            `NAME.apl-labels.sqlite` beside the file. A `Bank`'s answers stay in memory unless it is given.
        images: The folder from which an embedding file's `pool_names` start; by default the file's own.
        labels: A table of paths and labels to import, or a labelled folder or archive. The keywords `path_column`,
            `label_column` and `sheet` are for this, or else for `data`.
        overwrite: Whether that table replaces answers that differ.
        seed: The seed of every random choice. By default the stored one, or else 0.
        background: Whether to embed a folder's images in a background thread, as `apl label` does. Batches are then
            picked among those that are done, so a seed no longer fixes them. `predictions`, `classifier` and `export`
            wait for all.
        random_share: The share of the questions that chance picks, and not the agent. They find the errors and the
            junk that the classifier is sure of, which no agent asks about.
        **keywords: Keywords of `ActivePromptEnv`, except those of simulated episodes such as `rounds`, `reward`,
            `oracle`, `wrappers` and `rules`. Some have other defaults here: `learner="transductive"`,
            `query_size=10`, `max_candidates=10_000`, SigLIP as the `backbone`, and `self_training` only for an agent
            that is published with it.

    Attributes:
        agent: The agent.
        agent_name: Its name.
        settings: The settings in use.
        seed: The seed in use.
        waits_for_images: Whether `ask` is waiting for more images to be embedded in the background.

    Raises:
        InputError: If an argument is wrong, or no classes are known.
        AplError: If the store cannot be opened, or the backbone cannot be loaded.
    """

    def __init__(
        self,
        data: PathLike | Bank,
        classes: ClassList | None = None,
        *,
        agent: str | None = None,
        agent_settings: Mapping[str, Any] | None = None,
        store: PathLike | None = None,
        images: PathLike | None = None,
        labels: PathLike | None = None,
        overwrite: bool = False,
        seed: int | None = None,
        background: bool = False,
        random_share: float = 0.1,
        **keywords: Unpack[LabellingKeywords],
    ) -> None:
        if not isinstance(agent_settings, Mapping | None):
            raise InputError(f"An agent's settings go by name, as in herding.width=0.5, not as {agent_settings!r}.")
        if not (isinstance(random_share, int | float) and 0 <= random_share <= 1):
            raise InputError(f"`random_share` must be a number from 0 to 1, not {random_share!r}.")
        self._random_share, self.waits_for_images = random_share, False
        if agent is not None:
            keywords.setdefault("self_training", resolve(agent).self_training)
        super().__init__(
            data,
            classes,
            store=store,
            images=images,
            labels=labels,
            overwrite=overwrite,
            seed=seed,
            background=background,
            **keywords,
        )
        try:
            self._choose_agent(agent, agent_settings)
        except BaseException:
            self.close()  # or the background work would go on
            raise

    def ask(self) -> list[Question]:
        """Give the images to label next. Once the open batch is answered, this refits the learner and picks another.

        Returns:
            The unanswered questions of the open batch, or an empty list when no image is left.

        Raises:
            AplError: If the backbone cannot be loaded, or the store cannot be written.
        """
        while self._needs_batch():
            self._wait_for_candidates()  # without the lock, so that the review and the predictions go on meanwhile
            with self._fit_lock:
                if self._needs_batch():
                    self._pick_batch()
        self.embeddings.check_readable()  # the background work may have found that out before anyone waited for it
        return [question for question in self.batch() if question.label is None]

    def batch(self) -> list[Question]:
        """Give the open batch without fitting anything.

        Returns:
            All its questions, with the `label` of those that are answered. It is empty if no batch is open.
        """
        return [self._question(*row) for row in self.questions.batch(self.questions.open_batch())]

    def _choose_agent(self, agent: str | None, agent_settings: Mapping[str, Any] | None) -> None:
        """Make the agent from the given and the stored choices, and store them."""
        stored_name, stored_settings = self.database.fact("agent") or (DEFAULT_AGENT, {})
        if is_plugin(stored_name):  # a store must not be able to make us import a module
            if agent is None:
                warn_not_loaded("agent", stored_name, DEFAULT_AGENT)
            stored_name, stored_settings = DEFAULT_AGENT, {}
        self.agent_name: str = agent or stored_name
        kept_settings: dict[str, Any] = stored_settings if self.agent_name == stored_name else {}
        self._agent_settings = deep_merge(kept_settings, agent_settings or {})
        self._reward = HybridReward(self.settings.hybrid)  # it needs no label but the answers
        self._start_agent(self.classes)
        if self.database.set_fact("agent", [self.agent_name, to_json(self._agent_settings)]):
            self.questions.drop_unanswered()

    def _start_agent(self, names: tuple[str, ...]) -> None:
        text = self.embeddings.classes(names).text
        task = Task.from_settings(
            self.settings,
            pool_size=len(self.collection.names),
            n_classes=len(names),
            dim=text.shape[1],
            device=text.device,
            reward_has_indicator=self._reward.has_indicator,
        )
        self.agent: Agent = make(self.agent_name, task, self.seed, **self._agent_settings)
        self._agent_classes = names
        self._pending: _PendingStep | None = None

    def _needs_batch(self) -> bool:
        return self.questions.open_batch() is None and self.progress().left > 0

    def _wait_for_candidates(self) -> None:
        answered = [self.collection.rows[answer.image] for answer in self.answers.current()]
        self.waits_for_images = True
        try:
            self.embeddings.wait(_LEAST_CANDIDATES, answered)
        finally:
            self.waits_for_images = False

    @deterministic_cuda()
    def _pick_batch(self) -> None:
        """Finish the last round with its answers, and begin the next with the agent's query."""
        names, answers = self._classes_and_answers()
        if names != self._agent_classes:
            self._start_agent(names)
        fit, n_batches = self._fitter.fit(names, answers, fresh=True), self.questions.count_batches()
        if answers:
            self.accuracy()  # for its history
        answered = [self.collection.rows[answer.image] for answer in answers]
        size = self.settings.query_size or len(names)
        n_random = int((n_batches + 1) * size * self._random_share) - int(n_batches * size * self._random_share)
        rows = self._ask_agent(fit, answers, n_batches, size - n_random)
        # Chance also fills a batch when all that is left seems to be junk, which the agent is not offered.
        others = np.setdiff1d(np.flatnonzero(fit.is_embedded), [*answered, *rows])
        rows += np.random.default_rng((self.seed, n_batches, 2)).permutation(others)[: size - len(rows)].tolist()
        images = list(self.collection.names)
        asked = zip((images[row] for row in rows), self._guesses(fit, rows), strict=True)
        # Sorted by guess, since like with like is quicker to check.
        self.questions.add_batch(dict(sorted(asked, key=lambda pair: pair[1][0][0])))

    def _ask_agent(self, fit: Fit, answers: list[Answer], n_batches: int, most: int) -> list[int]:
        """Reward the agent's last step, and return the collection's rows that it picks now."""
        episode, set_aside = fit.episode, fit.ids(rows_with_label(answers, self.collection.rows, *NO_CLASS))
        episode.next_round(min(n_batches, self.settings.rounds - 1), set_aside)  # a person's episode has no known end
        if not (size := min(most, episode.query_size)):
            return []
        state = dataclasses.replace(self._state(fit, answers), query_size=np.int64(size))
        if self._pending is not None:
            self._reward_agent(self._pending, fit, state)

        action = self.agent.compute_action(state.to_observation())
        selection = episode.select(action[fit.rows], np.random.default_rng((self.seed, n_batches, 1)), size)
        rows = fit.rows[selection.ids]
        if self.agent.learns_from_reward:
            self._pending = _PendingStep(state, action, rows, selection.ms_indicator)
        return rows.tolist()

    def _state(self, fit: Fit, answers: list[Answer]) -> State:
        """Make the agent's state, with the collection's rows as pool ids, since those stay the same between batches.

        Junk is added here, since the episode's pool lacks it. An agent that does not read the junk keys is also shown
        it as labelled with its guess, or it would take that part of the pool for unexplored, and keep asking about it.
        """
        state, names = fit.episode.state(), fit.episode.pool.classes.names
        junk = fit.embedded(rows_with_label(answers, self.collection.rows, NONE_OF_THESE))
        samples = self.embeddings.pool(names, junk).samples(np.arange(len(junk)))
        state = dataclasses.replace(
            state,
            indices=fit.rows[state.indices],
            labelled_indices=fit.rows[state.labelled_indices],
            junk_indices=junk,
            junk_features=samples.features.cpu().numpy(),
        )
        if self.agent.reads_junk:
            return state
        return with_junk_as_labelled(state, fit.episode.logits(samples).argmax(dim=1).cpu().numpy())

    def _reward_agent(self, step: _PendingStep, fit: Fit, next_state: State) -> None:
        labelled = fit.episode.labelled
        was_asked = np.isin(fit.rows[labelled.ids], step.rows)
        answers = Labelled(labelled.ids[was_asked], labelled.labels[was_asked])
        reward = self._reward.score(Outcome(fit.episode, answers, step.ms_indicator, self.settings.hybrid))
        self.agent.observe(step.state.to_observation(), step.action, reward, next_state.to_observation(), False)
