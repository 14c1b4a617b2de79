"""The `head` stage: adapt to each episode once, store the branch scores, and train on those."""

import functools
from pathlib import Path

import jax
import numpy as np

from sbmtl_jax.data.episodes import EpisodeSampler, query_groups
from sbmtl_jax.data.frames import map_ahead
from sbmtl_jax.evaluation.episodes import make_task
from sbmtl_jax.method import recipes
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.runtime import devices, model_file
from sbmtl_jax.runtime.progress import progress
from sbmtl_jax.runtime.runner import Runner, Task, episode_bytes
from sbmtl_jax.training import losses
from sbmtl_jax.training.loop import Stage
from sbmtl_jax.training.stages import Run
from sbmtl_jax.types import Evidence, Graph, Scores, Weights


def stored_scores(runner: Runner, tasks: list[Task], folder: Path) -> list[dict[str, Scores]]:
    """Returns each task's branch scores, from `folder` where an earlier run left them."""

    def one(index: int) -> dict[str, Scores]:
        path = folder / f"{index}.safetensors"
        if not path.exists():
            batch = [tasks[index]] * jax.local_device_count()
            embedded = runner.embed(batch)
            scores = runner.score(
                runner.pipeline, runner.adapt(batch, embedded), embedded[1]
            ).scores
            first = jax.tree.map(lambda x: x[0], jax.device_get(scores))
            model_file.write_file(path, "scores", {}, {n: _as_dict(s) for n, s in first.items()})
        return {n: _from_dict(s) for n, s in model_file.read_file(path, "scores")[1].items()}

    size = episode_bytes(runner.pipeline, len(tasks[0].support), len(tasks[0].queries))
    stored = []
    with progress("storing branch scores", len(tasks)) as advance:
        for scores in map_ahead(one, range(len(tasks)), devices.streams(size)):
            stored.append(scores)
            advance(1)
    return stored


def _as_dict(scores: Scores) -> dict:
    return {**scores._asdict(), "graph": scores.graph._asdict() if scores.graph else {}}


def _from_dict(tree: dict) -> Scores:
    return Scores(
        tree["support"], tree["queries"], Graph(**tree["graph"]) if "graph" in tree else None
    )


def head_stage(run: Run, weights: Weights, folder: Path) -> Stage:
    config, pipeline, seed = run.config, run.pipeline, run.seed("head")
    if config.inner_epochs is not None:
        pipeline = recipes.with_fine_tuning(pipeline, epochs=config.inner_epochs)
    sampler = EpisodeSampler(run.frames.data, config.episode, seed)
    episodes = [sampler(index) for index in range(config.head_episodes)]
    tasks = [make_task(episode, seed, index) for index, episode in enumerate(episodes)]
    precision = devices.resolve_precision(config.precision)
    stored = stored_scores(
        Runner(Model(pipeline, weights, {}), run.frames, precision), tasks, folder
    )

    def draw(index: int) -> tuple[Evidence, np.ndarray]:
        rng = np.random.default_rng([seed, index, 2])
        chosen = rng.integers(len(episodes))
        # Renaming the classes makes many episodes of one.
        order = rng.permutation(config.episode.ways)
        scores = {
            name: s._replace(support=s.support[:, order], queries=s.queries[:, order])
            for name, s in stored[chosen].items()
        }
        labels = np.argsort(order).astype(np.int32)[episodes[chosen].query_labels]
        groups = query_groups(episodes[chosen], config.grouping, seed, index)
        arrays = (scores, tasks[chosen].targets[:, order], np.ones(len(labels), bool), groups)
        return Evidence._make(arrays), labels

    loss = functools.partial(losses.head_loss, pipeline.head)
    size = episode_bytes(pipeline, len(tasks[0].support), 0)
    validate = run.validator(pipeline)
    return Stage("head", config.head_steps, weights, ("head",), draw, loss, validate, size)
