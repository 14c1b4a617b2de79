import numpy as np
import pytest
from PIL import Image

from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError

NOISE = np.random.default_rng(0).random((16, 16))


def checked(images, **levels):
    names = [str(i) for i in range(len(images))]
    data = ImageSet(images, np.zeros(len(images), int), ("a",), names, levels=Levels(**levels))
    frames = Frames(data, 16, keep_bytes=0)
    return frames


def means(images, **levels):
    return checked(images, **levels).load(range(len(images))).mean(axis=(1, 2, 3))


def test_deep_images_of_one_set_keep_their_order_of_brightness():
    tiles = [np.uint16(200 + 50 * NOISE), np.uint16(1100 + 300 * NOISE)]
    dark, bright = means(tiles)
    assert dark + 100 < bright
    dark, bright = means(tiles, window="each")
    assert dark > bright


def test_a_peak_past_a_power_of_two_changes_no_scale():
    first, second = means([np.uint16(1000 * NOISE), np.uint16(1040 * NOISE)])
    assert second / first == pytest.approx(1.04, abs=0.005)


@pytest.mark.parametrize("fill", [-9999, 0, 65535, -3e38])
@pytest.mark.parametrize("share", [0.02, 0.6])
def test_fill_values_do_not_move_a_sets_window(fill, share):
    images = [np.float32(level + 10 * NOISE) for level in (280, 290, 300)]
    filled = [np.where(share > NOISE.T, np.float32(fill), image) for image in images]
    expected = checked(images).data.levels.window
    assert checked(filled).data.levels.window == pytest.approx(expected, abs=1)


def test_a_file_that_changes_after_its_check_is_refused(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    frames = checked([tmp_path / "a.png"])
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "a.png")
    with pytest.raises(InputError, match="changed during the run"):
        frames.load([0])
