"""One model under one configuration: what it runs, and what it can share with others."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from sbmtl_jax.config import EvaluateConfig, flat_settings
from sbmtl_jax.data.episodes import Episode
from sbmtl_jax.errors import InputError
from sbmtl_jax.evaluation import episode_files
from sbmtl_jax.method import edits
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.method.registry import find_method
from sbmtl_jax.runtime import code, devices
from sbmtl_jax.runtime.descriptions import model_fingerprint


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """A model under one configuration, and the folder for its results.

    Attributes:
        model_name, data_name, label: for the results, which are otherwise known by fingerprints.
        listed: the episodes of `config.episodes_from`, once they have been read.
    """

    config: EvaluateConfig
    model: Model
    out: Path
    model_name: str = "model"
    data_name: str = "data"
    label: str | None = None
    listed: Sequence[Episode] = ()

    def with_episodes(self, listed: Sequence[Episode]) -> "Evaluation":
        episode, _ = episode_files.describe(listed)
        config = dataclasses.replace(self.config, episode=episode, episodes=len(listed))
        return dataclasses.replace(self, config=config, listed=listed)

    @functools.cached_property
    def configured(self) -> Model:
        precision = devices.resolve_precision(self.config.precision, self.out)
        pipeline = edits.with_precision(configure(self.model.pipeline, self.config), precision)
        return self.model._replace(pipeline=pipeline)

    @functools.cached_property
    def settings(self) -> dict:
        """The flags that decide the results, with the values that they come to."""
        settings = flat_settings(self.config)
        del settings["episodes_at_once"], settings["save_logits"], settings["episodes_from"]
        if self.listed and not episode_files.describe(self.listed)[1]:
            settings["query_mix"] = "listed"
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
        method = find_method(config.method)
        pipeline = method.arrange(pipeline)
        if method.transductive and not config.transductive:
            raise InputError(
                f"--method={config.method} lets queries inform each other; drop "
                "--transductive=false."
            )
    if (config.clean_copies > 1 or config.inner_epochs is not None) and not pipeline.fine_tunes:
        flag = "clean_copies" if config.inner_epochs is None else "inner_epochs"
        raise InputError(f"--{flag} is for fine-tuning, and this model has none; drop it.")
    if config.augment and not any(branch.augmented_output for branch in pipeline.branches):
        raise InputError(
            "--augment is for the paper's fine-tuning, and this model has none; drop it."
        )
    if config.clean_copies > 1:
        pipeline = edits.with_loop(pipeline, clean_copies=config.clean_copies)
    pipeline = edits.with_inner_epochs(pipeline, config.inner_epochs)
    pipeline = edits.with_image_size(pipeline, config.image_size)
    pipeline.check_episodes(config.episode.ways, config.grouping)
    return pipeline if config.transductive else edits.inductive(pipeline)


def shared_model(evaluations: Sequence[Evaluation]) -> Model | None:
    """The first one's weights under the branches of all, or None if they cannot adapt as one."""
    pipelines = [evaluation.configured.pipeline for evaluation in evaluations]
    branches = dict.fromkeys(branch for pipeline in pipelines for branch in pipeline.branches)
    encoders = {encoder for pipeline in pipelines for encoder in pipeline.encoders}
    clash = any(len({part.name for part in parts}) < len(parts) for parts in (branches, encoders))
    if clash or len(set(map(_adaptation, evaluations))) > 1:
        return None
    pipeline = dataclasses.replace(pipelines[0], branches=tuple(branches))
    return evaluations[0].model._replace(pipeline=pipeline)


def _adaptation(evaluation: Evaluation) -> tuple:
    """All but the branches that adapting depends on."""
    config, (pipeline, weights, _) = evaluation.config, evaluation.configured
    statistics = pipeline.statistics
    return (
        *(config.episode.ways, config.episode.shots, config.seed, config.episodes),
        *(config.episodes_from, config.save_logits, pipeline.image_size),
        *(config.augment, config.augmentation, pipeline.precision, pipeline.frame_size),
        *(statistics.has_fixed_trunks, statistics.adapts_to_queries),
        *(id(weights.get(part)) for part in ("encoders", "branches")),
    )
