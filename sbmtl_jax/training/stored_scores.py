"""The `head` stage: adapt to each episode once, store the branch scores, and train on those."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator

import jax
import numpy as np

from sbmtl_jax.data.episodes import EpisodeSampler, Shape, query_groups
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.evaluation.episodes import make_task
from sbmtl_jax.files import fingerprint
from sbmtl_jax.method import edits
from sbmtl_jax.method.parts import Branch
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import code, devices
from sbmtl_jax.runtime.cache import disk_cache
from sbmtl_jax.runtime.descriptions import model_fingerprint
from sbmtl_jax.runtime.runner import Runner, Task, episode_bytes, head_bytes
from sbmtl_jax.training import losses, varied
from sbmtl_jax.training.stages import Training
from sbmtl_jax.training.trainer import Stage
from sbmtl_jax.types import Evidence, Graph, Scores, Weights

Example = tuple[Evidence, np.ndarray]


def head_stage(run: Training, weights: Weights) -> Stage:
    config = run.config
    pipeline = edits.with_inner_epochs(run.pipeline, config.inner_epochs)
    model = Model(pipeline, weights, {})
    draw = (_fixed_examples if pipeline.head.fixed_ways else _varied_examples)(run, model)
    loss = functools.partial(losses.head_loss, pipeline.head)
    size = head_bytes(Shape.largest(config.episode).support)
    validate = run.validator(pipeline)
    return Stage(
        "head",
        config.head_steps,
        weights,
        ("head",),
        lambda i: (None, draw(i)),
        loss,
        validate,
        size,
    )


def _fixed_examples(run: Training, model: Model) -> Callable[[int], Example]:
    config, seed = run.config, run.seed("head")
    sampler = EpisodeSampler(run.frames.data, config.episode, seed)
    episodes = [sampler(index) for index in range(config.head_episodes)]
    shape = Shape(*np.max([episode.shape for episode in episodes], axis=0).tolist())
    tasks = [make_task(episode, seed, index, shape) for index, episode in enumerate(episodes)]
    stored = stored_scores(run, model, tasks)

    def draw(index: int) -> Example:
        rng = np.random.default_rng([seed, index, 2])
        chosen = rng.integers(len(episodes))
        # Renaming the classes makes many episodes of one.
        order = rng.permutation(shape.ways)
        scores = {
            name: s._replace(support=s.support[:, order], queries=s.queries[:, order])
            for name, s in stored[chosen].items()
        }
        labels = np.argsort(order).astype(np.int32)[episodes[chosen].query_labels]
        groups = query_groups(episodes[chosen], config.grouping, seed, index)
        arrays = (scores, tasks[chosen].targets[:, order], tasks[chosen].query_mask, groups)
        return Evidence._make(arrays), np.resize(labels, shape.queries)

    return draw


def _varied_examples(run: Training, model: Model) -> Callable[[int], Example]:
    config, seed = run.config, run.seed("head")
    pools = [
        varied.draw_pool(run.frames.data, config.episode, seed, index)
        for index in range(config.head_episodes)
    ]
    kept = tuple(filter(None, (b.for_varied_tasks() for b in model.pipeline.branches)))
    harder = model._replace(pipeline=dataclasses.replace(model.pipeline, branches=kept))
    stored = stored_scores(run, harder, [pool.task for pool in pools])
    rows = max(len(pool.task.targets) for pool in pools)

    def draw(index: int) -> Example:
        rng = np.random.default_rng([seed, index, 2])
        chosen = rng.integers(len(pools))
        return varied.draw_example(pools[chosen], stored[chosen], rows, rng)

    return draw


def stored_scores(run: Training, model: Model, tasks: list[Task]) -> list[dict[str, Scores]]:
    """Returns each task's branch scores. Runs that share a branch share them, through the cache."""
    by_branch = {
        branch.name: _branch_scores(run, model, branch, tasks) for branch in model.pipeline.branches
    }
    return [{name: scores[i] for name, scores in by_branch.items()} for i in range(len(tasks))]


def _branch_scores(run: Training, model: Model, branch: Branch, tasks: list[Task]) -> list[Scores]:
    every = model.pipeline.branches
    branches = every[: every.index(branch) + 1] if branch.takes_advice else (branch,)
    pipeline = dataclasses.replace(model.pipeline, branches=branches, head=SoftmaxSum())
    weights = {
        "encoders": {e.name: model.weights["encoders"][e.name] for e in pipeline.encoders},
        "branches": {b.name: model.weights.get("branches", {}).get(b.name, {}) for b in branches},
    }
    alone = Model(pipeline, weights, {})
    versions = (code.of_built_in_parts(), code.of_model(alone, run.config.episode))
    prefix = fingerprint(
        model_fingerprint(alone), versions, pipeline.precision, jax.default_backend()
    )
    cache = disk_cache()

    def key(task: Task) -> str:
        pixels = [run.frames.digest(i).hex() for i in (*task.support, *task.queries)]
        return fingerprint(prefix, pixels, task.targets, task.key)

    entries = [cache.get(key(task)) for task in tasks]
    # What any process lacks, all compute together.
    missing = np.flatnonzero(
        devices.gather(np.array([x is None for x in entries])).any(axis=0)
    ).tolist()
    with progress(f"storing the scores of {branch.name}", len(missing)) as advance:
        for index, scores in _compute(alone, run.frames, {i: tasks[i] for i in missing}):
            entry: dict = {"support": scores.support, "queries": scores.queries}
            entries[index] = entry = entry | (scores.graph._asdict() if scores.graph else {})
            cache.put(key(tasks[index]), entry)
            advance(1)
    return [_as_scores(entry) for entry in entries if entry]


def _as_scores(entry: dict) -> Scores:
    graph = Graph(*(entry[name] for name in Graph._fields)) if "covariance" in entry else None
    return Scores(entry["support"], entry["queries"], graph)


def _compute(model: Model, frames: Frames, tasks: dict[int, Task]) -> Iterator[tuple[int, Scores]]:
    """The last branch's scores, with tasks of one shape dealt among all the devices."""
    if not tasks:
        return
    used = sorted({int(i) for task in tasks.values() for i in (*task.support, *task.queries)})
    labelled = sorted({int(i) for task in tasks.values() for i in task.support})
    runner, by_shape = Runner(model, frames, used, labelled=labelled), collections.defaultdict(list)
    for index, task in tasks.items():
        by_shape[len(task.support), len(task.queries)].append(index)

    def score(indices: list[int]) -> Scores:
        batch = [tasks[index] for index in indices]
        embedded = runner.embed(batch)
        state = runner.adapt(batch, embedded)
        evidence = runner.score(model.pipeline, batch, state, embedded.queries)
        return evidence.scores[model.pipeline.branches[-1].name]

    for shape, indices in by_shape.items():
        size = episode_bytes(model.pipeline, *shape)
        at_once, streams = devices.episodes_at_once(size), devices.streams(size)
        for round_, scores in devices.in_rounds(score, indices, at_once, streams):
            for position, index in enumerate(round_):
                yield index, jax.tree.map(operator.itemgetter(position), scores)
