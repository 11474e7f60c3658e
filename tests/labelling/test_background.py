"""Labelling while the images are still being embedded. Only as many are done as a test lets through."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from labelling.colours import CLASSES, answer_batch, paint, swatch, truth

from apl_agents import labeller as labeller_module
from apl_gym.bank import scan, stream
from apl_gym.bank.vectors import EmbeddingCache
from apl_gym.errors import AplError, InputError
from apl_gym.labelling.fitting import Fitter

IMAGES = 36


@pytest.fixture
def gate(monkeypatch, start):
    """A semaphore with a permit for each chunk of two images."""
    gate, embed = threading.Semaphore(0), EmbeddingCache.embed

    def embed_when_allowed(*given):
        assert gate.acquire(timeout=60)
        embed(*given)

    monkeypatch.setattr(EmbeddingCache, "embed", embed_when_allowed)
    monkeypatch.setattr(stream, "_FIRST_CHUNK", 2)
    monkeypatch.setattr(stream, "_MAX_CHUNK", 2)
    monkeypatch.setattr(labeller_module, "_LEAST_CANDIDATES", 4)
    yield gate
    gate.release(1000)


@pytest.fixture
def start(start):
    return lambda *given, **keywords: start(*given, **{"background": True, "learner": "residual", **keywords})


def let_through(gate, labeller, total):
    gate.release((total - labeller.embeddings.ready) // 2)
    labeller.embeddings.wait(total)


def embedded(labeller):
    return {each.path for each in labeller.predictions(wait=False)}


def stop(gate, labeller):
    """Close a labeller whose thread is at the gate, or about to be."""
    labeller.embeddings.stream._stop.set()
    gate.release()
    labeller.close()
    gate.acquire(blocking=False)


def test_batches_come_from_the_images_so_far_and_wait_for_the_rest(gate, start):
    labeller = start()
    let_through(gate, labeller, 4)
    assert {question.name for question in answer_batch(labeller)} == embedded(labeller)
    assert (labeller.embeddings.ready, labeller.progress().left) == (4, IMAGES - 4)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(labeller.ask)
        labeller.tell("red-0.png", "red")  # no answer waits
        with pytest.raises(TimeoutError):
            coming.result(0.05)
        assert (labeller.review(), len(embedded(labeller))) == ([], 4)  # nor does what needs a fit
        gate.release(IMAGES)
        assert len(coming.result()) == 4
    while answer_batch(labeller):
        pass
    assert len(labeller.labels()) == IMAGES


def test_an_export_waits_for_every_image_without_holding_up_a_batch(gate, start, tmp_path):
    labeller = start()
    let_through(gate, labeller, 8)
    answer_batch(labeller)
    with ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(labeller.predictions), threads.submit(labeller.export, tmp_path / "out")]
        classifier = threads.submit(labeller.classifier)
        assert len(labeller.ask()) == 4
        assert not any(each.done() for each in (*waiting, classifier))
        gate.release(IMAGES)
    assert len((tmp_path / "out/predictions.csv").read_text().splitlines()) == 1 + IMAGES
    assert waiting[0].result() == start(background=False).predictions()


def test_the_order_is_drawn_by_the_seed_and_a_new_start_goes_on_from_the_cache(
    gate, start, model, monkeypatch, tmp_path
):
    def first_twelve(seed, cache):
        monkeypatch.setenv("APL_CACHE", str(tmp_path / cache))
        let_through(gate, labeller := start(seed=seed), 12)
        names = embedded(labeller)
        stop(gate, labeller)
        return names

    names = first_twelve(0, "a")
    assert set(map(truth, names)) == set(CLASSES)
    assert names != first_twelve(1, "b")
    model.images = 0
    assert names == first_twelve(0, "c")
    assert embedded(labeller := start()) >= names
    gate.release(IMAGES)
    assert (len(labeller.predictions()), model.images) == (IMAGES, IMAGES)


def test_answered_images_come_first_but_leave_room_for_a_batch(gate, start, tmp_path):
    known = [f"{colour}-{number}.png" for colour in CLASSES for number in range(6)]
    rows = [f"{name},{truth(name) if name[-5] != '0' else '(none of these)'}" for name in known]
    (tmp_path / "known.csv").write_text("\n".join(["path,label", *rows]))
    labeller = start(labels=tmp_path / "known.csv")
    let_through(gate, labeller, 16)
    assert len(embedded(labeller).intersection(known)) == 12
    assert len(labeller.ask()) == 4
    assert sum(len(labeller.answered(colour)) for colour in CLASSES) == 15
    assert labeller.review() == []


def test_the_same_answers_are_fitted_again_only_for_twice_the_images_or_all(gate, start, monkeypatch):
    sizes, train = [], Fitter._train
    labeller = start()
    let_through(gate, labeller, 6)
    answer_batch(labeller)
    monkeypatch.setattr(Fitter, "_train", lambda *given: (sizes.append(given[1].pool.size), train(*given)))
    labeller.predictions(wait=False)
    for total in range(8, IMAGES + 1, 2):
        let_through(gate, labeller, total)
        labeller.predictions(wait=False)
    assert sizes == [6, 12, 24, IMAGES]


def test_views_are_embedded_too(start, photos, monkeypatch, tmp_path):
    (streamed := start(views=1).embeddings).wait()
    monkeypatch.setenv("APL_CACHE", str(tmp_path / "another"))
    rows = np.arange(IMAGES)
    pools = [each.pool(CLASSES, rows) for each in (streamed, start(background=False).embeddings)]
    np.testing.assert_allclose(pools[0].views(rows), pools[1].views(rows))
    assert not np.allclose(pools[0].views(rows)[:, 0], pools[0].features(rows))


def test_files_that_fail_later_are_reported_and_their_answers_kept(gate, start, photos, monkeypatch):
    monkeypatch.setattr(scan, "SETTLED_NANOSECONDS", 0)
    swatch("red", 0).resize((64, 64)).save(photos / "cut.jpg")
    (photos / "cut.jpg").write_bytes((photos / "cut.jpg").read_bytes()[:-40])
    (photos / "green-copy.png").write_bytes((photos / "green-1.png").read_bytes())
    content = (photos / "blue-1.png").read_bytes()
    with pytest.warns(UserWarning, match="are left out") as told:  # noqa: PT031
        labeller = start()
        labeller.tell("blue-1.png", "blue")
        (photos / "blue-1.png").write_bytes(content + b"changed")
        (photos / "green-1.png").unlink()
        gate.release(2 * IMAGES)
        while answer_batch(labeller):
            pass
    assert "cut.jpg: damaged" in "".join(str(each.message) for each in told)
    assert labeller.embeddings.stream.unreadable.keys() == {"cut.jpg", "blue-1.png"}
    assert (labeller.embeddings.ready, labeller.progress().images, labeller.progress().left) == (35, 35, 0)
    assert "green-copy.png" in {each.path for each in labeller.predictions()}
    (photos / "blue-1.png").write_bytes(content)
    with pytest.warns(UserWarning, match="cut.jpg: damaged"):  # a quick check does not pass for a full one
        assert start(background=False).labels()["blue-1.png"] == "blue"


def test_no_file_is_decoded_to_open_a_project_or_again_after_it_was_embedded(start, monkeypatch):
    monkeypatch.setattr(scan, "SETTLED_NANOSECONDS", 0)
    decoded, decode = [], scan.decode
    monkeypatch.setattr(scan, "decode", lambda content, **how: (decoded.append(content), decode(content, **how))[1])
    start().embeddings.wait()
    assert len(start(background=False).predictions()) == len(decoded) == IMAGES


@pytest.mark.parametrize("is_known_before", [False, True])
def test_a_folder_of_damaged_files_is_refused(start, tmp_path, is_known_before):
    folder = paint(tmp_path / "damaged", count=1)
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:60])
    with pytest.warns(UserWarning, match="left out"):  # noqa: PT031
        labeller = start(data=folder)
        if is_known_before:
            labeller.embeddings.stream.wait(lambda is_ready: False)
        with pytest.raises(InputError, match="no images that can be read"):
            labeller.ask()


def test_after_the_backbone_fails_the_images_so_far_can_be_labelled(gate, start, model, monkeypatch, tmp_path):
    labeller, encode = start(), model.encode_images
    let_through(gate, labeller, 4)
    with monkeypatch.context() as patch:
        patch.setattr(model, "encode_images", lambda batch: encode(batch) * np.nan)
        with pytest.warns(UserWarning, match="Embedding has stopped.* gave NaN"):  # noqa: PT031
            gate.release(IMAGES)
            labeller.embeddings.wait(5)
    assert len(answer_batch(labeller)) == 4
    with pytest.raises(AplError, match=r"32 images to go.* gave NaN"):
        labeller.ask()
    with pytest.raises(AplError, match=r"labels\.csv is written"):
        labeller.export(tmp_path / "out")
    assert (len((again := start()).predictions()), len(again.labels())) == (IMAGES, 4)


def test_closing_stops_the_work_and_whoever_waits_for_it(gate, start):
    labeller = start()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(labeller.predictions)
        stop(gate, labeller)
        with pytest.raises(AplError, match="was closed"):
            waiting.result()
    assert labeller.embeddings.ready <= 2
