"""sbmtl's side of one row of benchmark.py. It leaves its weights for PyTorch, and prints JSON."""

import dataclasses
import functools
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from common import run_process
from performance import jobs
from performance.jobs import BATCH_SIZE, PHOTOS, QUERIES, ROWS, TRAINING_QUERIES, WAYS, Job

from sbmtl_jax import FewShotClassifier
from sbmtl_jax.config import EpisodeConfig, TrainConfig
from sbmtl_jax.data.augment import PRESETS
from sbmtl_jax.data.episodes import EpisodeSampler
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.evaluation.episodes import Variant, in_pixel_order, predict_episodes
from sbmtl_jax.evaluation.results import describe_device, versions
from sbmtl_jax.method import edits
from sbmtl_jax.method.anyway.recipes import anyway
from sbmtl_jax.method.encoders import ResNetViews, ViTViews
from sbmtl_jax.method.paper import recipes
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.nets.resnet import ResNet
from sbmtl_jax.nets.transformer import ViT
from sbmtl_jax.runtime import devices, model_file
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.runtime.runner import Runner, episode_bytes
from sbmtl_jax.training import stages
from sbmtl_jax.training.trainer import Trainer

PRECISION = devices.resolve_precision(os.environ.get("BENCHMARK_PRECISION", "auto"))
SIGLIP = ViT(
    768, 12, 12, 3072, 16, 14, class_token=False, layer_scale=False, activation="gelu_pytorch_tanh"
)
ENCODERS = {
    "resnet": ResNetViews(name="resnet", net=ResNet((2, 2, 2, 2)), frozen=True),
    "vit": ViTViews(name="vit", frozen=True),
    "siglip": ViTViews(name="siglip", net=SIGLIP, frozen=True),
}


def timed(work: Callable[[], object], count: int, warm_up: Callable[[], object] | None) -> dict:
    """Seconds for each of `count` things that `work` does, without compilation."""
    before = devices.Compiled.seconds
    if warm_up:
        warm_up()
    jobs.wait_for_an_idle_machine()
    start = time.perf_counter() - devices.Compiled.seconds
    work()
    seconds = time.perf_counter() - devices.Compiled.seconds - start
    return {"seconds": seconds / count, "compile": devices.Compiled.seconds - before}


def passes(row: Job) -> int:
    return row.repeats * (1 if devices.on_cpu() else jobs.ACCELERATOR_PASSES)


def random_model(pipeline: Pipeline, scratch: Path) -> Model:
    weights = stages.fresh_weights(pipeline, WAYS, 0, {})
    model = Model(edits.with_precision(pipeline, PRECISION), weights, {})
    model_file.write_file(scratch / "weights.safetensors", "model", {}, model.weights)
    return model


def decoded(scratch: Path, size: int) -> Frames:
    """The photos as arrays, which is how PyTorch gets them."""
    data = open_images(scratch / "photos")
    return Frames(
        dataclasses.replace(data, images=list(Frames(data, size).load(range(len(data))))), size
    )


def predictor(
    model: Model, frames: Frames, row: Job, at_once: int | None
) -> tuple[Callable, Variant]:
    """A function from a number of episodes to their logits."""
    sampler = EpisodeSampler(frames.data, EpisodeConfig(WAYS, row.shots, QUERIES), 0)
    variant = Variant(model.pipeline, model.weights["head"], sampler)
    runner = Runner(
        model, frames, range(len(frames.data)), PRESETS["default"] if row.augment else None
    )
    return lambda count: predict_episodes(runner, [variant], range(count), 0, at_once), variant


def episode(row: Job, scratch: Path, at_once: str | None = None, timed: Callable = timed) -> dict:
    pipeline = recipes.sbmtl(image_size=row.size)
    if row.inner_epochs:
        pipeline = edits.with_loop(pipeline, augmented_epochs=row.inner_epochs)
    frames = decoded(scratch, pipeline.frame_size)
    size = episode_bytes(pipeline, WAYS * row.shots, WAYS * QUERIES, row.augment)
    at_once = int(at_once or devices.episodes_at_once(size))
    predict, _ = predictor(random_model(pipeline, scratch), frames, row, at_once)
    # The first round runs alone, and is the warm-up.
    count = row.repeats * at_once * (1 if devices.on_cpu() or row.shots > 5 else 3)
    first = at_once * (row.repeats > 1)
    results = predict(first + count)
    return timed(lambda: list(results), count, lambda: list(itertools.islice(results, first)))


def training_step(row: Job, scratch: Path, timed: Callable = timed) -> dict:
    episodes = EpisodeConfig(WAYS, row.shots, TRAINING_QUERIES)
    config = TrainConfig(
        episode=episodes, batch_size=BATCH_SIZE, inner_epochs=row.inner_epochs, precision=PRECISION
    )
    pipeline = edits.with_precision(recipes.sbmtl(image_size=row.size), PRECISION)
    run = stages.Training(config, pipeline, decoded(scratch, pipeline.frame_size), None)
    stage = getattr(stages, f"{row.kind}_stage")(run, random_model(pipeline, scratch).weights)
    model_file.write_file(scratch / "weights.safetensors", "model", {}, stage.weights)
    trainer = Trainer(stage, config)
    blocks = [
        range(i, i + trainer.steps_at_once) for i in range(0, passes(row), trainer.steps_at_once)
    ]
    warm_up = (lambda: trainer.run(trainer.load(range(1)))) if row.repeats > 1 else None
    return timed(lambda: [trainer.run(trainer.load(b)) for b in blocks], blocks[-1].stop, warm_up)


def features(row: Job, scratch: Path) -> dict:
    pipeline = anyway([ENCODERS[row.kind]], fine_tunes=False, prior=None)
    os.environ["SBMTL_CACHE_GB"] = "0"
    embedder = Embedder(random_model(pipeline, scratch))
    frames = Frames(open_images(scratch / "photos"), row.size, keep_bytes=0)
    images = list(range(PHOTOS)) * passes(row)
    return timed(
        lambda: list(embedder.embed_many(frames, images)),
        len(images),
        lambda: embedder.embed_indices(frames, [0]),
    )


def fast(row: Job, scratch: Path) -> dict:
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import scale

    pipeline = edits.with_image_size(anyway([ENCODERS["vit"]], fine_tunes=False), row.size)
    model, frames = random_model(pipeline, scratch), decoded(scratch, row.size)
    predict, variant = predictor(model, frames, row, None)
    ours = timed(lambda: list(predict(row.repeats)), row.repeats, lambda: list(predict(64)))
    # The rival reads the last layer alone, and no turned copy. Scaled, it converges soon.
    embedding = Embedder(model).embed_indices(frames, range(len(frames.data)))
    x = scale(ENCODERS["vit"].final(embedding["vit"]).astype(float))
    episodes = [in_pixel_order(variant.sampler(index), frames) for index in range(row.repeats)]

    def regress() -> None:
        for e in episodes:
            LogisticRegression(max_iter=1000).fit(x[e.support], e.support_labels).predict(
                x[e.queries]
            )

    with devices.one_blas_thread():  # On problems this small, more threads only slow it.
        return ours | {"rivals": {"scikit-learn": timed(regress, row.repeats, None)["seconds"]}}


def host_time(work: Callable[[], object], count: int, warm_up: Callable[[], object]) -> dict:
    """As `timed`, less the time inside compiled programs, and with nothing done ahead."""
    warm_up()
    call, inside = devices.Compiled.__call__, []

    def waiting(*arguments: object) -> object:
        start, outputs = time.perf_counter(), jax.block_until_ready(call(*arguments))
        inside.append(time.perf_counter() - start)
        return outputs

    with mock.patch.object(devices.Compiled, "__call__", waiting):
        return {"seconds": timed(work, count, None)["seconds"] - sum(inside) / count}


def host(row: Job, scratch: Path) -> dict:
    with mock.patch.object(devices, "streams", lambda _: 1):
        return episode(row, scratch, timed=host_time)


def host_step(row: Job, scratch: Path) -> dict:
    return training_step(dataclasses.replace(row, kind="supervised"), scratch, host_time)


def one_image(row: Job, scratch: Path) -> dict:
    """Its rival is an image's share of a folder."""
    os.environ["SBMTL_CACHE_GB"] = "0"
    model = random_model(anyway([ENCODERS["vit"]], fine_tunes=True), scratch)
    paths = sorted(scratch.glob("photos/*/*"))
    classifier = FewShotClassifier(model, precision=PRECISION)
    classifier.fit(paths[::14], [path.parent.name for path in paths[::14]])
    alone = paths[: row.repeats]
    ours = timed(
        lambda: [classifier.predict([x]) for x in alone],
        len(alone),
        lambda: classifier.predict(paths[:1]),
    )
    share = timed(lambda: classifier.predict(paths[:PHOTOS]), PHOTOS, None)["seconds"]
    return ours | {"rivals": {"its share of a folder": share}}


def launch(row: Job, scratch: Path) -> dict:
    """Its seconds are with a warm compilation cache; a cold one adds the compile time."""
    with jax.default_device(jax.devices("cpu")[0]):
        model_file.save_model(random_model(recipes.sbmtl(), scratch), scratch / "paper.safetensors")

    def once() -> float:
        with tempfile.TemporaryDirectory() as out:
            inputs = [f"--data={scratch / 'photos'}", f"--model={scratch / 'paper.safetensors'}"]
            _, seconds, _ = run_process(
                "-m",
                "sbmtl_jax",
                "evaluate",
                *inputs,
                "--episodes=1",
                f"--out={out}",
                XLA_PYTHON_CLIENT_PREALLOCATE="false",
            )
            return (
                seconds - json.loads(Path(out, "results.json").read_bytes())["seconds_per_episode"]
            )

    cold, warm = once(), once()
    return {"seconds": warm, "compile": cold - warm}


def matrix_product() -> dict:
    side = 2048 if devices.on_cpu() else 8192
    x = jax.random.normal(jax.random.key(0), (side, side), PRECISION)
    multiply = functools.partial(jax.numpy.matmul, preferred_element_type=np.float32)
    product = devices.Compiled(multiply, PRECISION)
    product(x, x)
    best = min(
        timed(lambda: product(x, x).block_until_ready(), 1, None)["seconds"] for _ in range(20)
    )
    return {
        "rate": 2 * side**3 / best,
        "device": describe_device(),
        "precision": PRECISION,
        "versions": versions(),
    }


KINDS = {f.__name__: f for f in (episode, fast, host, host_step, one_image, launch)}
KINDS |= dict.fromkeys(ENCODERS, features)

if __name__ == "__main__":
    _, folder, name, *rest = sys.argv
    jobs.start_preparing()
    if name == "matrix_product":
        result = matrix_product()
    else:
        result = KINDS.get(ROWS[name].kind, training_step)(ROWS[name], Path(folder), *rest)
    if memory := jax.local_devices()[0].memory_stats():
        result["peak_gb"] = memory["peak_bytes_in_use"] / 1e9
    print(json.dumps(result))
