"""Which images count as copies of one another."""

import tracemalloc

import numpy as np
import pytest
from data.trees import photo
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

from apl_gym.data.copies import SKETCH, group_copies, sketch
from apl_gym.data.images import decode
from apl_perf.copies import CHANGES, as_jpeg, copies, scaled


def groups(images, **keywords):
    sketches = np.frombuffer(b"".join(sketch(image.convert("RGB"), 0) for image in images), SKETCH)
    return group_copies(sketches, **keywords).tolist()


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_joins_its_original_and_no_other(change):
    originals = [photo(seed) for seed in range(20)]
    found = groups([*originals, *map(CHANGES[change], originals)])
    assert found[:20] == found[20:]
    assert len(set(found)) == 20


def test_every_orientation_is_a_copy():
    assert len(set(groups([photo(0), *(photo(0).transpose(way) for way in Image.Transpose)]))) == 1


def test_a_chain_is_one_group_in_any_order():
    steps = [Image.eval(photo(0), lambda value, step=step: value // 2 + 5 * step) for step in range(8)]
    assert len(set(groups([steps[0], steps[2]]))) == 2
    (whole,) = set(groups(steps))
    assert set(groups(steps[::2] + steps[1::2])) == {whole}


def with_object(place):
    image = photo(0, (320, 240))
    ImageDraw.Draw(image).ellipse((30 * place, 100, 30 * place + 20, 120), "black")
    return image


def faint(seed):
    slope = np.linspace(0, 3, 64)[:, None, None]
    return Image.fromarray((60 + slope + np.random.default_rng(seed).normal(0, 2, (64, 64, 1))).astype("u1")[..., 0])


LOOK_ALIKES = {
    "digits": lambda: [Image.fromarray((15 * x).astype("u1")).resize((28, 28)) for x in load_digits().images[:300]],
    "objects before one background": lambda: map(with_object, range(10)),
    "faint textures on one slope": lambda: map(faint, range(50)),
    "blanks": lambda: [Image.new("L", (30, 30), grey) for grey in range(20)],
    "one picture in three colours": lambda: [
        Image.merge("RGB", [photo(0).convert("L") if band == lit else Image.new("L", (96, 72)) for band in range(3)])
        for lit in range(3)
    ],
    "single pixels": lambda: [Image.new("L", (1, 1), grey) for grey in range(3)],
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_images_that_only_look_alike_stay_apart(kind):
    found = groups(LOOK_ALIKES[kind]())
    assert len(set(found)) == len(found)


@pytest.mark.parametrize(
    ("noise", "shift", "counted"), [(1.7, 0, False), (0.8, 4, False), (0.8, 0, True), (0, 4, True)]
)
def test_a_doubtful_pair_is_joined_for_a_split_but_not_counted(noise, shift, counted):
    rng = np.random.default_rng(0)
    shared = rng.normal(100, 4, (16, 16))
    pair = [Image.fromarray((shared + rng.normal(mean, noise, (16, 16))).astype("u1")) for mean in (0, shift)]
    assert [len(set(groups(pair, strict=strict))) for strict in (False, True)] == [1, 2 - counted]


def test_blanks_with_the_same_pixels_are_copies():
    assert len(set(groups([Image.new("L", (9, 9), 7), Image.new("RGB", (9, 9), (7, 7, 7))]))) == 1


def test_memory_is_linear():
    def peak(count):
        sketches, rng = np.zeros(count, SKETCH), np.random.default_rng(0)
        sketches["grey"] = rng.integers(-127, 128, sketches["grey"].shape)
        sketches["pixels"], sketches["size"], sketches["step"] = np.arange(count), 64, 0.01  # so every pair is compared
        tracemalloc.start()
        assert len(set(group_copies(sketches))) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)  # the imports
    assert peak(400) < 4.2 * peak(100)


def test_real_copies_are_found_and_the_sea_is_not_one_chain(shared_data):
    def read(pattern, count):
        return [decode(file.read_bytes()) for file in sorted(shared_data.glob(pattern))[:count]]

    assert len(set(groups(read("eurosat/2750/SeaLake/*", 400)))) >= 390
    shores = [read(f"eurosat/2750/SeaLake/SeaLake_{number}.jpg", 1)[0] for number in (53, 1130, 232, 246)]
    assert len(set(groups(shores, strict=True))) == 4
    textures = read("dtd/images/*/*", 100)
    found = groups([*textures, *(as_jpeg(scaled(image, 0.5), 75) for image in textures)])
    assert np.mean(np.equal(found[:100], found[100:])) >= 0.95


def test_the_benchmark_prints_groups_and_recall(tmp_path, capsys):
    for number, seed in enumerate([0, 0, 1]):
        photo(seed).save(tmp_path / f"{number}.png")
    copies([tmp_path], sample=2)
    output = capsys.readouterr().out
    assert "2 of 3 images are in groups, the largest of 2" in output
    assert "half size: 100.0%" in output
