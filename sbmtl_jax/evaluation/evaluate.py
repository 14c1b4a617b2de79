"""`sbmtl evaluate` as a function: checks the inputs, then runs and records each episode."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sbmtl_jax import files, outputs
from sbmtl_jax.config import EpisodeConfig, EvaluateConfig, flat_settings
from sbmtl_jax.data.augment import PRESETS
from sbmtl_jax.data.episodes import EpisodeSampler, data_fingerprint
from sbmtl_jax.data.frames import Frames, refuse_idle_window
from sbmtl_jax.data.near_copies import Likeness
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import Diverged, InputError
from sbmtl_jax.evaluation.copies import drop_exact_copies, near_copies
from sbmtl_jax.evaluation.episodes import Evaluator, Variant, used_images
from sbmtl_jax.evaluation.results import describe_setup, summarize
from sbmtl_jax.files import fingerprint
from sbmtl_jax.method import recipes
from sbmtl_jax.method.parts import Branch
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import code, devices, model_file


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """A model under one configuration, and the folder for its results.

    Attributes:
        model_name, data_name, label: for the results, which are otherwise known by fingerprints.
    """

    config: EvaluateConfig
    model: Model
    out: Path
    model_name: str = "model"
    data_name: str = "data"
    label: str | None = None


def configure(model: Model, config: EvaluateConfig) -> Pipeline:
    """The pipeline that `config` asks of a model. Refuses what the model cannot do."""
    pipeline = recipes.as_method(model.pipeline, config.method) if config.method else model.pipeline
    pipeline = dataclasses.replace(pipeline, image_size=config.image_size or pipeline.image_size)
    if (config.clean_copies > 1 or config.inner_epochs is not None) and not recipes.fine_tunes(
        pipeline
    ):
        flag = "clean_copies" if config.inner_epochs is None else "inner_epochs"
        raise InputError(f"--{flag} is for fine-tuning, and this model has none; drop it.")
    if config.augment and not any(branch.augmented_output for branch in pipeline.branches):
        raise InputError("--augment is for fine-tuning, and this model has none; drop it.")
    if config.clean_copies > 1:
        pipeline = recipes.with_fine_tuning(pipeline, clean_copies=config.clean_copies)
    pipeline = recipes.with_inner_epochs(pipeline, config.inner_epochs)
    recipes.check_head(pipeline, config.episode.ways, config.grouping)
    return pipeline if config.transductive else recipes.inductive(pipeline)


def evaluate(config: EvaluateConfig, data: ImageSet, model: Model, out: str | Path) -> dict:
    """Evaluates a model, resuming whatever of this run `out` holds. Returns `results.json`."""
    return evaluate_together(data, [Evaluation(config, model, Path(out).expanduser())])[0]


def evaluate_together(data: ImageSet, evaluations: Sequence[Evaluation]) -> list[dict]:
    """Runs evaluations that share their support sets and adapt each branch only once.

    They may differ in their branches, their head, their queries and how those are scored, and must
    hold the very same weights but for the head's. Of several processes, the first returns results.
    """
    config, owner = evaluations[0].config, devices.is_first_process()
    _samplers(data, evaluations)  # Names a short class before any image is read.
    jobs = [_Job(evaluation) for evaluation in evaluations]
    model = _shared_model(evaluations, [job.model.pipeline for job in jobs])
    for job in jobs:
        files.check_run_folder(job.out, job.identity)

    frames = Frames(data, model.pipeline.frame_size)
    refuse_idle_window(data, frames)
    distinct = drop_exact_copies(frames)
    try:
        samplers = _samplers(frames.data, evaluations)
    except InputError as error:
        raise InputError(f"Exact copies count once. {error}") from None
    used = {kind: used_images([s], range(config.episodes)) for kind, s in samplers.items()}
    for job in jobs:
        kind = job.evaluation.config.episode
        job.draw_from(samplers[kind], fingerprint([frames.digests[i].hex() for i in used[kind]]))
    evaluator = Evaluator(
        model,
        frames,
        {str(job.out): job.variant for job in jobs},
        config.seed,
        devices.resolve_precision(config.precision),
        PRESETS[config.augmentation or data.augmentation] if config.augment else None,
        config.episodes_at_once,
    )
    with contextlib.ExitStack() as held:
        for job in jobs:
            held.enter_context(files.run_folder(job.out, job.identity, owner))
        everything = sorted(set().union(*used.values()))
        likeness = Likeness.of(frames, everything, evaluator.runner.embed_ahead(everything))
        _run(evaluator, {str(job.out): job.log for job in jobs}, config.episodes)
        if not owner:
            return []
        near = near_copies(likeness, [frames.data.names[i] for i in everything])
        copies = {"exact": len(data) - len(distinct), **near}
        return [job.finish(evaluator, data, distinct, copies) for job in jobs]


def _samplers(
    data: ImageSet, evaluations: Sequence[Evaluation]
) -> dict[EpisodeConfig, EpisodeSampler]:
    kinds, seed = {e.config.episode for e in evaluations}, evaluations[0].config.seed
    return {kind: EpisodeSampler(data, kind, seed) for kind in kinds}


class _Job:
    def __init__(self, evaluation: Evaluation) -> None:
        config = evaluation.config
        self.evaluation, self.out = evaluation, evaluation.out
        self.log = self.out / "episodes.jsonl"
        self.model = evaluation.model._replace(pipeline=configure(evaluation.model, config))
        self.settings = {
            **flat_settings(config),
            "image_size": self.model.pipeline.image_size,
            "precision": devices.resolve_precision(config.precision),
        }
        del self.settings["episodes_at_once"]
        self.fingerprints = {"model": model_file.model_fingerprint(self.model)}
        own_code = code.of_model(self.model, config.episode, config.augment)
        self.identity = {
            "command": "evaluate",
            **self.settings,
            **self.fingerprints,
            "code": own_code,
        }

    def draw_from(self, sampler: EpisodeSampler, pixels: str) -> None:
        head, grouping = self.model.weights.get("head", {}), self.evaluation.config.grouping
        self.variant = Variant(self.model.pipeline, head, sampler, grouping)
        self.settings |= dataclasses.asdict(sampler.data.levels)
        self.fingerprints["data"] = data_fingerprint(sampler.data)
        self.identity |= {**self.settings, **self.fingerprints, "pixels": pixels}

    def finish(
        self, evaluator: Evaluator, data: ImageSet, distinct: list[int], copies: dict
    ) -> dict:
        """`distinct` are the places in `data` of the images that episodes are drawn from."""
        evaluation, indices = self.evaluation, range(self.evaluation.config.episodes)
        places, ordered = np.array(distinct), (evaluator.episode(str(self.out), i) for i in indices)
        episodes = [episode._replace(queries=places[episode.queries]) for episode in ordered]
        drawn = fingerprint(self.fingerprints["data"], list(map(self.variant.sampler, indices)))
        results = {
            **summarize(data, episodes, files.read_lines(self.log)),
            "reads_query_labels": evaluation.config.grouping == "by_label",
            "label": evaluation.label,
            "config": {
                "data": files.shareable(evaluation.data_name),
                "model": files.shareable(evaluation.model_name),
                **self.settings,
            },
            "copies": copies,
            "fingerprints": {**self.fingerprints, "episodes": drawn},
            **describe_setup(self.model, data, evaluation.data_name),
        }
        with outputs.unless_changed():
            outputs.write_text(self.out / "results.json", files.as_json(results))
        return results


def _run(evaluator: Evaluator, logs: dict[str, Path], episodes: int) -> None:
    """Appends a line to each variant's log for each episode that any of them lacks."""
    owner = devices.is_first_process()
    kept = {name: files.read_lines(log) if owner else [] for name, log in logs.items()}
    start = int(devices.gather(np.array(min(map(len, kept.values()))))[0])
    if start == episodes:
        return
    if owner:
        for name, log in logs.items():
            files.write_lines(log, kept[name])

    def clock() -> float:
        return time.perf_counter() - devices.Compiled.seconds

    last = clock()
    with progress("episodes", episodes, start) as advance:
        for index, logits in evaluator.logits(range(start, episodes)):
            before, last = last, clock()
            # Variants that share their work have no time of their own.
            seconds = round(last - before, 6) if len(logs) == 1 else None
            for name, x in logits.items():
                if not np.isfinite(x).all():
                    raise Diverged(f"The scores of episode {index} are NaN; check the model.")
                confidence = 1 / np.exp(x - x.max(axis=1, keepdims=True)).sum(axis=1, dtype=float)
                line = {
                    "predicted": x.argmax(axis=1).tolist(),
                    "confidence": confidence.round(4).tolist(),
                }
                if owner and index >= len(kept[name]):
                    files.append_lines(logs[name], [{"episode": index, **line, "seconds": seconds}])
            advance(1)


def _shared_model(evaluations: Sequence[Evaluation], pipelines: Sequence[Pipeline]) -> Model:
    """The first evaluation's weights under the branches of all."""
    first = evaluations[0]
    branches: dict[str, Branch] = {}

    def adaptation(evaluation: Evaluation, pipeline: Pipeline) -> tuple:
        config = evaluation.config
        return (
            *(config.episode.ways, config.episode.shots, config.seed, config.episodes),
            *(config.augment, config.augmentation, config.precision),
            *(pipeline.frame_size, pipeline.statistics),
            *(id(evaluation.model.weights.get(part)) for part in ("encoders", "branches")),
        )

    # Scoring queries under their own statistics adapts as under the support set's.
    pipelines = [
        recipes.with_statistics(p, "support") if p.statistics == "queries" else p for p in pipelines
    ]
    for evaluation, pipeline in zip(evaluations, pipelines, strict=True):
        clash = any(branches.setdefault(b.name, b) != b for b in pipeline.branches)
        if clash or adaptation(evaluation, pipeline) != adaptation(first, pipelines[0]):
            raise ValueError(f"{evaluation.out} cannot share an adaptation with {first.out}")
    pipeline = dataclasses.replace(pipelines[0], branches=tuple(branches.values()))
    return first.model._replace(pipeline=pipeline)
