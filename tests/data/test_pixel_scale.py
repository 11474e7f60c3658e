import numpy as np
import pytest
import tifffile
from data.trees import picture

from apl_gym.bank.build import inspect_data
from apl_gym.bank.scan import decode_known
from apl_gym.config.env_settings import BankSettings
from apl_gym.config.overrides import override
from apl_gym.data.pixel_scale import choose_range, used_range
from apl_gym.errors import InputError


@pytest.mark.parametrize(
    ("used", "depth", "expected"),
    [
        ([(0, 900), (5, 3000)], "integers", (0, 4095)),
        ([(0, 3000)] * 63 + [(0, 28_000)], "integers", (0, 4095)),
        ([(-80, 8200)], "integers", (0, 10_000)),
        ([(3, 9)], "integers", (0, 255)),
        ([(29_100, 30_900)], "integers", (28_672, 31_232)),
        ([(-1000, 2500)], "integers", (-1024, 3072)),
        ([(-0.02, 1.04)], "floats", (0, 1)),
        ([(-0.9, 0.8)], "floats", (-1, 1)),
        ([(0, 0.03)], "floats", (0, 0.03125)),
        ([(0.5, 3)], "floats", (0, 3)),
        ([(-5, -5)], "floats", (-6, -4)),
        ([], "floats", (0, 1)),
    ],
)
def test_the_range_is_a_usual_one_if_the_images_fill_it(used, depth, expected):
    assert choose_range(used, depth) == expected


def test_hot_pixels_and_a_saturated_border_do_not_count():
    values = np.full((100, 100, 1), 700, "u2")
    values[:20], values[50, :3] = 65535, 60_000
    assert used_range(values) == (700, 700)


def write(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(file, pixels, photometric="rgb")


def seen(folder, **keywords):
    found = inspect_data(override(BankSettings(data=folder), keywords), download=False)
    return found, {name: decode_known((folder / name).read_bytes(), key) for name, key in found.digests.items()}


def test_a_set_has_one_scale_for_integers_and_one_for_floats(tmp_path):
    clean = {
        f"{name}/{n}.tif": np.asarray(picture(n)) // by for name, by in (("day", 1), ("night", 20)) for n in range(4)
    }
    for name, pixels in clean.items():
        write(tmp_path / name, pixels / 255 if "0" in name else pixels if "1" in name else pixels.astype("u2") * 16)
    found, images = seen(tmp_path)
    assert str(found.scale) == "0 to 4095 for integers, and 0 to 1 for floats"
    for name, pixels in clean.items():
        np.testing.assert_array_equal(images[name], pixels)


def test_a_scale_that_changes_is_told_and_gives_other_keys(tmp_path):
    for name in ("a/1.tif", "a/2.tif", "b/1.tif", "b/2.tif"):
        write(tmp_path / name, np.asarray(picture(name), "u2") * 4)
    before, _ = seen(tmp_path)
    write(tmp_path / "b/3.tif", np.asarray(picture(3), "u2") * 16)
    after, _ = seen(tmp_path)
    assert "was 0 to 1023 for integers, and is now 0 to 4095" in after.notes[0]
    assert after.digests["a/1.tif"] != before.digests["a/1.tif"]
    assert seen(tmp_path, pixel_range="0,1023")[0].digests["a/1.tif"] == before.digests["a/1.tif"]
    with pytest.raises(InputError, match="black and then that of white"):
        seen(tmp_path, pixel_range=(9, 9))


def test_test_images_do_not_decide_the_scale(tmp_path):
    for name in ("train/a/1.tif", "train/b/1.tif", "test/a/1.tif"):
        write(tmp_path / name, np.asarray(picture(name), "u2") * (256 if "test" in name else 4))
    assert seen(tmp_path)[0].scale.integers == (0, 1023)
