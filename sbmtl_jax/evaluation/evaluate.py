"""`sbmtl evaluate` as a function: checks the inputs, then runs and records each episode."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sbmtl_jax import files, outputs
from sbmtl_jax.config import EvaluateConfig
from sbmtl_jax.data.augment import PRESETS
from sbmtl_jax.data.episodes import Episode, EpisodeSampler, data_fingerprint, order_by
from sbmtl_jax.data.frames import Frames, refuse_idle_window, spare_memory
from sbmtl_jax.data.near_copies import Likeness
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.evaluation import episode_files
from sbmtl_jax.evaluation.copies import Distinct, drop_exact_copies, near_copies
from sbmtl_jax.evaluation.episodes import Sampler, Variant, predict_episodes, used_images
from sbmtl_jax.evaluation.evaluation import Evaluation, shared_model
from sbmtl_jax.evaluation.log import fill_logs
from sbmtl_jax.evaluation.results import describe_setup, summarize
from sbmtl_jax.files import fingerprint
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.runtime import cluster, devices
from sbmtl_jax.runtime.runner import Runner


class _Images(NamedTuple):
    """The set as it was given, and the frames of its distinct images, which episodes index."""

    data: ImageSet
    frames: Frames
    distinct: Distinct


def evaluate(config: EvaluateConfig, data: ImageSet, model: Model, out: str | Path) -> dict:
    """Evaluates a model, resuming or extending the run in `out`. Returns `results.json`."""
    results = evaluate_together(data, [Evaluation(config, model, Path(out).expanduser())])
    return results[0] if results else {}


def evaluate_together(data: ImageSet, evaluations: Sequence[Evaluation]) -> list[dict]:
    """Runs evaluations, which decode each image once. Of several processes, the first has results.

    Those with the same support sets, and the very same weights but for the head's, also adapt each
    branch only once.
    """
    evaluations = check_evaluations(data, evaluations)
    groups: list[list[Evaluation]] = []
    for evaluation in evaluations:
        if group := next((g for g in groups if shared_model([*g, evaluation])), None):
            group.append(evaluation)
        else:
            groups.append([evaluation])

    @functools.lru_cache(1)
    def images(size: int) -> _Images:
        frames = Frames(data, size, spare_memory())
        refuse_idle_window(data, frames)
        return _Images(data, frames, drop_exact_copies(frames))

    results: dict[Evaluation, dict] = {}
    for group in sorted(groups, key=lambda group: group[0].configured.pipeline.frame_size):
        results |= _run(images(group[0].configured.pipeline.frame_size), group, not results)
    return [results[evaluation] for evaluation in evaluations if results]


def check_evaluations(data: ImageSet, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Refuses what it can before any image is read. Returns them with their listed episodes."""
    read = functools.cache(lambda path: episode_files.read_episodes(Path(path).expanduser(), data))
    checked = [
        e.with_episodes(read(e.config.episodes_from))
        if e.config.episodes_from and not e.listed
        else e
        for e in evaluations
    ]
    for e in checked:
        if not e.listed:
            EpisodeSampler(data, e.config.episode, e.config.seed)  # It names a short class.
        shorter = files.shorter_run(e.out, e.identity, ["episodes"])
        files.check_run_folder(e.out, e.identity, shorter)
        for name in (
            ("results.json", "episodes.csv", "logits.npz", "report.html") if shorter else ()
        ):
            outputs.check(e.out / name)  # It could not be brought up to date.
    return checked


def _run(images: _Images, evaluations: Sequence[Evaluation], first: bool) -> dict[Evaluation, dict]:
    config, model = evaluations[0].config, shared_model(evaluations)
    assert model
    (data, frames, distinct), owner = images, devices.is_first_process()
    by_kind = {e.config.episode: e for e in evaluations}
    samplers = {kind: _sampler(images, e) for kind, e in by_kind.items()}
    used = functools.cache(lambda kind, count: used_images(samplers[kind], count))
    everything = sorted(set().union(*(used(kind, config.episodes) for kind in samplers)))
    variants = [_variant(e, samplers[e.config.episode]) for e in evaluations]
    supports = (variants[0].sampler(index).support for index in range(config.episodes))
    labelled = np.unique(np.concatenate(list(supports))).tolist()
    augmentation = PRESETS[config.augmentation or data.augmentation] if config.augment else None
    with contextlib.ExitStack() as held:
        for e in evaluations:
            held.enter_context(_run_folder(e, frames, functools.partial(used, e.config.episode)))
        runner = Runner(model, frames, everything, augmentation, labelled)
        fill_logs(
            [evaluation.log for evaluation in evaluations],
            config.episodes,
            lambda at: predict_episodes(runner, variants, at, config.seed, config.episodes_at_once),
            config.save_logits,
        )
        if not owner:
            return {}
        likeness = Likeness.of(frames, everything, runner.features(everything))
        near = near_copies(likeness, [frames.data.names[i] for i in everything], warn=first)
        copies = {"exact": len(data) - len(distinct.places), **near}
        return {e: _write(e, samplers[e.config.episode], images, copies) for e in evaluations}


def _sampler(images: _Images, evaluation: Evaluation) -> Sampler:
    if evaluation.listed:
        listed = [_renumbered(episode, images.distinct.kept) for episode in evaluation.listed]
        if repeats := sum(np.isin(e.queries, e.support).sum() for e in listed):
            logging.getLogger(__name__).warning(
                "%d listed queries are exact copies of a support image of their episode, which "
                "flatters the accuracy.",
                repeats,
            )
        return listed.__getitem__
    try:
        return EpisodeSampler(images.frames.data, evaluation.config.episode, evaluation.config.seed)
    except InputError as error:
        raise InputError(f"Exact copies count once. {error}") from None


def _renumbered(episode: Episode, numbers: np.ndarray) -> Episode:
    return episode._replace(support=numbers[episode.support], queries=numbers[episode.queries])


def _variant(evaluation: Evaluation, sampler: Sampler) -> Variant:
    pipeline, weights, _ = evaluation.configured
    head = weights.get("head", {}) if pipeline.head.learns else {}
    return Variant(pipeline, head, sampler, evaluation.config.grouping)


def _run_folder(
    evaluation: Evaluation, frames: Frames, used: Callable[[int], list[int]]
) -> contextlib.AbstractContextManager:
    """`used` gives the images of so many episodes."""

    def pixels(episodes: int) -> str:
        return fingerprint([frames.digests[i].hex() for i in used(episodes)])

    source = data_fingerprint(frames.data)
    identity = evaluation.identity | dataclasses.asdict(frames.data.levels)
    identity["data"] = fingerprint(source, evaluation.listed) if evaluation.listed else source
    identity["pixels"] = pixels(evaluation.config.episodes)
    if shorter := files.shorter_run(evaluation.out, identity, ["episodes"]):
        shorter["pixels"] = pixels(shorter["episodes"])
    cluster.require_one_job(identity)
    return files.run_folder(evaluation.out, identity, devices.is_first_process(), shorter)


def _write(evaluation: Evaluation, sampler: Sampler, images: _Images, copies: dict) -> dict:
    (data, frames, distinct), out = images, evaluation.out
    drawn = list(map(sampler, range(evaluation.config.episodes)))
    episodes = evaluation.listed or [_renumbered(episode, distinct.places) for episode in drawn]
    pairs = zip(files.read_lines(evaluation.log), drawn, strict=True)
    lines = [_as_drawn(line, episode, frames) for line, episode in pairs]
    source = data_fingerprint(frames.data)
    results = {
        **summarize(data, episodes, lines),
        "reads_query_labels": evaluation.config.grouping == "by_label",
        "label": evaluation.label,
        "config": {
            "data": files.shareable(evaluation.data_name),
            "model": files.shareable(evaluation.model_name),
            **evaluation.settings,
            **dataclasses.asdict(frames.data.levels),
        },
        "copies": copies,
        "fingerprints": {
            "model": evaluation.identity["model"],
            "data": source,
            "episodes": fingerprint(source, drawn),
        },
        **describe_setup(evaluation.configured, data, evaluation.data_name),
    }
    with outputs.unless_changed():
        outputs.write_text(out / "results.json", files.as_json(results))
    with outputs.unless_changed():
        episode_files.write_episodes(out / "episodes.csv", data, episodes, lines)
    if evaluation.config.save_logits:
        with outputs.unless_changed():
            episode_files.write_logits(out / "logits.npz", data, episodes, lines)
    return results


def _as_drawn(line: dict, episode: Episode, frames: Frames) -> dict:
    """The log has an episode's queries in the order of their pixels."""
    places = np.argsort(order_by(frames.digests, episode.queries))
    return {k: [x[i] for i in places] if isinstance(x, list) else x for k, x in line.items()}
