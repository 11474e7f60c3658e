"""`CandidatePolicy`: its features, its picks and its files. No test pins the picks of the shipped weights."""

import dataclasses
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch
from support import made_up_bank, unit
from tianshou.data import Collector, VectorReplayBuffer

import apl_agents
from apl_agents import CandidatePolicy
from apl_agents.learned.belief import Belief, Messages
from apl_agents.learned.evidence import RIDGE, SHRINKAGE, Evidence, Regression, one_hot_columns
from apl_agents.learned.open_query import FEATURES, OpenQuery
from apl_agents.learned.policy import FORMAT, SHIPPED, Untrained
from apl_bench.studies.train import episode_area
from apl_gym.core.batch_state import UNASKED
from apl_gym.envs.task_batch import TaskBatch
from apl_gym.envs.tasks import task_sources
from apl_gym.envs.vector import batch_state
from apl_gym.errors import InputError
from apl_gym.utils.tensor_files import load_metadata

BANK = made_up_bank(n_classes=8, views=0)
TASKS = {"classes": (3, 5), "pool_per_class": (8, 14), "rounds": (2, 3), "families": "all", "mixed": 0.3}


@pytest.fixture
def policy(scene):
    return apl_agents.make("learned", scene()[0], seed=0)


def drawn(count, **changes):
    (source,), rng = task_sources(BANK, TASKS | changes), np.random.default_rng(0)
    return [source.draw(rng) for _ in range(count)]


def after_a_round(tasks):
    batch = TaskBatch(tasks)
    first = torch.arange(batch.sizes.query).expand(len(tasks), -1)
    batch.step(first.masked_fill(first >= batch.query_size[:, None], -1))
    return batch.state()


@torch.no_grad()
def open_query(policy, state):
    evidence = Evidence(state)
    return OpenQuery(evidence, policy.belief(evidence))


def sure_query(state, labels):
    """With a belief that knows the labels."""
    classes = one_hot_columns(labels, state.class_mask.shape[1])
    return OpenQuery(Evidence(state), Belief(classes, torch.full_like(classes[:, :1], -30)))


def chosen(task, state, **settings):
    return np.flatnonzero(apl_agents.make("learned", task, seed=0, **settings).weights(state))


def test_held_out_predictions_are_those_of_leaving_each_row_out():
    rng = np.random.default_rng(0)
    points, outputs = unit(rng.normal(size=(2, 12, 5))), rng.normal(size=(2, 3, 12)).astype(np.float32)
    is_chosen, cosines = rng.random((2, 12)) < [[0.6], [0.3]], points @ points.transpose(0, 2, 1)
    found = Regression.on(torch.tensor(cosines), torch.tensor(is_chosen)).held_out(torch.tensor(outputs))
    for task, row in np.ndindex(2, 12):
        others = is_chosen[task] & (np.arange(12) != row)
        inputs = points[task, others]
        weights = np.linalg.solve(inputs.T @ inputs + RIDGE * np.eye(5), inputs.T @ outputs[task][:, others].T)
        np.testing.assert_allclose(found[task, :, row], points[task, row] @ weights, atol=1e-4)


def test_the_whitened_pool_and_the_discriminant_are_those_computed_from_the_embeddings():
    (task,) = drawn(1, families="clean")
    state, labels = TaskBatch([task]).state(), torch.tensor(task.labels)[None]
    evidence, pool = Evidence(state), unit(task.bank.pool)
    points, size = unit(pool - pool.mean(axis=0)).astype(float), len(pool)
    scatter = points.T @ points + (RIDGE + SHRINKAGE * size) * np.eye(points.shape[1])
    hat = points @ np.linalg.solve(scatter, points.T)
    np.testing.assert_allclose(evidence.hat[0] + evidence.leverage[0, 0].diag(), hat, atol=1e-4)

    evidence.hat = torch.tensor(hat).float()[None]  # with its diagonal, as the textbook has it
    classes = one_hot_columns(labels, state.class_mask.shape[1])
    found, _ = Messages(Belief(classes, torch.full_like(classes[:, :1], -30)), evidence).fisher()
    sums, counts = classes[0].numpy() @ points, classes[0].sum(dim=1).numpy() + 1.5
    means = sums / counts[:, None]
    within = (scatter - sums.T @ means) / size
    np.testing.assert_allclose(found[0], means @ np.linalg.solve(within, points.T), rtol=0.01, atol=0.02)


@pytest.mark.parametrize("looks_between", [True, False])
def test_a_pick_updates_the_features_as_its_answer_would(looks_between):
    (task,) = drawn(1, families="clean")
    state, labels, picks = after_a_round([task]), torch.tensor(task.labels)[None], [9, 14, 11]
    query = sure_query(state, labels)
    for row in picks:
        if looks_between:
            query.features()
        query.add(torch.tensor([row]))
    answers = state.answers.clone()
    answers[0, picks] = labels[0, picks]
    afresh = sure_query(dataclasses.replace(state, answers=answers, query_size=state.query_size - 3), labels)
    # The weight of zero-shot is fixed for a round.
    expected = state.query_size[:, None, None] + query.evidence.counts.sum()
    prior = query.evidence.prior(
        Regression.on(state.cosines, state.answers >= 0), query.evidence.answers[:, :-1], expected
    )
    afresh.evidence.prior = lambda *_: prior
    afresh = OpenQuery(afresh.evidence, Belief(afresh._classes, torch.full_like(afresh._real, -30)))
    of_the_round = {
        "coverage_doubt",
        "coverage_few_labels",
        "herding",
        "class_in_query",
    }  # read the learner or the query
    names = [name for name in FEATURES[FEATURES.index("slope") :] if name.removeprefix("log_") not in of_the_round]
    assert torch.equal(query.free, afresh.free)
    found, wanted = (
        each.features()[query.free][:, [FEATURES.index(name) for name in names]] for each in (query, afresh)
    )
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=1e-3)


def test_features_are_in_the_columns_that_their_names_say(policy):
    (task,) = drawn(1, families="clean")
    state, labels = after_a_round([task]), torch.tensor(task.labels)[None]
    query, n_classes = sure_query(state, labels), len(task.members)
    query.add(torch.tensor([pick := 20]))
    features, free = query.features(), query.free[0]
    assert features.shape == (1, len(task.rows), len(set(FEATURES)))
    column = dict(zip(FEATURES, features[0, free].T, strict=True))
    cosines, asked, likeliest = state.cosines[0], ~free, state.probabilities[0, free].topk(2).values
    across = cosines[asked][:, free]
    variance = 1 - (across * torch.linalg.solve(cosines[asked][:, asked] + RIDGE * torch.eye(asked.sum()), across)).sum(
        0
    )
    similar = ((cosines - 1) * 2 / 0.6).exp()
    doubt = 1 + state.probabilities[0].topk(2).values.diff()[:, 0]
    herding = (doubt @ (similar - similar[asked].amax(0)[:, None]).clamp(min=0))[free]
    for name, expected in {
        "real": 2,
        "doubt": 2 * (1 - likeliest[:, 0] + likeliest[:, 1]),
        "learner_agreement": 2 * state.probabilities[0, free].gather(1, labels[0, free, None])[:, 0],
        "shots": np.log1p(task.query_size / n_classes),
        "is_first_round": 0,
        "log_herding": (herding / herding.max() + 0.02).log() + 1,
        "fit_variance": 2 * variance,
        "covered": 2 * similar[asked].amax(0)[free],
        "class_in_query": np.log(2) * (labels[0, free] == labels[0, pick]),
        "picks_left": (task.query_size - 1) / n_classes,
    }.items():
        np.testing.assert_allclose(column[name], expected, atol=1e-3, err_msg=name)


def test_padding_and_batching_change_no_feature_and_no_pick(policy):
    tasks = drawn(5)
    assert len({len(task.members) for task in tasks}) > 1
    for play in (lambda some: TaskBatch(some).state(), after_a_round):
        together = play(tasks)
        features, picks = open_query(policy, together).features(), policy.choose(together)
        for slot, task in enumerate(tasks):
            alone = play([task])
            found = features[slot, together.candidates[slot]]
            torch.testing.assert_close(found, open_query(policy, alone).features()[alone.candidates], atol=5e-3, rtol=0)
            assert picks[slot][picks[slot] >= 0].tolist() == policy.choose(alone)[0].tolist()


def test_the_picks_ignore_the_order_of_rows_and_classes_and_the_basis_of_embeddings(scene):
    rng = np.random.default_rng(1)
    given = {"junk_indices": np.array([200]), "junk_features": unit(rng.normal(size=(1, 8)))}
    task, state = scene(rows=60, labels=(0, 1, 1, 3, 2), class_embeddings=unit(rng.normal(size=(4, 8))), **given)
    basis = np.linalg.qr(rng.normal(size=(30, 8)))[0].T.astype(np.float32)
    classes, rows = np.array([2, 0, 3, 1]), rng.permutation(60)
    other = dataclasses.replace(
        state,
        features=state.features[rows] @ basis,
        labelled_features=state.labelled_features[::-1] @ basis,
        junk_features=state.junk_features @ basis,
        class_embeddings=state.class_embeddings[classes] @ basis,
        probabilities=state.probabilities[rows][:, classes],
        zero_shot=state.zero_shot[rows][:, classes],
        labels=np.argsort(classes)[state.labels[::-1]],
    )
    np.testing.assert_array_equal(np.sort(rows[chosen(task, other)]), chosen(task, state))


def test_unpaid_labels_and_held_out_data_change_no_pick(make_env, play):
    bank = made_up_bank(views=0)
    env = make_env(data=bank)
    queries = play(apl_agents.make("learned", env, seed=0), env)
    labels = (bank.pool_labels + 1) % 4
    labels[np.concatenate(queries[:-1])] = bank.pool_labels[np.concatenate(queries[:-1])]
    held_out = {
        name: values for name, values in made_up_bank(seed=1).arrays.items() if name.startswith(("val", "test"))
    }
    env = make_env(data=dataclasses.replace(bank, pool_labels=labels, **held_out))
    assert play(apl_agents.make("learned", env, seed=0), env) == queries


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [(), (0,), (0, 1, 1, 0)])
@pytest.mark.parametrize("kind", ["distinct", "identical", "certain"])
def test_any_pool_gives_a_full_query(scene, policy, kind, labels):
    for rows, query_size in [(1, 1), (2, 1), (3, 2), (5, 9), (9, 8)]:
        given = {"probabilities": np.eye(2)[np.zeros(rows, int)]} if kind == "certain" else {}
        if kind == "identical":
            given = {"features": unit(np.ones((rows, 8))), "labelled_features": unit(np.ones((len(labels), 8)))}
        _, state = scene(rows=rows, n_classes=2, query_size=query_size, labels=labels, **given)
        assert np.count_nonzero(policy.weights(state)) == min(rows, query_size)


class LikesCopies(CandidatePolicy):
    def make_network(self, n_features):
        return torch.nn.Identity()

    def score(self, features, free):
        return -50 * features[:, :, FEATURES.index("uniqueness")]


@pytest.mark.parametrize("distinct", [7, 40])  # a large query takes several rows after each scoring
def test_no_copy_is_picked_while_another_image_is_left(scene, distinct):
    images = unit(np.random.default_rng(0).normal(size=(distinct, 8)))
    which = np.repeat(np.arange(distinct), [9, 8, 7, 6, *[1] * (distinct - 4)])
    asked = {"labelled_features": images[:1], "junk_features": images[1:2], "junk_indices": np.array([2])}
    task, state = scene(rows=len(which), features=images[which], labels=(0,), query_size=distinct - 2, **asked)
    for policy in (apl_agents.make("learned", task), LikesCopies(task)):
        assert which[np.flatnonzero(policy.weights(state))].tolist() == list(range(2, distinct))


def test_a_large_pool_is_thinned_by_the_seed(scene, monkeypatch):
    task, state = scene(rows=500)
    sizes, choose = [], CandidatePolicy.choose
    monkeypatch.setattr(CandidatePolicy, "choose", lambda self, s: sizes.append(s.candidates.sum()) or choose(self, s))
    first, again, other = (apl_agents.make("learned", task, seed, most_rows=50).weights(state) for seed in (0, 0, 1))
    assert sizes == [50] * 3
    assert first.sum() == 5
    assert np.flatnonzero(first).max() > 50
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.filterwarnings("error")
def test_a_policy_passes_check_agent_before_it_is_trained():
    apl_agents.check_agent(CandidatePolicy)


def test_only_a_policy_with_its_first_random_weights_warns_and_only_once(scene):
    task, state = scene()
    fresh, changed = CandidatePolicy(task), CandidatePolicy(task)
    changed.bonus.data += 1  # as a training loop of the user's own would
    with pytest.warns(UserWarning, match="CandidatePolicy is untrained"):
        fresh.weights(state)
    assert not fresh.learned_from_validation
    with warnings.catch_warnings(action="error"):
        for policy in (fresh, changed, CandidatePolicy(task, checkpoint=SHIPPED), LikesCopies(task), Untrained(task)):
            policy.weights(state)


def test_it_acts_in_a_collector_on_the_batched_environment():
    envs = gym.make_vec("APL-Tasks-v0", 3, data=BANK, tasks=TASKS, full_state=True)
    policy, batch = apl_agents.make("learned", envs), apl_agents.for_tianshou(envs)
    assert apl_agents.for_tianshou(batch) is batch
    collector = Collector(policy, batch, VectorReplayBuffer(30, 3))
    collector.collect(n_episode=4, reset_before_collect=True, gym_reset_kwargs={"seed": 0})
    steps = collector.buffer.sample(0)[0]
    picks = policy.choose(batch_state(steps.obs))
    for wanted, before, after in zip(picks.tolist(), steps.obs.answers, steps.obs_next.answers, strict=True):
        assert {*np.flatnonzero((before == UNASKED) & (after != UNASKED))} == {*wanted} - {-1}


@pytest.mark.parametrize(
    ("name", "settings", "full_state", "message"),
    [
        ("learned", {}, False, "full_state=True"),
        ("learned", {"checkpoint": Path(__file__).with_name("learned-version-1.safetensors")}, True, "linear form"),
        ("herding", {}, True, "Use a CandidatePolicy"),
    ],
)
def test_what_cannot_play_the_batched_environment_says_why(name, settings, full_state, message):
    envs = gym.make_vec("APL-Tasks-v0", 2, data=BANK, tasks=TASKS, full_state=full_state)
    collector = Collector(apl_agents.make(name, envs, **settings), apl_agents.for_tianshou(envs))
    with pytest.raises(InputError, match=message):
        collector.collect(n_step=2, reset_before_collect=True)


def test_the_shipped_weights_beat_random_queries_on_the_demo_bank_which_they_never_saw(make_env):
    command = load_metadata(SHIPPED, FORMAT)["command"]
    assert "demo" not in command
    env = make_env(data="demo").unwrapped
    by_chance = np.mean([episode_area(apl_agents.make("random", env), env, seed) for seed in range(5)])
    assert episode_area(apl_agents.make("learned", env), env, 0) > by_chance + 0.02


@pytest.mark.parametrize(
    ("changes", "version", "message"),
    [
        ({}, "2", "format version 2"),
        ({"weights.bonus": None}, "1", "bonus differs"),
        ({"weights.network.0.bias": torch.zeros(3)}, "1", "network.0.bias differs"),
        ({"weights.network.0.bias": torch.full((64,), torch.nan)}, "1", "not finite"),
    ],
)
def test_a_bad_weights_file_is_refused_by_name_and_changes_nothing(scene, tmp_path, changes, version, message):
    policy = CandidatePolicy(scene()[0])
    first = policy.network[0].weight.clone()
    tensors = {
        name: values for name, values in (safetensors.torch.load_file(SHIPPED) | changes).items() if values is not None
    }
    safetensors.torch.save_file(tensors, tmp_path / "mine", {"format": FORMAT.name, "version": version})
    with pytest.raises(InputError, match=f"mine.*{message}"):
        policy.load(tmp_path / "mine")
    assert torch.equal(policy.network[0].weight, first)
