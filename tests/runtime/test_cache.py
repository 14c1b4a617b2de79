import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from sbmtl_jax.data.frames import digest
from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.runtime.cache import DiskCache, Embedder
from tests import tiny

FRAMES = tiny.images(range(7))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    tiny.anyway_model()
    monkeypatch.setenv("SBMTL_CACHE", str(tmp_path))


def embed(model, frames=FRAMES, precision="float32"):
    """Returns the embedding, and how many images had to be computed."""
    loaded = []

    def load(positions):
        loaded.extend(positions)
        return frames[positions]

    model = model._replace(pipeline=edits.with_precision(model.pipeline, precision))
    return Embedder(model)(list(map(digest, frames)), load), len(loaded)


def test_cached_equals_uncached():
    model = tiny.anyway_model()
    (cold, computed), (warm, recomputed) = embed(model), embed(model)
    assert (computed, recomputed) == (7, 0)
    np.testing.assert_equal(warm, cold)
    statistics = steps.stored_statistics(*model[:2])
    tiny.assert_close(warm, jax.jit(lambda: steps.embed(*model[:2], FRAMES, statistics)[0])())


def test_a_repeated_image_is_computed_once():
    found, computed = embed(tiny.anyway_model(), FRAMES[[0, 1, 0, 0, 1]])
    assert computed == 2
    np.testing.assert_array_equal(*found["resnet"]["views"][[1, 4]])


def test_the_key_holds_content_weights_preprocessing_and_precision():
    model = tiny.anyway_model()
    embed(model)
    edited = FRAMES.copy()
    edited[3, 0, 0] += 1
    assert embed(model, edited)[1] == 1
    assert embed(model._replace(weights=jax.tree.map(lambda x: 2 * x, model.weights)))[1] == 7
    assert (
        embed(model._replace(pipeline=dataclasses.replace(model.pipeline, image_size=12)))[1] == 7
    )
    assert embed(model, precision="bfloat16")[1] == 7


@pytest.mark.parametrize("ending", [b"", b"nine more"])
def test_a_damaged_entry_is_computed_again(tmp_path, ending):
    expected, _ = embed(tiny.anyway_model())
    entry = next(tmp_path.glob("features/*/*"))
    entry.write_bytes(entry.read_bytes()[:-9] + ending)
    found, computed = embed(tiny.anyway_model())
    assert computed == 1
    np.testing.assert_equal(found, expected)


def test_only_its_user_can_open_the_cache(tmp_path):
    (tmp_path / "features").mkdir(0o755)
    embed(tiny.anyway_model())
    paths = [tmp_path / "features", *tmp_path.glob("features/*/*")]
    assert len(paths) == 8 and not any(path.stat().st_mode & 0o077 for path in paths)


def test_the_size_is_bounded_and_the_oldest_go_first(tmp_path):
    cache, mine = DiskCache(tmp_path, 50_000), tmp_path / "mine/features.npy"
    mine.parent.mkdir()
    mine.touch()
    os.utime(mine, (0, 0))
    for i in range(100):
        cache.put(f"{i:032}", {"x": np.zeros(1000, np.uint8)})
        os.utime(tmp_path / "00" / f"{i:032}", (i, i))
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 50_000
    assert [bool(cache.get(f"{i:032}")) for i in (0, 70, 99)] == [False, True, True]
    assert mine.exists()


def test_runs_that_share_a_cache_never_read_a_partial_entry(tmp_path):
    def run(seed):
        cache, hits = DiskCache(tmp_path, 10**6), 0
        for key in np.random.default_rng(seed).integers(30, size=200):
            if row := cache.get(f"{key:032}"):
                np.testing.assert_array_equal(row["x"], np.full(10_000, key))
                hits += 1
            cache.put(f"{key:032}", {"x": np.full(10_000, key)})
        return hits

    assert all(ThreadPoolExecutor(3).map(run, range(3)))
