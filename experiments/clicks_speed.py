"""Times `sbmtl label` from a label to new suggestions, through its routes. It needs no data.

python experiments/clicks_speed.py --images=20000

Random features of the pixels, as many as `base` has, stand in for its encoders.
"""

import dataclasses
import functools
import os
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from absl import app, flags
from common import report_errors, write_photos

from sbmtl_jax import FewShotClassifier, load_model
from sbmtl_jax.labelling.server import make_app
from sbmtl_jax.labelling.session import Session
from sbmtl_jax.runtime.cache import Embedder

IMAGES = flags.DEFINE_integer("images", 2000, "In the folder.")
CLASSES, LABELS = 10, 30


@functools.cache
def projection(size: int) -> np.ndarray:
    return np.random.default_rng(size).standard_normal((48, size), np.float32) / 500


def random_views(_, encoder, frames: np.ndarray) -> dict:
    pixels = frames[:, ::7, ::7].reshape(len(frames), -1).astype(np.float32)
    return {"views": np.sin(pixels @ projection(sum(encoder.view_sizes)))}


@mock.patch.object(Embedder, "_compute", random_views)
def measure(folder: Path) -> None:
    base = load_model("base")
    model = base._replace(pipeline=dataclasses.replace(base.pipeline, image_size=28))
    start = time.perf_counter()
    session = Session(folder, folder.with_name("labels.csv"), FewShotClassifier(model))
    session.read()
    reading, served = time.perf_counter() - start, make_app(session)
    client, root, seconds = served.test_client(), f"/{served.config['TOKEN']}", []

    def suggested(*shown: dict) -> list[dict]:
        query = {"row": [card["row"] for card in shown], "count": 4}
        return [*shown, *client.get(f"{root}/images/next", query_string=query).json["cards"]]

    cards = suggested()
    with session.running():  # So that learning competes for the cores, as it does in use.
        for _ in range(LABELS):
            time.sleep(1)
            start, (card, *rest) = time.perf_counter(), cards
            body = {"labels": {card["row"]: card["name"][:4]}, "audit": False, "tab": ""}
            client.post(f"{root}/mark", json=body, headers={"Origin": "http://localhost"})
            cards = suggested(*rest[:2])
            seconds.append(time.perf_counter() - start)
    session.learn()
    session.mark({card["row"]: None}, False, "")
    start = time.perf_counter()
    session.learn()
    print(
        f"{IMAGES.value:,} images: read in {reading:.0f} s; "
        f"suggestions in {np.median(seconds):.2f} s (at worst {max(seconds):.2f}); "
        f"guesses in {time.perf_counter() - start:.1f} s; "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB"
    )


def main(_: list[str]) -> None:
    os.environ["SBMTL_CACHE_GB"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        measure(write_photos(Path(scratch, "photos"), CLASSES, IMAGES.value // CLASSES, (32, 24)))


if __name__ == "__main__":
    app.run(report_errors(main))
