"""Settings that cannot work with the data are refused before any image is embedded.

The environment.
"""

import copy
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike

from apl_gym.bank.bank import PARTS, Bank
from apl_gym.bank.build import embed_data, usable_data
from apl_gym.bank.scan import Screened
from apl_gym.config.env_settings import EnvSettings, env_settings
from apl_gym.core import rewards
from apl_gym.core.classes import Classes, chosen_descriptions
from apl_gym.core.episode import Episode
from apl_gym.core.learner import Learner
from apl_gym.core.oracle import Oracle, first_of_each_class, make_annotator, noise_matrix
from apl_gym.core.pool import Pool
from apl_gym.core.query import check_initial_labels, draw_query, row_weights
from apl_gym.core.rewards import HeldOut, rows_unlike_test
from apl_gym.core.self_training import NOTHING, Labelled
from apl_gym.core.state import Observation, Task, observation_space
from apl_gym.errors import InputError, unknown_name
from apl_gym.learners.registry import check_learner, check_training, make_learner
from apl_gym.utils.devices import choose_device


def check_against_data(settings: EnvSettings, found: Bank | Screened) -> None:
    check_training(settings)
    if isinstance(found, Bank):
        name, class_names = found.name, found.class_names
        sizes = {part: len(labels) for part in PARTS if (labels := getattr(found, f"{part}_labels")) is not None}
    else:
        name, class_names = found.source.name, found.source.class_names
        sizes = {part: len(images) for part, images in found.parts.items()}
    needs = {"The oracle": "pool", "Measuring accuracy": settings.evaluate_on}
    if settings.reward != "hybrid":
        needs[f"The {settings.reward} reward"] = "val"
    for purpose, part in needs.items():
        if not sizes.get(part):
            raise InputError(f"{purpose} needs `{part}` with `{part}_labels`, which the data {name!r} lacks.")
    query_size = min(settings.query_size or len(class_names), sizes["pool"])
    if settings.max_candidates is not None and settings.max_candidates < query_size:
        raise InputError(f"max_candidates={settings.max_candidates} is below the query size, {query_size}.")
    check_initial_labels(settings.initial_labels, sizes["pool"], settings.shots)
    noise_matrix(settings, class_names)
    chosen_descriptions(settings, class_names)


Info = dict[str, Any]


class ActivePromptEnv(gymnasium.Env[Observation, ArrayLike]):
    """Choose which images get labelled; a learner is trained on the answers. docs/environment.md has the keywords.

    Observation: the fields of `State`, with a row for each of the n candidates. Pool ids are positions in an order
    shuffled by the episode's seed, so they say nothing about labels.

    Action: non-negative weights, n by row or N by pool id. `query_size` rows are drawn by multinomial sampling, so
    exactly that many positive weights select exactly those. A wrong action raises `InputError` and changes nothing.

    Reward: the MS indicator times the real-pseudo hybrid gap (eq. 4), or the gain on validation data.

    The episode terminates after `rounds` steps or when the pool is empty. It is never truncated.

    info, which is for reports and not for agents: `accuracy`, `labels_used`, `queried` (bank rows, padded with −1),
    `wrong_labels`, `ms_indicator`, `real_gap`, `pseudo_gap`, `pseudo_labels` and `pseudo_accuracy`.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 1}  # type: ignore[misc]

    def __init__(self, *, render_mode: str | None = None, **keywords: Any) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown_name("render_mode", str(render_mode), self.metadata["render_modes"])
        self.render_mode = render_mode
        self.settings = settings = env_settings(**keywords)
        check_learner(settings.learner)
        device = choose_device(settings.device)
        found = usable_data(settings)
        check_against_data(settings, found)
        self.bank = bank = embed_data(found, settings)
        self._true_labels = np.asarray(bank.pool_labels)
        self._annotator = make_annotator(settings, bank.class_names, len(bank.pool))
        classes = Classes.of(bank, settings, device)
        self._evaluation = HeldOut(bank, settings.evaluate_on, classes)
        is_hybrid = settings.reward == "hybrid"
        self._validation = None if is_hybrid else HeldOut(bank, "val", classes, rows_unlike_test(bank))
        self._pool = Pool(bank, classes)
        self.task = Task(
            pool_size=self._pool.size,
            n_classes=len(bank.class_names),
            dim=self._pool.dim,
            query_size=min(settings.query_size or len(bank.class_names), self._pool.size),
            rounds=settings.rounds,
            preset=settings.preset,
            device=str(device),
            sampling=settings.sampling,
            reward_has_indicator=is_hybrid and settings.hybrid.indicator != "drop",
        )
        self.learner: Learner = make_learner(classes, settings)
        self.observation_space = observation_space(self.task)
        self.action_space = gymnasium.spaces.Box(0, 1, (self._pool.size,), np.float32)
        self._is_running = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        """`options` may hold `initial_labels`: a count, or rows of the bank."""
        for name in (options or {}).keys() - {"initial_labels"}:
            raise unknown_name("option", name, ["initial_labels"])
        choice = (options or {}).get("initial_labels", self.settings.initial_labels)
        initial = check_initial_labels(choice, self._pool.size, self.settings.shots)
        super().reset(seed=seed)
        self._is_running = False  # until the reset is whole
        # Seeded by draws, not spawned, so that a generator whose state was restored repeats the episode.
        root = np.random.default_rng(self.np_random.integers(1 << 63, size=2))
        episode_rng, self._query_rng, order_rng, annotator_rng = root.spawn(4)
        self._rows, ids = self._shuffle(initial, order_rng)
        if self._annotator is not None and hasattr(self._annotator, "reset"):
            self._annotator.reset(annotator_rng)
        self._oracle = Oracle(self._true_labels[self._rows], self._annotator, self._rows, self.task.n_classes)
        self._episode = episode = Episode(self._pool.reordered(self._rows), self.learner, self.settings, episode_rng)
        self._last_query = NOTHING
        if len(ids):
            episode.tell(self._oracle.ask(ids))
        if len(ids) or (self.settings.shots == 0 and not getattr(self.learner, "needs_labels", True)):
            episode.fit()
            episode.show_candidates()
        self._score = 0.0
        self._validation_gain()
        self._is_running = self._can_go_on()
        return episode.state().to_observation(), self._info(NOTHING, 0.0, 0.0, 0.0)

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, Info]:
        episode, settings = self._running_episode(), self.settings
        weights = row_weights(action, episode.candidates, self._pool.size)
        self._is_running = False  # until the round is whole: an interrupted one cannot be continued

        query = draw_query(weights, episode.query_size, self._query_rng, settings.sampling)
        self._last_query = answers = self._oracle.ask(episode.candidates[query.positions])
        episode.tell(answers)
        if settings.self_training:
            episode.self_train()
        episode.fit()

        gaps = [rewards.student_gap(episode, some, settings.hybrid) for some in (answers, episode.pseudo_labelled)]
        if settings.reward == "hybrid":
            reward = rewards.hybrid_reward(query.ms_indicator, gaps[0], gaps[1], settings.hybrid)
        else:
            reward = self._validation_gain()

        episode.round += 1
        episode.show_candidates()
        observation, info = episode.state().to_observation(), self._info(answers, query.ms_indicator, *gaps)
        self._is_running = self._can_go_on()
        return observation, reward, not self._is_running, False, info

    def render(self) -> Any:
        """With `render_mode="rgb_array"`: the pool in two dimensions, as (height, width, 3) bytes."""
        if self.render_mode is None:
            return None
        from apl_gym.envs.rendering import draw

        return draw(self.episode, self._last_query)

    @property
    def episode(self) -> Episode:
        """The latest episode: its pool, its learner and the answers so far. It holds no unpaid label."""
        if not hasattr(self, "_episode"):
            raise ResetNeeded("No episode has begun. Call reset().")
        return self._episode

    @property
    def is_running(self) -> bool:
        """Whether `step` may be called. With `shots`, an episode can be over as soon as it is reset."""
        return self._is_running

    @property
    def labelled_rows(self) -> np.ndarray:
        """For reports: the bank's row for each label so far, in the order asked, initial labels included."""
        ids = self.episode.labelled.ids
        return self._rows[ids]

    def clone(self) -> Self:
        """A copy that goes on independently, for looking ahead. It shares the bank and the backbone."""
        shared = (self.settings, self.observation_space, self.action_space, self.spec, self._true_labels)
        return copy.deepcopy(self, {id(part): part for part in (*shared, self._evaluation, self._validation)})

    def _running_episode(self) -> Episode:
        if not self._is_running:
            raise ResetNeeded("No episode is running: it has ended, or has not begun. Call reset().")
        if (
            isinstance(self.learner, Learner)
            and getattr(self.learner, "pool", self._episode.pool) is not self._episode.pool
        ):
            raise InputError("Another env has reset this env's learner. Give each its own object, or pass the class.")
        return self._episode

    def _can_go_on(self) -> bool:
        return self._episode.round < self.settings.rounds and len(self._episode.candidates) > 0

    def _shuffle(self, initial: int | np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The bank row of each pool id, and the ids that are labelled before the first round."""
        size, shots = self._pool.size, self.settings.shots
        rows = rng.permutation(size)
        if shots is not None:
            given = rows[first_of_each_class(self._true_labels[rows], size if shots == "all" else shots)]
            if len(given) and self.settings.rounds:
                rows = rng.permutation(size)  # or a candidate could not be of the class of any shot with a higher id
        elif isinstance(initial, int):
            return rows, rng.choice(size, initial, replace=False)
        else:
            given = initial
        return rows, np.argsort(rows)[given]

    def _validation_gain(self) -> float:
        before = self._score
        if self._validation is not None:
            self._score = rewards.validation_score(self._episode, self._validation, self.settings.reward)
        return self._score - before

    def _info(self, answers: Labelled, ms_indicator: float, real_gap: float, pseudo_gap: float) -> Info:
        episode = self._episode
        queried = np.full(self.task.query_size, -1)
        queried[: len(answers)] = self._rows[answers.ids]
        return {
            "accuracy": self._evaluation.accuracy(episode.logits),
            "labels_used": len(episode.labelled),
            "queried": queried,
            "wrong_labels": self._oracle.count_wrong(episode.labelled),
            "ms_indicator": ms_indicator,
            "real_gap": real_gap,
            "pseudo_gap": pseudo_gap,
            "pseudo_labels": len(episode.pseudo_labelled),
            "pseudo_accuracy": self._oracle.share_correct(episode.pseudo_labelled),
        }
