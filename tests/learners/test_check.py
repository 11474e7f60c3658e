"""`check_learner` names each fault, and passes every learner of ours."""

import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.functional import dropout, normalize

from apl_gym import GradientLearner, Head, Learner, TextHead, check_learner
from apl_gym.errors import InputError
from apl_gym.learners import LEARNERS

pytestmark = pytest.mark.filterwarnings("error:The learner")


class Good(Learner):
    def fit(self, ids, targets, weights):
        self.means = normalize((targets.T * weights) @ self.pool.features(ids))

    def logits(self, features):
        return 20 * features @ self.means.T


def changing_logits(change):
    return {"logits": lambda self, features: change(Good.logits(self, features))}


def after_fit(work):
    def fit(self, ids, targets, weights):
        Good.fit(self, ids, targets, weights)
        work(self, ids, targets, weights)

    return {"fit": fit}


def with_noise(draw):
    return after_fit(lambda self, *_: self.means[0].add_(float(draw(self))))


def keeping(name, value):
    return after_fit(lambda self, *_: setattr(self, name, value(self)))


class Accumulates(Good):
    total = 0

    def fit(self, ids, targets, weights):
        self.total = self.total + (targets.T * weights) @ self.pool.features(ids)
        self.means = normalize(self.total)


class Resumes(Accumulates):
    def reset(self, pool, rng):
        super().reset(pool, rng)
        self.total = 0

    def snapshot(self):
        return {"total": self.total}

    def restore(self, snapshot):
        self.total = snapshot["total"]
        self.means = normalize(self.total)


class CachesThePool(Good):
    cached = None

    def fit(self, ids, targets, weights):
        if self.cached is None:
            self.cached = self.pool.features(np.arange(self.pool.size))
        self.means = normalize((targets.T * weights) @ self.cached[ids])


class DividesByCounts(Good):
    def fit(self, ids, targets, weights):
        self.means = (targets.T * weights) @ self.pool.features(ids) / (weights @ targets)[:, None]


class KeepsAClosure(Good):
    def reset(self, pool, rng):
        super().reset(pool, rng)
        self.score = lambda features: 20 * features @ self.means.T

    def logits(self, features):
        return self.score(features)


class ReusesItsTensor(Good):
    def reset(self, pool, rng):
        super().reset(pool, rng)
        self.rows = torch.zeros(len(pool.classes), pool.dim)

    def fit(self, ids, targets, weights):
        super().fit(ids, targets, weights)
        self.rows.copy_(20 * self.means)

    def head(self):
        return TextHead(weights=self.rows)


class Probe(GradientLearner):
    def fit(self, ids, targets, weights):
        self.rows = self.pool.classes.text.clone()
        self.descend([self.rows], lambda: self.logits, ids, targets, weights)

    def logits(self, features):
        return 20 * features @ self.rows.T


class TrainsTheBanksText(Probe):
    def fit(self, ids, targets, weights):
        self.rows = self.pool.classes.text
        self.descend([self.rows], lambda: self.logits, ids, targets, weights)


@dataclass
class ScaledHead(Head):
    kind = "scaled"
    means: torch.Tensor
    scale: float = 1.0

    def logits(self, features):
        return self.scale * features @ self.means.T


def variant(members, base=Good):
    return members if isinstance(members, type) else type("Mine", (base,), members)


def require(condition):
    if not condition:
        raise ValueError("cannot cope")


FAULTS = [
    (changing_logits(lambda logits: None), "returned None from `logits`, and not a tensor"),
    (changing_logits(lambda logits: logits.T), r"shape \(4, 11\) from `logits`, and not \(11, 4\)"),
    (changing_logits(lambda logits: logits.squeeze()), r"shape \(4,\) from `logits`, and not \(1, 4\)"),
    (changing_logits(lambda logits: logits.long()), "torch.int64 from `logits`, and not floating-point"),
    (changing_logits(lambda logits: logits.log()), "NaN or infinity"),
    (changing_logits(lambda logits: logits - torch.inf), "not for every class"),
    (changing_logits(lambda logits: dropout(logits)), "asked again"),
    (changing_logits(lambda logits: logits - logits.mean(dim=0)), "depend on the other images in the batch"),
    ({"logits": lambda self, features: features.mul_(20) @ self.means.T}, "changed `features` in `logits`"),
    ({"logits_given": lambda self, features, zero_shot: zero_shot.log()}, "other logits from `logits_given`"),
    (after_fit(lambda self, ids, targets, weights: weights.mul_(2)), "changed `weights` in `fit`"),
    (after_fit(lambda self, ids, targets, weights: targets.zero_()), "changed `targets`"),
    (after_fit(lambda self, ids, *_: self.rng.shuffle(ids)), "changed `ids`"),
    (after_fit(lambda self, *_: self.pool.mean.zero_()), "changed `pool.mean`"),
    (TrainsTheBanksText, "changed `pool.classes.text`"),
    (with_noise(lambda self: torch.rand(())), "global random generator of `torch`, so"),
    (with_noise(lambda self: np.random.rand()), "global random generator of `numpy.random`, so"),  # noqa: NPY002
    (with_noise(lambda self: random.random()), "global random generator of `random`, so"),
    (after_fit(lambda self, *_: self.means.add_(torch.tensor(np.random.default_rng().random((4, 16))))), "not determ"),
    ({"reset": lambda self, pool, rng: None}, r"must call `super\(\).reset"),
    (Accumulates, "remembers the last episode"),
    (CachesThePool, "remembers the last episode"),
    (DividesByCounts, "NaN or infinity from `logits` after a fit with classes that have no example"),
    (after_fit(lambda self, ids, *_: ids[1]), "raised IndexError in `fit` with a single example"),
    (after_fit(lambda self, ids, *_: require(len(ids) < self.pool.size)), "every image of the pool labelled"),
    (after_fit(lambda self, ids, targets, _: require(targets.max() == 1)), "`fit` with soft targets: cannot cope"),
    (after_fit(lambda self, ids, _, weights: require(weights.min() == 1)), "pseudo-labels of weight 0.5"),
    (after_fit(lambda self, ids, *_: ids[0]) | {"needs_labels": False}, "`fit` with no examples"),
    (keeping("lock", lambda self: threading.Lock()), "cannot be deep-copied"),
    (keeping("loss", lambda self: torch.ones(1, requires_grad=True) * 2), r"cannot be deep-copied.*detach\(\)"),
    (KeepsAClosure, "do not go on alike and independently"),
    ({"snapshot": lambda self: {"means": self.means}}, "needs `restore` too"),
    ({"snapshot": lambda self: {"means": self.means.numpy()}}, "dict of tensors"),
    (variant({"restore": lambda self, saved: setattr(self, "means", saved["total"])}, Resumes), "after `restore` than"),
    (
        variant({"restore": lambda self, saved: setattr(self, "means", normalize(saved["total"]))}, Resumes),
        "trains differently in the round after `restore`",
    ),
    ({"head": lambda self: self.means}, "must return an `apl_gym.Head`.*not a Tensor"),
    ({"head": lambda self: TextHead(weights=self.means)}, "its export would be wrong"),
    (ReusesItsTensor, "changed a head that `head` had returned"),
    (keeping("prompts", lambda self: self.means), "not an `apl_gym.Prompts`"),
    (keeping("clean_probabilities", lambda self: np.ones(3)), "`clean_probabilities`"),
    ({"takes_robust_training": True}, "does not define `set_training`"),
    ({"__init__": lambda self, size: None}, "made with no arguments"),
    (variant({"fit": Good.fit}, Learner), "must define logits"),
    (dict, "subclass of apl_gym.Learner"),
]


@pytest.mark.parametrize(("members", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_each_fault_is_named(members, message):
    with pytest.raises(InputError, match=message):
        check_learner(variant(members))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (changing_logits(lambda logits: logits.softmax(dim=1)), "seems to return probabilities"),
        ({"fit": lambda self, *_: setattr(self, "means", self.pool.classes.text)}, "whatever the labels"),
        ({"fit": lambda self, ids, targets, _: Good.fit(self, ids, targets, 1)}, "ignores `weights`"),
    ],
)
def test_a_likely_slip_draws_one_warning(members, message):
    with pytest.warns(UserWarning, match=f"The learner Mine .*{message}") as caught:
        check_learner(variant(members))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_head_must_survive_saving(monkeypatch):
    learner = variant({"head": lambda self: ScaledHead(self.means, 20.0)})
    check_learner(learner)
    monkeypatch.setattr(ScaledHead, "to_tensors", lambda self: ({"means": self.means}, {}))
    with pytest.raises(InputError, match="after `to_tensors` and `from_tensors`"):
        check_learner(learner)


def test_the_pool_is_not_there_yet_in_init():
    with pytest.raises(InputError, match="set later, by `reset`"):
        check_learner(variant({"__init__": lambda self: self.pool.size}))


def seeded_globally(self):
    torch.manual_seed(int(self.rng.integers(2**63)))
    return torch.rand(())


@pytest.mark.parametrize(
    "members",
    [
        Good,
        Resumes,
        Probe,
        with_noise(lambda self: self.rng.random()),
        with_noise(seeded_globally),
        changing_logits(lambda logits: logits.double().numpy()),
        changing_logits(lambda logits: logits.masked_fill(torch.arange(4) == 3, -torch.inf)),
    ],
)
def test_sound_learners_pass_in_silence(members):
    check_learner(variant(members))


def test_the_learners_own_exception_is_the_cause():
    with pytest.raises(InputError, match="The learner Mine raised ZeroDivisionError in `fit`") as caught:
        check_learner(variant(after_fit(lambda *_: 1 / 0)))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_instance_and_the_global_generators_are_left_as_they_were():
    def draws():
        return float(torch.rand(())), np.random.rand(), random.random()  # noqa: NPY002

    def seed():
        for seeder in (torch.manual_seed, np.random.seed, random.seed):
            seeder(5)

    seed()
    expected, learner = draws(), Good()
    seed()
    check_learner(learner)
    assert draws() == expected
    assert vars(learner) == {}


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        *((name, {}) for name in LEARNERS),
        ("coop", {"training": "joapr"}),
        ("coop", {"preset": "paper"}),
        ("plot", {"training": "joapr", "preset": "paper"}),
        ("residual", {"training": "gce"}),
        ("residual", {"training": "joapr", "preset": "paper"}),
    ],
)
def test_our_learners_pass(name, keywords, tiny_clip):
    short = {"steps": 2, "epochs": 2}
    groups = {"distilled": {"steps": 2}, "upl": {"prompts": 2}, "xpl": {"ratio": 1, "threshold": 0.3}}
    prompt = short | ({"batch_size": 3} if name == "xpl" else {})
    check_learner(name, backbone=tiny_clip, prompt=prompt, residual=short, **groups, **keywords)


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [("coop", {}, "`backbone`"), ("residaul", {}, "Did you mean 'residual'"), ("residual", {"sots": 1}, "'shots'")],
)
def test_a_wrong_call_is_explained(name, keywords, message):
    with pytest.raises(InputError, match=message):
        check_learner(name, **keywords)
