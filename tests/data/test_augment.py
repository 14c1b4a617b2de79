import jax
import numpy as np

from sbmtl_jax.data.augment import PRESETS, TRAINING, Augmentation, augment

FRAME = np.random.default_rng(0).integers(256, size=(8, 8, 3)).astype(np.uint8)
run = jax.jit(augment, static_argnums=(0, 2))


def views(augmentation, frame=FRAME, seed=0):
    return np.asarray(run(augmentation, np.stack([frame] * 32), 8, jax.random.key(seed)))


def test_a_whole_crop_gives_the_frame_and_its_three_flips():
    flips = np.stack([FRAME, FRAME[::-1], FRAME[:, ::-1], FRAME[::-1, ::-1]])
    drawn = views(Augmentation((1, 1), (0, 0, 0), (True, True)))
    matches = np.abs(drawn[:, None] - flips).max(axis=(2, 3, 4)) < 0.01
    assert matches.any(axis=1).all() and matches.any(axis=0).all()


def test_views_follow_their_key_and_stay_in_range():
    drawn = views(TRAINING)
    np.testing.assert_array_equal(drawn, views(TRAINING))
    assert not np.allclose(drawn, views(TRAINING, seed=1)) and not np.allclose(drawn[0], drawn[1])
    assert drawn.min() >= 0 and drawn.max() <= 255


def test_a_crop_never_leaves_the_frame():
    drawn = views(Augmentation((0.08, 1), (0, 0, 0), (True, True)), np.full_like(FRAME, 200))
    np.testing.assert_allclose(drawn, 200, atol=0.01)


def test_x_rays_are_never_flipped():
    ramp = np.broadcast_to(15 * np.add.outer(range(8), range(8))[..., None], (8, 8, 3))
    drawn = views(PRESETS["chestx"], ramp.astype(np.uint8))[..., 0]
    assert (np.diff(drawn, axis=1) >= -0.01).all() and (np.diff(drawn, axis=2) >= -0.01).all()
