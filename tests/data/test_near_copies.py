from sbmtl_jax import load_model, open_images
from sbmtl_jax.data.episodes import keep_classes
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.near_copies import Likeness
from sbmtl_jax.runtime.cache import Embedder


def test_distinct_images_with_little_detail_are_seldom_taken_for_copies(hub):
    embedder = Embedder(load_model("fast"))
    frames = Frames(keep_classes(open_images("digits"), range(5), 40), embedder.pipeline.frame_size)
    rows = range(len(frames.data))
    found = Likeness.of(frames, rows, embedder.embed_many(frames, rows)).sample(len(rows))
    assert sum(copy is not None for copy in found.values()) < 0.15 * len(rows)
