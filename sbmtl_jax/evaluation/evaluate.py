"""`sbmtl evaluate` as a function: checks the inputs, then runs and records each episode."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sbmtl_jax import files, outputs
from sbmtl_jax.config import EpisodeConfig, EvaluateConfig, flat_settings
from sbmtl_jax.data.augment import PRESETS
from sbmtl_jax.data.episodes import Episode, EpisodeSampler, data_fingerprint
from sbmtl_jax.data.frames import Frames, refuse_idle_window, spare_memory
from sbmtl_jax.data.near_copies import Likeness
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.evaluation.copies import drop_exact_copies, near_copies
from sbmtl_jax.evaluation.episodes import Variant, in_pixel_order, predict_episodes, used_images
from sbmtl_jax.evaluation.log import fill_logs
from sbmtl_jax.evaluation.results import describe_setup, summarize
from sbmtl_jax.files import fingerprint
from sbmtl_jax.method import edits
from sbmtl_jax.method.parts import Branch
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.method.registry import find_method
from sbmtl_jax.runtime import cluster, code, devices
from sbmtl_jax.runtime.descriptions import model_fingerprint
from sbmtl_jax.runtime.runner import Runner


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

    @functools.cached_property
    def configured(self) -> Model:
        precision = devices.resolve_precision(self.config.precision, self.out)
        pipeline = edits.with_precision(configure(self.model.pipeline, self.config), precision)
        return self.model._replace(pipeline=pipeline)

    @functools.cached_property
    def settings(self) -> dict:
        """The flags that decide the results, with the values that they come to."""
        settings = flat_settings(self.config)
        del settings["episodes_at_once"]
        return settings | {
            "image_size": self.configured.pipeline.image_size,
            "precision": self.configured.pipeline.precision,
        }

    @functools.cached_property
    def identity(self) -> dict:
        """What tells this run from another, as far as is known before any image is read."""
        own_code = code.of_model(self.configured, self.config.episode, self.config.augment)
        model = model_fingerprint(self.configured)
        return {"command": "evaluate", **self.settings, "model": model, "code": own_code}

    @property
    def log(self) -> Path:
        return self.out / "episodes.jsonl"


def configure(pipeline: Pipeline, config: EvaluateConfig) -> Pipeline:
    """The pipeline that `config` asks for. Refuses what the model cannot do."""
    if config.method:
        own, pipeline = pipeline, find_method(config.method).arrange(pipeline)
        added = pipeline.statistics.reads_queries and pipeline.statistics != own.statistics
        if added and not config.transductive:
            raise InputError(
                f"--method={config.method} lets queries inform each other; drop "
                "--transductive=false."
            )
    if (config.clean_copies > 1 or config.inner_epochs is not None) and not pipeline.fine_tunes:
        flag = "clean_copies" if config.inner_epochs is None else "inner_epochs"
        raise InputError(f"--{flag} is for fine-tuning, and this model has none; drop it.")
    if config.augment and not any(branch.augmented_output for branch in pipeline.branches):
        raise InputError("--augment is for fine-tuning, and this model has none; drop it.")
    if config.clean_copies > 1:
        pipeline = edits.with_loop(pipeline, clean_copies=config.clean_copies)
    pipeline = edits.with_inner_epochs(pipeline, config.inner_epochs)
    pipeline = edits.with_image_size(pipeline, config.image_size)
    pipeline.check_episodes(config.episode.ways, config.grouping)
    return pipeline if config.transductive else edits.inductive(pipeline)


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
    model = _shared_model(evaluations)
    for evaluation in evaluations:
        files.check_run_folder(evaluation.out, evaluation.identity)

    frames = Frames(data, model.pipeline.frame_size, spare_memory())
    refuse_idle_window(data, frames)
    distinct = drop_exact_copies(frames)
    try:
        samplers = _samplers(frames.data, evaluations)
    except InputError as error:
        raise InputError(f"Exact copies count once. {error}") from None
    used = {kind: used_images(sampler, config.episodes) for kind, sampler in samplers.items()}
    everything = sorted(set().union(*used.values()))

    augmentation = PRESETS[config.augmentation or data.augmentation] if config.augment else None
    variants = [_variant(e, samplers[e.config.episode]) for e in evaluations]
    with contextlib.ExitStack() as held:
        for evaluation in evaluations:
            identity = evaluation.identity | _data_identity(frames, used[evaluation.config.episode])
            cluster.require_one_job(identity)
            held.enter_context(files.run_folder(evaluation.out, identity, owner))
        runner = Runner(model, frames, everything, augmentation)
        fill_logs(
            [evaluation.log for evaluation in evaluations],
            config.episodes,
            lambda at: predict_episodes(runner, variants, at, config.seed, config.episodes_at_once),
        )
        if not owner:
            return []
        likeness = Likeness.of(frames, everything, runner.features(everything))
        near = near_copies(likeness, [frames.data.names[i] for i in everything])
        copies = {"exact": len(data) - len(distinct), **near}
        return [
            _write_results(e, samplers[e.config.episode], frames, data, np.array(distinct), copies)
            for e in evaluations
        ]


def _samplers(
    data: ImageSet, evaluations: Sequence[Evaluation]
) -> dict[EpisodeConfig, EpisodeSampler]:
    kinds, seed = {e.config.episode for e in evaluations}, evaluations[0].config.seed
    return {kind: EpisodeSampler(data, kind, seed) for kind in kinds}


def _variant(evaluation: Evaluation, sampler: EpisodeSampler) -> Variant:
    pipeline, weights, _ = evaluation.configured
    return Variant(pipeline, weights.get("head", {}), sampler, evaluation.config.grouping)


def _data_identity(frames: Frames, used: list[int]) -> dict:
    pixels = fingerprint([frames.digests[i].hex() for i in used])
    levels = dataclasses.asdict(frames.data.levels)
    return {**levels, "data": data_fingerprint(frames.data), "pixels": pixels}


def _write_results(
    evaluation: Evaluation,
    sampler: EpisodeSampler,
    frames: Frames,
    data: ImageSet,
    places: np.ndarray,
    copies: dict,
) -> dict:
    """`places` are those in `data` of the images of `frames`, which has no copies."""

    def as_predicted(episode: Episode) -> Episode:
        ordered = in_pixel_order(episode, frames)
        return ordered._replace(queries=places[ordered.queries])

    episodes, source = (
        list(map(sampler, range(evaluation.config.episodes))),
        data_fingerprint(frames.data),
    )
    results = {
        **summarize(data, list(map(as_predicted, episodes)), files.read_lines(evaluation.log)),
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
            "episodes": fingerprint(source, episodes),
        },
        **describe_setup(evaluation.configured, data, evaluation.data_name),
    }
    with outputs.unless_changed():
        outputs.write_text(evaluation.out / "results.json", files.as_json(results))
    return results


def _shared_model(evaluations: Sequence[Evaluation]) -> Model:
    """The first evaluation's weights under the branches of all."""
    first = evaluations[0]
    branches: dict[str, Branch] = {}
    for evaluation in evaluations:
        clash = any(
            branches.setdefault(branch.name, branch) != branch
            for branch in evaluation.configured.pipeline.branches
        )
        if clash or _adaptation(evaluation) != _adaptation(first):
            raise ValueError(f"{evaluation.out} cannot share an adaptation with {first.out}")
    pipeline = dataclasses.replace(first.configured.pipeline, branches=tuple(branches.values()))
    return first.model._replace(pipeline=pipeline)


def _adaptation(evaluation: Evaluation) -> tuple:
    """All but the branches that adapting depends on."""
    config, (pipeline, weights, _) = evaluation.config, evaluation.configured
    statistics = pipeline.statistics
    return (
        *(config.episode.ways, config.episode.shots, config.seed, config.episodes),
        *(config.augment, config.augmentation, pipeline.precision, pipeline.frame_size),
        *(statistics.has_fixed_trunks, statistics.adapts_to_queries),
        *(id(weights.get(part)) for part in ("encoders", "branches")),
    )
