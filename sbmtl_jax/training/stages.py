"""The stages that read images: both pre-trainings and meta transfer-learning."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from sbmtl_jax.config import STAGES, TrainConfig
from sbmtl_jax.data.episodes import EpisodeSampler, Shape, query_groups
from sbmtl_jax.data.frames import Frames, spare_memory
from sbmtl_jax.data.turns import TURNS
from sbmtl_jax.evaluation.episodes import (
    Variant,
    in_pixel_order,
    make_task,
    predict_episodes,
    used_images,
)
from sbmtl_jax.method import edits
from sbmtl_jax.method.baselines.protonet import protonet
from sbmtl_jax.method.paper.recipes import feature_gnn
from sbmtl_jax.method.parts import Encoder
from sbmtl_jax.method.pipeline import Model, Pipeline, init_weights
from sbmtl_jax.runtime import devices, feed
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.runtime.runner import Runner, episode_bytes, episode_key
from sbmtl_jax.training import losses, varied
from sbmtl_jax.training.trainer import VALIDATION, Stage
from sbmtl_jax.types import Weights

# Above this many shots, the paper's meta-training fine-tunes for 5 epochs.
_MANY_SHOTS, _MANY_SHOT_EPOCHS = 20, 5
# A training episode holds about this many times a test episode's memory.
_GRADIENT_MEMORY = 4
# At second order it also keeps each inner step's weights and moments.
_SECOND_ORDER_MEMORY = 16
_ONE_UNTURNED_IN = 8
_SEEDS = 4  # From one seed's first stage to the next's. Stored runs depend on it.


@dataclasses.dataclass(frozen=True)
class Training:
    """What every stage of a run draws on."""

    config: TrainConfig
    pipeline: Pipeline
    frames: Frames
    validation: Frames | None

    def seed(self, stage: str) -> int:
        """A seed of the stage's own, so that stages do not repeat each other's episodes."""
        return self.config.seed * _SEEDS + STAGES.index(stage)

    def pretrained_by(self, stage: str) -> Encoder:
        (encoder,) = (e for e in self.pipeline.encoders if e.pretraining == stage)
        return encoder

    def pixels(self) -> feed.Feed:
        return feed.of_pixels(self.frames, range(len(self.frames.data)), local=False)

    def features(self, model: Model, turns: int = 1) -> feed.Feed:
        embedder = Embedder(model, spare_memory())
        return feed.of_features(embedder, self.frames, range(turns * len(self.frames.data)), False)

    def validator(self, pipeline: Pipeline) -> Callable[[Weights], dict[str, float]] | None:
        if self.validation is None:
            return None
        config, frames = self.config, self.validation
        sampler = EpisodeSampler(frames.data, config.episode, config.seed)
        grouping = config.grouping if pipeline.head.takes_groups else "single"

        used = used_images(sampler, config.validation_episodes)

        def validate(weights: Weights) -> dict[str, float]:
            runner = Runner(Model(pipeline, weights, {}), frames, used)
            variant = Variant(pipeline, weights.get("head", {}), sampler, grouping)
            indices, at_once = range(config.validation_episodes), config.episodes_at_once
            domains, by_domain = frames.data.domains, collections.defaultdict(list)
            for index, (x,) in predict_episodes(runner, [variant], indices, config.seed, at_once):
                episode = in_pixel_order(sampler(index), frames)
                accuracy = 100 * np.mean(x.argmax(axis=1) == episode.query_labels)
                by_domain[domains[episode.classes[0]] if domains else ""].append(accuracy)
            means = {name: float(np.mean(x)) for name, x in sorted(by_domain.items())}
            each = {f"{VALIDATION}/{name}": mean for name, mean in means.items() if name}
            return {VALIDATION: float(np.mean(list(means.values()))), **each}

        return validate


def supervised_stage(run: Training, weights: Weights) -> Stage:
    config, data, size = run.config, run.frames.data, run.pipeline.image_size
    encoder = edits.trainable(run.pretrained_by("supervised"))
    seed, batch = run.seed("supervised"), config.batch_size
    shuffle = functools.lru_cache(4)(
        lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(data))
    )

    def draw(index: int) -> tuple:
        places = (divmod(i, len(data)) for i in range(index * batch, (index + 1) * batch))
        images = [shuffle(epoch)[position] for epoch, position in places]
        return np.array(images), (data.labels[images], episode_key(seed, index))

    shape = (sum(encoder.view_sizes), len(data.classes))
    classifier = {"kernel": np.zeros(shape, np.float32), "bias": np.zeros(shape[1], np.float32)}
    prototypes = protonet((encoder,), size)
    return Stage(
        "supervised",
        config.supervised_steps,
        {"encoders": {encoder.name: weights["encoders"][encoder.name]}, "head": classifier},
        (f"encoders/{encoder.name}/params", "head"),
        draw,
        functools.partial(losses.supervised_loss, encoder, size),
        run.validator(prototypes),
        _GRADIENT_MEMORY * episode_bytes(prototypes, 0, batch),
        run.pixels,
    )


def episodic_stage(run: Training, weights: Weights) -> Stage:
    ways, encoder = run.config.episode.most_ways, run.pretrained_by("episodic")
    pipeline = feature_gnn(encoder, ways, run.pipeline.image_size)
    origin = run.pretrained_by("supervised") if run.config.warm_start else encoder
    start = {encoder.name: weights["encoders"][origin.name]}
    weights = fresh_weights(pipeline, ways, run.seed("episodic"), start)
    return _on_episodes(run, "episodic", run.config.episodic_steps, pipeline, weights)


def meta_stage(run: Training, weights: Weights) -> Stage:
    config, pipeline = run.config, run.pipeline
    if config.inner_epochs is not None:
        pipeline = edits.with_inner_epochs(pipeline, config.inner_epochs)
    elif config.episode.most_shots > _MANY_SHOTS:
        pipeline = edits.with_loop(pipeline, epochs=_MANY_SHOT_EPOCHS)
    if config.second_order:
        pipeline = edits.with_loop(pipeline, second_order=True)
    if any(branch.wants_varied_tasks for branch in pipeline.branches):
        quick = [f"branches/{b.name}" for b in pipeline.branches if not b.reads_frames()]
        return _on_lessons(run, "meta", pipeline, weights, (*quick, "head"), varied.SHORT)
    return _on_episodes(run, "meta", config.meta_steps, pipeline, weights)


def rates_stage(run: Training, weights: Weights) -> Stage:
    """Meta-trains the branches that fine-tune on frames, and how far the head trusts them."""
    pipeline = edits.with_inner_epochs(run.pipeline, run.config.inner_epochs)
    slow = [f"branches/{b.name}" for b in pipeline.branches if b.reads_frames()]
    return _on_lessons(run, "rates", pipeline, weights, (*slow, "head/trust"), varied.LONG)


def _on_lessons(
    run: Training,
    name: str,
    pipeline: Pipeline,
    weights: Weights,
    trained: tuple[str, ...],
    kind: varied.Lessons,
) -> Stage:
    """On cached features, with each query alone."""
    config, frames, pipeline = run.config, run.frames, edits.inductive(pipeline)
    with_frames = kind is varied.LONG
    branches = tuple(b.for_varied_tasks() or b for b in pipeline.branches)

    def draw(index: int) -> tuple:
        task, labels = varied.draw_lesson(frames.data, config.episode, run.seed(name), index, kind)
        upright = np.concatenate([task.support, task.queries])
        # A large support set has no turned copies, which unturned ones stand for here.
        turns = np.multiply(pipeline.turns(kind.support), task.key[0] % _ONE_UNTURNED_IN > 0)
        images = np.append(upright, frames.turned(task.support, turns.tolist()))
        rest = (task.targets, np.resize(labels, kind.queries), None, task.key, task.query_mask)
        return (images, upright) if with_frames else images, losses.TrainingEpisode._make(rest)

    def source() -> feed.Feed:
        features = run.features(Model(pipeline, weights, {}), TURNS)
        return feed.both(features, run.pixels()) if with_frames else features

    size = episode_bytes(
        pipeline, kind.support, kind.queries, ways=1 if with_frames else kind.support
    )
    return Stage(
        name,
        getattr(config, f"{name}_steps"),
        weights,
        trained,
        draw,
        functools.partial(losses.embedded_loss, dataclasses.replace(pipeline, branches=branches)),
        run.validator(pipeline),
        2 * size,
        source,
    )


def _on_episodes(
    run: Training, name: str, steps: int, pipeline: Pipeline, weights: Weights
) -> Stage:
    config, seed = run.config, run.seed(name)
    sampler = EpisodeSampler(run.frames.data, config.episode, seed)

    largest = Shape.largest(config.episode)
    shape = largest if config.episode.varies or run.frames.data.domains else None

    def draw(index: int) -> tuple:
        episode = sampler(index)
        task = make_task(episode, seed, index, shape)
        labels = np.resize(episode.query_labels, len(task.queries))
        groups = query_groups(episode, config.grouping, seed, index)
        rest = (task.targets, labels, groups, task.key, task.query_mask if shape else None)
        return np.concatenate([task.support, task.queries]), losses.TrainingEpisode._make(rest)

    encoders = [f"encoders/{e.name}/params" for e in pipeline.encoders if not e.frozen]
    memory = _SECOND_ORDER_MEMORY if config.second_order and name == "meta" else _GRADIENT_MEMORY
    cached = pipeline.statistics.has_fixed_trunks and not encoders
    return Stage(
        name,
        steps,
        weights,
        (*encoders, "branches", "head"),
        draw,
        functools.partial(losses.embedded_loss if cached else losses.episode_loss, pipeline),
        run.validator(pipeline),
        memory * episode_bytes(pipeline, largest.support, largest.queries),
        functools.partial(run.features, Model(pipeline, weights, {})) if cached else run.pixels,
    )


def fresh_weights(pipeline: Pipeline, ways: int, seed: int, encoders: dict) -> Weights:
    """`init_weights`, always on a CPU: these keys compile fast, but draw otherwise elsewhere."""
    host = None
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave it out.
        host = jax.local_devices(backend="cpu")[0]
    with jax.default_device(host):
        init = functools.partial(init_weights, pipeline, ways)
        compiled = devices.Compiled(init, platform=host and "cpu")
        return jax.device_get(compiled(jax.random.key(seed, impl="rbg"), encoders))
