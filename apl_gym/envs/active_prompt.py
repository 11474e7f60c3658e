"""The Gymnasium environment, in which an agent chooses the images that get labelled."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Never, Self, Unpack

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike

from apl_gym.bank.bank import Bank
from apl_gym.bank.build import embed_data, usable_data
from apl_gym.bank.scan import ScannedImages
from apl_gym.config.env_settings import EnvSettings, HybridSettings, Precision, SelfTrainingSettings, ViewSettings
from apl_gym.config.learner_settings import (
    DistilledSettings,
    PLOTSettings,
    PromptSettings,
    ResidualSettings,
    RobustSettings,
    Training,
    TransductiveSettings,
    UPLSettings,
    XPLSettings,
)
from apl_gym.core.classes import Classes, chosen_descriptions
from apl_gym.core.episode import Episode
from apl_gym.core.learner import Learner
from apl_gym.core.oracle import Annotator, Oracle, first_of_each_class, make_annotator, noise_matrix
from apl_gym.core.pool import Pool
from apl_gym.core.query import check_initial_labels
from apl_gym.core.rewards import HeldOut, Outcome, Reward, Scores, checked_score, make_reward, validation_rows
from apl_gym.core.rules import RuleChoice, make_rule
from apl_gym.core.self_training import NOTHING, Labelled
from apl_gym.core.state import Observation, Task, observation_space
from apl_gym.envs.families import PoolDraw, PoolFamily, confusion_among, kept_classes, with_classes
from apl_gym.envs.keywords import NOT_GIVEN, Changes, EnvKeywords, PathLike, WrapperChoice, resolve_settings
from apl_gym.envs.plugin_wrappers import apply_wrappers, load_wrapper
from apl_gym.envs.step_limit import RoundsEnv
from apl_gym.errors import InputError, unknown_name
from apl_gym.learners.registry import check_learner_choice, check_learners_data, check_training, make_learner
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.devices import choose_device

RESET_OPTIONS = ("initial_labels", "fit_cache")

Info = dict[str, Any]


class ActivePromptEnv(RoundsEnv):
    """Active prompt learning: an agent chooses which images get labelled, and a learner is trained on the answers.

    A step is one round: draw a query from the action, ask the oracle, make pseudo-labels, fit the learner, and compute
    the reward. Below, the pool has N images, of which n are candidates and m are labelled. There are K classes, and an
    embedding has D dimensions.

    **Observation.** A dict of new NumPy arrays, with the fields of `State`: for the candidates, `indices` `(n,)`,
    `features` `(n, D)`, and `probabilities`, `zero_shot` and `residuals` `(n, K)`; for the labelled images,
    `labelled_indices` `(m,)`, `labelled_features` `(m, D)` and `labels` `(m,)`; and the numbers `round` and
    `query_size`. Indices are pool ids: positions in an order that the episode's seed shuffles, so they say nothing
    about labels. Nothing in an observation depends on test data, or on a label that was not paid for.

    **Action.** Non-negative weights, one for each candidate `(n,)` or for each pool id `(N,)`. The query is
    `query_size` multinomial draws, with each duplicate replaced by the heaviest candidate not yet picked. Exactly
    `query_size` positive weights therefore select exactly those images.

    **Reward.** By default the paper's (eq. 4): the MS indicator times the learner's gap on the new labels and the
    pseudo-labels. It does not measure accuracy, so do not rank agents by its return.

    **Episode end.** It terminates after `rounds` steps or when the pool is empty, and is never truncated.

    **Info.** It is for reports, and must not be given to an agent. The keys are the same at `reset` and at each step.

    | key | meaning |
    |---|---|
    | `accuracy` | on the `evaluate_on` split, from 0 to 1 |
    | `labels_used`, `wrong_labels` | the labels so far, initial ones included, and how many of them are wrong |
    | `junk_labels` | how many of `labels_used` were spent on junk |
    | `queried` | the last query as rows of the bank, padded with −1. A near copy has its original's row |
    | `ms_indicator`, `real_gap`, `pseudo_gap` | the parts of the paper's reward |
    | `pseudo_labels`, `pseudo_accuracy` | how many pseudo-labels there are, and the share that is right |

    **Keywords.** One that is not given takes the learner's own default, or else the preset's, or else the one stated
    here. For a group of settings, a dict such as `ust={"per_class": 5}` changes the keys that it names, and a settings
    object replaces the whole group. A plug-in can be given as `"module:Class"`, where the module lies in the current
    folder or is installed.

    Args:
        data: A data set's name, a folder of images, a label table, an embedding file (`.npz`) or a `Bank`. The
            default is "demo", or the set in the environment's id.
        data_root: The folder of the named sets. By default `$APL_DATA`, or else `data/` in the cache.
        backbone: An open_clip `name:tag`, a transformers id or a folder. By default OpenAI's CLIP ViT-B/32, or the
            one that a ready bank names.
        template: The zero-shot prompt. By default the data's own, or else "a photo of a {}.".
        views: Augmented views of each pool image, for self-training. Five are made by default, and a ready bank
            keeps at most this many.
        train_views: Cropped and flipped views of each pool image, to train on. By default there are none, or as
            many as `views` if the learner is on the `paper` schedule.
        view_recipe: How an augmented view is made.
        local_features: Also embed up to 49 places of each image and view. It is on if the learner needs them.
        keep_images: Keep the way to each image's file in the bank. It is on if the learner needs the images.
        teachers: Other backbones, whose zero-shot logits for the pool the bank keeps. A learner that needs them gets
            a ready bank's own by default, or else those of RN101, ViT-B/32, ViT-B/16 and ViT-L/14.
        pool_size: Keep a seeded subset of this many pool images, and embed only those. By default all are kept.
        val_size: The same for the validation images.
        test_size: The same for the test images.
        skip_unreadable: Leave out missing and damaged images instead of stopping. False by default.
        path_column: The column of a table that names the images, by its heading or its number from 1. It is needed
            only where an error asks for it, as are the next two.
        label_column: The column of a table that has the labels, or the one-hot columns with commas between.
        sheet: The sheet of a workbook that has the table.
        pixel_range: The values that are black and white in 16-bit and float images. By default the images decide.
        device: "auto" (the default, which is CUDA where there is one), "cpu", "cuda", "cuda:N" or "mps".
        precision: Of the backbone: "auto" (the default, which is bf16 where the hardware has it), "fp32" or "bf16".
        learner: "coop" (the default), "residual", "transductive", "distilled", "cocoop", "upl", "upl_star", "plot",
            "xpl", or your own `Learner` as `"module:Class"`, a class or an object.
        training: "plain" (the default), or "gce", "joapr" or "joapr_star", which withstand wrong labels.
        descriptions: Sentences about each class: "builtin", a JSON file or a mapping. By default there are none.
        rounds: Steps in an episode, 8 by default. It may be 0 with `shots`.
        query_size: Labels in a round, K by default.
        initial_labels: Labels given before the first round: a count of random ones, or rows of the bank. 0 by default.
        shots: In place of `initial_labels`, this many random labels of each true class, or "all".
        max_candidates: Offer only a seeded subset of the unlabelled pool, drawn anew each round. Pseudo-labels come
            from it too. By default there is no limit, or 50,000 for ImageNet.
        rules: Offer only a shortlist, which these rules take turns to fill in each round. They are those of
            `Shortlist`, or your own `Rule` as `"module:Class"`, a class or an object. By default there are none.
            The spaces and the pseudo-labels do not depend on them.
        shortlist_size: How many candidates the `rules` put forward, but never fewer than a query. By default 64, or
            four for each label of a query if that is more.
        sampling: "multinomial" (the default), or "top_k" to take the heaviest candidates.
        self_training: Whether to train on UST's pseudo-labels too. True by default. A learner that makes its own
            use of the unlabelled pool skips it.
        reward: "hybrid" (the default, the paper's); "accuracy" or "likelihood", which are the round's gain on the
            validation set; or your own `Reward` as `"module:Class"`, a class or an object.
        noise: How the oracle errs: "symmetric" (any other class), "pair" (the next class), or a `(K, K)` confusion
            matrix as an array, a data frame or a file. By default it is always right.
        noise_rate: The share of wrong answers. On its own it means symmetric noise.
        oracle: In place of `noise`, your own `Annotator` as `"module:Class"`, a class or an object.
        long_tail: Thin the pool until its largest class has this many times the images of its smallest, with sizes
            that fall geometrically between. Each episode's seed decides which classes are rare.
        junk: The share of the pool that belongs to no class. It comes from the data's own junk, or else from classes
            that are set aside. By default the pool has the junk that the data has.
        near_copies: The share of the pool that is near copies of its other images. 0 by default.
        misleading_names: The share of classes whose names and descriptions are swapped among themselves. 0 by default.
        pool_share: Each episode keeps its own seeded share of the pool, but no fewer images than it can label. 1 by
            default, and 0.8 in a comparison.
        balanced: Whether every class weighs the same in `info["accuracy"]` and in validation scores. By default it
            does with a `long_tail`.
        wrappers: Gymnasium wrappers that add keys to the observation, as `"module:Class"` or classes, the first
            innermost. Agents find the keys in `State.extras`. Only `gym.make` and `make_env` can apply them.
        evaluate_on: Where `info["accuracy"]` is measured: "test" (the default), or "val" for choosing settings.
        preset: "default", or "paper" for the published protocol.
        prompt: The layout of a learner's prompts, and their training.
        residual: The settings of the "residual" learner.
        transductive: The settings of the "transductive" learner.
        distilled: The settings of the "distilled" learner.
        upl: The settings of the "upl" and "upl_star" learners.
        plot: The settings of the "plot" learner.
        xpl: The settings of the "xpl" learner.
        robust: The settings of GCE and JoAPR.
        ust: The settings of self-training.
        hybrid: The settings of the paper's reward.
        render_mode: "rgb_array" makes `render` draw the pool.
        **unknown: Any other keyword is refused, with the nearest known one as a hint.

    Attributes:
        settings: All the settings in force.
        task: The sizes that an agent may know.
        bank: The embeddings, with their true labels. It is for reports, and not for agents. It lacks any class that
            `junk` has set aside.
        family: What draws each episode's pool. Its `description` and `share` are for reports.
        learner: The learner.
        reward: The `Reward` object.

    Raises:
        InputError: If a keyword is unknown or wrong, or does not suit the data. This is checked before any image is
            embedded.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 1}  # type: ignore[misc]

    @deterministic_cuda()
    def __init__(
        self,
        *,
        data: PathLike | Bank = NOT_GIVEN,
        data_root: PathLike | None = NOT_GIVEN,
        backbone: str | None = NOT_GIVEN,
        template: str | None = NOT_GIVEN,
        views: int | None = NOT_GIVEN,
        train_views: int | None = NOT_GIVEN,
        view_recipe: ViewSettings | Changes = NOT_GIVEN,
        local_features: bool = NOT_GIVEN,
        keep_images: bool = NOT_GIVEN,
        teachers: str | Sequence[str] | None = NOT_GIVEN,
        pool_size: int | None = NOT_GIVEN,
        val_size: int | None = NOT_GIVEN,
        test_size: int | None = NOT_GIVEN,
        skip_unreadable: bool = NOT_GIVEN,
        path_column: str | int | None = NOT_GIVEN,
        label_column: str | int | None = NOT_GIVEN,
        sheet: str | None = NOT_GIVEN,
        pixel_range: tuple[float, float] | None = NOT_GIVEN,
        device: str = NOT_GIVEN,
        precision: Precision = NOT_GIVEN,
        learner: str | type[Learner] | Learner = NOT_GIVEN,
        training: Training = NOT_GIVEN,
        descriptions: PathLike | Mapping[str, Any] | None = NOT_GIVEN,
        rounds: int = NOT_GIVEN,
        query_size: int | None = NOT_GIVEN,
        initial_labels: int | ArrayLike = NOT_GIVEN,
        shots: int | Literal["all"] | None = NOT_GIVEN,
        max_candidates: int | None = NOT_GIVEN,
        rules: RuleChoice | Sequence[RuleChoice] = NOT_GIVEN,
        shortlist_size: int | None = NOT_GIVEN,
        sampling: Literal["multinomial", "top_k"] = NOT_GIVEN,
        self_training: bool = NOT_GIVEN,
        reward: str | type[Reward] | Reward = NOT_GIVEN,
        noise: PathLike | ArrayLike | None = NOT_GIVEN,
        noise_rate: float | None = NOT_GIVEN,
        oracle: str | type[Annotator] | Annotator | None = NOT_GIVEN,
        long_tail: float | None = NOT_GIVEN,
        junk: float | None = NOT_GIVEN,
        near_copies: float = NOT_GIVEN,
        misleading_names: float = NOT_GIVEN,
        pool_share: float = NOT_GIVEN,
        balanced: bool | None = NOT_GIVEN,
        wrappers: WrapperChoice | Sequence[WrapperChoice] = NOT_GIVEN,
        evaluate_on: Literal["test", "val"] = NOT_GIVEN,
        preset: Literal["default", "paper"] = NOT_GIVEN,
        prompt: PromptSettings | Changes = NOT_GIVEN,
        residual: ResidualSettings | Changes = NOT_GIVEN,
        transductive: TransductiveSettings | Changes = NOT_GIVEN,
        distilled: DistilledSettings | Changes = NOT_GIVEN,
        upl: UPLSettings | Changes = NOT_GIVEN,
        plot: PLOTSettings | Changes = NOT_GIVEN,
        xpl: XPLSettings | Changes = NOT_GIVEN,
        robust: RobustSettings | Changes = NOT_GIVEN,
        ust: SelfTrainingSettings | Changes = NOT_GIVEN,
        hybrid: HybridSettings | Changes = NOT_GIVEN,
        render_mode: str | None = None,
        **unknown: Never,
    ) -> None:
        keywords = {
            "data": data,
            "data_root": data_root,
            "backbone": backbone,
            "template": template,
            "views": views,
            "train_views": train_views,
            "view_recipe": view_recipe,
            "local_features": local_features,
            "keep_images": keep_images,
            "teachers": teachers,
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
            "learner": learner,
            "training": training,
            "descriptions": descriptions,
            "rounds": rounds,
            "query_size": query_size,
            "initial_labels": initial_labels,
            "shots": shots,
            "max_candidates": max_candidates,
            "rules": rules,
            "shortlist_size": shortlist_size,
            "sampling": sampling,
            "self_training": self_training,
            "reward": reward,
            "noise": noise,
            "noise_rate": noise_rate,
            "oracle": oracle,
            "long_tail": long_tail,
            "junk": junk,
            "near_copies": near_copies,
            "misleading_names": misleading_names,
            "pool_share": pool_share,
            "balanced": balanced,
            "wrappers": wrappers,
            "evaluate_on": evaluate_on,
            "preset": preset,
            "prompt": prompt,
            "residual": residual,
            "transductive": transductive,
            "distilled": distilled,
            "upl": upl,
            "plot": plot,
            "xpl": xpl,
            "robust": robust,
            "ust": ust,
            "hybrid": hybrid,
        }
        given = {name: value for name, value in keywords.items() if value is not NOT_GIVEN}
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown_name("render_mode", str(render_mode), self.metadata["render_modes"])
        self.render_mode = render_mode
        self.settings = resolve_settings(**given, **unknown)
        if self.settings.wrappers:
            raise InputError("An env cannot wrap itself. Give `wrappers` to gym.make or apl_gym.make_env instead.")
        self._load(self.settings)
        self._episode: Episode | None = None
        self._scores: Scores | None = None  # on the validation set, after the latest round
        self._is_running = False

    @deterministic_cuda()
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        """Begin an episode: draw and shuffle the pool, and train the learner on any initial labels.

        Args:
            seed: It fixes the whole episode, given the actions.
            options: For this episode only. `initial_labels` replaces the keyword of that name. `fit_cache` is a
                `FitCache`, through which the learner is then trained.

        Returns:
            The first observation, and the info.

        Raises:
            InputError: If an option is unknown or wrong.
        """
        options, settings = options or {}, self.settings
        for name in options.keys() - RESET_OPTIONS:
            raise unknown_name("option", name, RESET_OPTIONS)
        choice = options.get("initial_labels", settings.initial_labels)
        initial = self._checked_initial_labels(choice)
        super().reset(seed=seed)
        self._is_running = False  # until the reset is complete
        # Seeded by draws, not spawned, so that a generator whose state was restored repeats the episode.
        root = np.random.default_rng(self.np_random.integers(1 << 63, size=2))
        episode_rng, self._query_rng, order_rng, annotator_rng, reward_rng, family_rng = root.spawn(6)
        draw = self.family.draw(family_rng, NOTHING.ids if isinstance(initial, int) else initial)
        order, ids = self._shuffle(draw, initial, order_rng)
        self._rows, self._true_labels, self._renaming = draw.rows[order], draw.labels[order], draw.renaming
        if self._annotator is not None:
            self._annotator.reset(annotator_rng)
        self._oracle = Oracle(self._true_labels, self._annotator, self._rows, self.task.n_classes)
        if self.family.is_whole:
            pool = self._pool.reordered(self._rows)
        else:
            pool = self._pool.drawn(self._rows, draw.partners[order], draw.mix[order])
        self._episode = episode = Episode(pool, self.learner, settings, episode_rng, options.get("fit_cache"))
        if len(ids):
            episode.tell(self._oracle.ask(ids))
        if len(ids) or (settings.shots == 0 and not self.learner.needs_labels):
            episode.fit()
            episode.next_round(0)
        self._last_query, self._scores = NOTHING, None
        start = self._outcome(NOTHING, 0.0)
        self.reward.reset(start, reward_rng)
        self._is_running = self._has_next_round()
        return episode.state().to_observation(), self._info(start)

    @deterministic_cuda()
    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, Info]:
        """Play one round, as in the paper's Figure 2.

        Args:
            action: Non-negative weights, shape `(n,)` by candidate or `(N,)` by pool id.

        Returns:
            The next observation, the reward, whether the episode has terminated, False, and the info.

        Raises:
            InputError: If the action has the wrong length, or a negative, NaN or infinite weight. The environment is
                then unchanged.
            ResetNeeded: If no episode is running.
        """
        episode = self._running_episode()
        query = episode.select(action, self._query_rng)  # multinomial sampling
        self._is_running = False  # until the round is complete: an interrupted one cannot be continued
        self._last_query = answers = self._oracle.ask(query.ids)
        episode.update(answers)  # pseudo-labels from the teacher, then the student's training
        episode.next_round()
        outcome = self._outcome(answers, query.ms_indicator)
        reward = checked_score(self.reward, outcome)

        observation, info = episode.state().to_observation(), self._info(outcome)
        self._is_running = self._has_next_round()
        return observation, reward, not self._is_running, False, info

    def render(self) -> Any:
        """Draw the pool in two dimensions, with its labels, its pseudo-labels and the last query.

        Returns:
            RGB bytes of shape `(720, 960, 3)`, or None without a `render_mode`.
        """
        if self.render_mode is None:
            return None
        from apl_gym.envs.rendering import draw  # matplotlib and scikit-learn are slow to import

        return draw(self.episode, self._last_query)

    @property
    def episode(self) -> Episode:
        """The latest episode: its pool, its learner and the answers so far. It holds no unpaid label."""
        if self._episode is None:
            raise ResetNeeded("No episode has begun. Call reset().")
        return self._episode

    @property
    def is_running(self) -> bool:
        """Whether `step` may be called. With `shots`, an episode can be over as soon as it is reset."""
        return self._is_running

    @property
    def labelled_rows(self) -> np.ndarray:
        """The bank's row for each answer so far, in the order asked, with initial labels and junk. For reports."""
        ids = self.episode.answers.ids
        return self._rows[ids]

    @property
    def right_answers(self) -> np.ndarray:
        """What each answer so far should have been, in the same order. It is for reports.

        With `misleading_names`, these are not the bank's labels: an image's class is the name that it goes under.
        """
        ids = self.episode.answers.ids
        return self._true_labels[ids]

    def clone(self) -> Self:
        """Copy the environment at this point of its episode, for looking ahead.

        Returns:
            An environment that goes on independently. It shares the bank and the backbone, and has no `fit_cache`.
        """
        shared = (self.settings, self.observation_space, self.action_space, self.spec)
        dropped = {} if self._episode is None else {id(self._episode.fit_cache): None}
        return copy.deepcopy(self, {id(part): part for part in shared} | dropped)

    def estimate_seconds(self, fit_sizes: Sequence[int], *, scored: int, train_views: int) -> list[float] | None:
        """Ask the learner for its `estimate_seconds`, on a pool of an episode's size. Any running episode ends."""
        self._is_running = False
        self.learner.reset(
            self._pool.reordered(np.arange(self.family.size) % self._pool.size), np.random.default_rng(0)
        )
        return self.learner.estimate_seconds(fit_sizes, scored=scored, train_views=train_views)

    def _load(self, settings: EnvSettings) -> None:
        """Open or embed the data, and make the parts that all episodes share."""
        check_learner_choice(settings.learner)
        for choice in settings.rules:
            make_rule(choice)
        self.reward = make_reward(settings)
        device = choose_device(settings.device)
        found = usable_data(settings)
        check_against_data(settings, found)
        whole = embed_data(found, settings)
        kept = kept_classes(settings, len(whole.class_names), whole.labels["pool"])
        self.bank = bank = with_classes(whole, kept)
        if bank is not whole:
            settings = _with_confusion_among(settings, whole.class_names, kept)
            check_against_data(settings, bank)
        self.family = PoolFamily(bank, settings)
        self._checked_initial_labels(settings.initial_labels)
        classes = Classes.of(bank, settings, device)
        self.learner = make_learner(classes, settings)
        check_learners_data(self.learner, settings, bank)  # what a plain factory makes is known only now
        self.weights_digest = classes.weights_digest  # for a run's id: a bank may know its model only by name
        self._pool = Pool(bank, classes)
        self._annotator = make_annotator(settings, bank.class_names, len(bank.pool))
        self._evaluation = HeldOut(bank, settings.evaluate_on, classes, balanced=settings.is_balanced)
        self._validation = None
        if self.reward.uses_validation:
            self._validation = HeldOut(bank, "val", classes, validation_rows(bank), balanced=settings.is_balanced)
        self.task = Task.from_settings(
            settings,
            pool_size=self.family.size,
            n_classes=len(bank.class_names),
            dim=self._pool.dim,
            device=device,
            reward_has_indicator=self.reward.has_indicator,
        )
        self.observation_space = observation_space(self.task)
        self.action_space = gymnasium.spaces.Box(0, 1, (self.family.size,), np.float32)

    def _running_episode(self) -> Episode:
        if not self._is_running:
            raise ResetNeeded("No episode is running: it has ended, or has not begun. Call reset().")
        if self.learner.pool not in (None, self.episode.pool):
            raise InputError("Another env has reset this env's learner. Give each its own object, or pass the class.")
        return self.episode

    def _has_next_round(self) -> bool:
        return self.episode.round < self.settings.rounds and len(self.episode.candidates) > 0

    def _checked_initial_labels(self, choice: object) -> int | np.ndarray:
        """Check a count against the drawn pool, and rows against the bank too."""
        is_count = np.ndim(choice) == 0  # type: ignore[arg-type]
        initial = check_initial_labels(
            choice, self.family.size if is_count else len(self.bank.pool), self.settings.shots
        )
        if not isinstance(initial, int):
            check_initial_labels(len(initial), self.family.n_originals)
        return initial

    def _shuffle(
        self, draw: PoolDraw, initial: int | np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Choose each pool id's position in the draw, and the ids that are labelled before the first round."""
        size, shots = self.family.size, self.settings.shots
        order = rng.permutation(size)
        if shots is not None:
            given = order[first_of_each_class(draw.labels[order], size if shots == "all" else shots)]
            if len(given) and self.settings.rounds:
                order = rng.permutation(size)  # or a candidate could not be of the class of any shot with a higher id
        elif isinstance(initial, int):
            return order, rng.choice(size, initial, replace=False)
        else:
            given = draw.positions_of(initial)
        return order, np.argsort(order)[given]

    def _outcome(self, answers: Labelled, ms_indicator: float) -> Outcome:
        """Sum up the round for the reward, with validation scores only if it has asked for them."""
        validation = None
        if self._validation is not None:
            after = self._validation.renamed(self._renaming).scores(self.episode.logits)
            validation, self._scores = (self._scores or after, after), after
        return Outcome(self.episode, answers, ms_indicator, self.settings.hybrid, validation)

    def _info(self, outcome: Outcome) -> Info:
        episode = outcome.episode
        queried = np.full(self.task.query_size, -1)
        queried[: len(self._last_query)] = self._rows[self._last_query.ids]
        return {
            "accuracy": self._evaluation.renamed(self._renaming).accuracy(episode.logits),
            "labels_used": len(episode.answers),
            "junk_labels": len(episode.junk),
            "queried": queried,
            "wrong_labels": self._oracle.count_wrong(episode.answers),
            "ms_indicator": outcome.ms_indicator,
            "real_gap": outcome.real_gap,
            "pseudo_gap": outcome.pseudo_gap,
            "pseudo_labels": len(episode.pseudo_labelled),
            "pseudo_accuracy": self._oracle.share_correct(episode.pseudo_labelled),
        }


def make_env(
    *, data: PathLike | Bank = NOT_GIVEN, render_mode: str | None = None, **keywords: Unpack[EnvKeywords]
) -> gymnasium.Env:
    """Make an `ActivePromptEnv` inside its `wrappers`. This is what `gym.make` calls.

    Args:
        data: As for `ActivePromptEnv`.
        render_mode: As for `ActivePromptEnv`.
        **keywords: The other keywords of `ActivePromptEnv`.

    Returns:
        The environment itself if there are no `wrappers`, or else the outermost one. `unwrapped` is the environment.

    Raises:
        InputError: If a keyword or a wrapper is wrong.
    """
    settings = resolve_settings(**keywords)
    classes = [load_wrapper(choice) for choice in settings.wrappers]  # before any image is embedded
    keywords["wrappers"], keywords["rules"] = (), settings.rules
    env = ActivePromptEnv(data=data, render_mode=render_mode, **keywords)
    env.settings = dataclasses.replace(env.settings, wrappers=settings.wrappers)
    return apply_wrappers(env, classes)


# `gym.make` reads the render modes from its entry point, to offer "human" and "rgb_array_list".
make_env.metadata = ActivePromptEnv.metadata  # type: ignore[attr-defined]


def _with_confusion_among(settings: EnvSettings, class_names: Sequence[str], kept: np.ndarray) -> EnvSettings:
    """Fit the user's own confusion matrix, which is for all of the data's classes, to those that stay."""
    matrix = None if settings.noise_rate is not None else noise_matrix(settings, class_names)
    return settings if matrix is None else dataclasses.replace(settings, noise=confusion_among(matrix, kept))


def check_against_data(settings: EnvSettings, found: Bank | ScannedImages) -> None:
    """Refuse settings that cannot work with the data, before any image is embedded."""
    check_training(settings)
    check_learners_data(settings.learner, settings, found)
    if isinstance(found, Bank):
        name, class_names = found.name, found.class_names
        labels = found.labels
    else:
        name, class_names = found.source.name, found.source.class_names
        labels = {part: np.asarray(images.labels) for part, images in found.parts.items()}
    sizes = {part: len(each) for part, each in labels.items()}
    needs = {"The oracle": "pool", "Measuring accuracy": settings.evaluate_on}
    if (reward := make_reward(settings)).uses_validation:
        needs[f"The {settings.reward if isinstance(settings.reward, str) else type(reward).__name__} reward"] = "val"
    for purpose, part in needs.items():
        if not sizes.get(part):
            raise InputError(f"{purpose} needs `{part}` with `{part}_labels`, which the data {name!r} lacks.")
    kept = kept_classes(settings, len(class_names), labels["pool"])
    query_size = min(settings.query_size or len(kept), sizes["pool"])
    if settings.max_candidates is not None and settings.max_candidates < query_size:
        raise InputError(f"max_candidates={settings.max_candidates} is below the query size, {query_size}.")
    check_initial_labels(settings.initial_labels, sizes["pool"], settings.shots)
    noise_matrix(settings, class_names)
    chosen_descriptions(settings, [class_names[number] for number in kept])
