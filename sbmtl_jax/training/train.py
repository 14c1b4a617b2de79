"""`sbmtl train` as a function: checks the inputs, then takes a model through its stages."""

import dataclasses
import json
import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np

from sbmtl_jax import files
from sbmtl_jax.config import STAGES, TrainConfig, flat_settings
from sbmtl_jax.data.episodes import EpisodeSampler, data_fingerprint, keep_classes
from sbmtl_jax.data.frames import Frames, refuse_idle_window, spare_memory
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import Diverged, InputError
from sbmtl_jax.files import fingerprint
from sbmtl_jax.method import edits
from sbmtl_jax.method.anyway.recipes import SHIPPED, anyway
from sbmtl_jax.method.baselines.protonet import protonet
from sbmtl_jax.method.encoders import ResNetEncoder
from sbmtl_jax.method.paper.inner_loop import InnerLoop
from sbmtl_jax.method.paper.recipes import sbmtl
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.nets.resnet import ResNet
from sbmtl_jax.runtime import cluster, code, devices, model_file
from sbmtl_jax.runtime.descriptions import as_it_runs, weights_fingerprint
from sbmtl_jax.runtime.encoders import load_encoders, read_pretrained
from sbmtl_jax.training import settings, stages
from sbmtl_jax.training.loop import run_stage
from sbmtl_jax.training.stored_scores import head_stage

# These change how a run is carried out or watched, not what it computes. The last may name
# folders of this machine, and the pipeline's fingerprint holds it.
_NOT_IDENTITY = ("stages", "episodes_at_once", "checkpoint_seconds", "validations", "encoders")


def make_pipeline(config: TrainConfig) -> Pipeline:
    if config.method in SHIPPED:
        sources, fine_tunes = SHIPPED[config.method]
        pipeline = anyway(load_encoders(config.encoders or sources)[0], fine_tunes)
        return edits.with_image_size(pipeline, config.image_size)
    size, net = config.image_size or 224, ResNet(tuple(config.depths), config.width)
    if config.method == "protonet":
        return protonet((ResNetEncoder(name="protonet", net=net),), size)
    loop = InnerLoop(config.inner_optimizer, config.inner_learning_rate)
    return sbmtl(net, config.adapted_blocks, config.episode.ways, size, loop)


def train(
    config: TrainConfig,
    data: ImageSet,
    out: str | Path,
    validation: ImageSet | None = None,
    model: Model | Pipeline | None = None,
    named: Collection[str] | None = None,
) -> Model:
    """Trains a model, resuming whatever of this run `out` holds, and saves it there.

    Args:
        validation: held-out classes. If None, a fifth of the classes of `data` are held out.
        model: in place of `config.method`, a pipeline to train or a model to go on training.
        named: the settings that the user gave. One that would do nothing is refused.
    """
    out = Path(out).expanduser()
    start = model if isinstance(model, Model) else None
    pipeline = model.pipeline if isinstance(model, Model) else model or make_pipeline(config)
    pipeline = edits.with_image_size(pipeline, config.image_size)
    config = dataclasses.replace(config, precision=devices.resolve_precision(config.precision, out))
    wanted = _check_stages(config, pipeline, start)
    files.check_run_folder(out, {"command": "train"})
    names = _with_earlier_stages(wanted, out)
    idle = settings.idle_settings(config, pipeline, names, model is not None)
    if named is not None:
        settings.refuse_idle(idle, named)
    elif model is None:  # One configuration may serve several runs, of different stages.
        never = settings.idle_settings(config, pipeline, _possible_stages(pipeline), False)
        settings.refuse_idle(never, settings.changed_settings(config))
    data, validation = _split(config, data, validation)
    unused = [*idle, *(() if model is None else (*settings.SHAPING, *settings.INNER_LOOP))]
    identity = _identity(config, unused, pipeline, start, data, validation)
    files.check_run_folder(out, identity)
    for encoder in pipeline.encoders:
        if not start and encoder.pretraining and encoder.pretraining not in names:
            logging.getLogger(__name__).warning(
                "Without the %s stage or a --model, that encoder is not pre-trained.",
                encoder.pretraining,
            )

    if start:
        weights = start.weights
    else:
        read = {e.name: read_pretrained(e.source) for e in pipeline.encoders if e.source}
        pretrained = {name: x.variables for name, x in read.items()}
        identity["pretrained"] = {name: x.checksum for name, x in read.items()}
        weights = stages.fresh_weights(pipeline, config.episode.ways, config.seed, pretrained)
    frames = Frames(data, pipeline.frame_size, spare_memory())
    refuse_idle_window(data, frames)
    if validation:
        validation = dataclasses.replace(validation, levels=frames.data.levels)
    run = stages.Training(
        config,
        edits.with_precision(pipeline, config.precision),
        frames,
        Frames(validation, pipeline.frame_size, spare_memory() // 2) if validation else None,
    )
    identity |= dataclasses.asdict(frames.data.levels)
    identity["code"] = code.of_model(Model(pipeline, weights, {}), config.episode)
    identity["pixels"] = fingerprint([digest.hex() for digest in frames.digests.values()])

    cluster.require_one_job(identity)
    with files.run_folder(out, identity, devices.is_first_process()), devices.one_blas_thread():
        if devices.is_first_process():
            files.write_json(out / "stages.json", names)
        for done, name in enumerate(names):
            try:
                trained = run_stage(_STAGES[name](run, weights), config, out)
            except Diverged as error:
                if not done:
                    raise
                earlier, left = out / f"after_{names[done - 1]}.safetensors", ",".join(names[done:])
                raise Diverged(
                    f"{error} To keep the earlier stages, add --model={earlier} --stages={left}."
                ) from None
            # Pre-training keeps its encoder, and drops the head that it was trained under.
            kept = trained if name in ("meta", "head") else {}
            weights = {
                **weights,
                **kept,
                "encoders": {**weights["encoders"], **trained["encoders"]},
            }
            result = Model(pipeline, weights, _record(identity, names[: done + 1], start))
            if devices.is_first_process():
                stem = "model" if name == names[-1] else f"after_{name}"
                model_file.save_model(result, out / f"{stem}.safetensors")
    return result


def _record(identity: dict, names: list[str], start: Model | None) -> dict:
    """What a model file says of its training."""
    record = {**identity, "stages": names, "pipeline": None}
    if start:
        record |= {"earlier": start.training}
        if start.trained_on_label_groups:
            record["grouping"] = "by_label"
    return {name: value for name, value in record.items() if value is not None}


_STAGES = {
    "supervised": stages.supervised_stage,
    "episodic": stages.episodic_stage,
    "meta": stages.meta_stage,
    "head": head_stage,
}


def _possible_stages(pipeline: Pipeline) -> list[str]:
    pretraining = [s for s in STAGES if any(e.pretraining == s for e in pipeline.encoders)]
    return [*pretraining, "meta", *(["head"] if pipeline.head.learns else [])]


def _check_stages(config: TrainConfig, pipeline: Pipeline, start: Model | None) -> list[str]:
    possible = _possible_stages(pipeline)
    pretraining = possible[: possible.index("meta")]
    all_frozen = all(encoder.frozen for encoder in pipeline.encoders)
    default = ["head"] if all_frozen else ["meta"] if start else [*pretraining, "meta"]
    wanted = sorted(set(config.stages or default), key=STAGES.index)
    for name in wanted:
        if name not in possible:
            raise InputError(
                f"This model has no {name} stage; set --stages from {','.join(possible)}."
            )
    pipeline.check_episodes(config.episode.ways, config.grouping)
    return wanted


def _with_earlier_stages(wanted: list[str], out: Path) -> list[str]:
    """A run may go on to later stages, but cannot slip one in before those that it has begun."""
    path = out / "stages.json"
    begun = json.loads(path.read_bytes()) if path.exists() else []
    names = sorted({*begun, *wanted}, key=STAGES.index)
    if names[: len(begun)] != begun:
        raise InputError(
            f"--out={out} holds a run of the stages {','.join(begun)}, and no stage can now come "
            "before them; choose another --out."
        )
    return names


def _split(
    config: TrainConfig, data: ImageSet, validation: ImageSet | None
) -> tuple[ImageSet, ImageSet | None]:
    """Returns the training and validation sets, once each is known to fill an episode."""
    ways, count = config.episode.ways, len(data.classes)
    if config.images_per_class:
        data = keep_classes(data, np.arange(count), config.images_per_class)
    EpisodeSampler(data, config.episode, config.seed)
    if not config.validation_episodes:
        return data, None
    if validation is None:
        if count < 2 * ways:
            raise InputError(
                f"The data has {count} classes, too few to hold out {ways} for validation; give "
                "--validation_data, or set --validation_episodes=0."
            )
        held_out = np.linspace(0, count - 1, max(ways, count // 5)).round().astype(int)
        validation = keep_classes(data, held_out)
        data = keep_classes(data, np.setdiff1d(np.arange(count), held_out))
    elif shared := sorted(set(data.classes) & set(validation.classes)):
        raise InputError(
            f"The class {shared[0]!r} is in both the training and the validation data; give "
            "--validation_data with other classes, or set --validation_episodes=0."
        )
    EpisodeSampler(validation, config.episode, config.seed)
    return data, validation


def _identity(
    config: TrainConfig,
    unused: list[str],
    pipeline: Pipeline,
    start: Model | None,
    data: ImageSet,
    validation: ImageSet | None,
) -> dict:
    flat = flat_settings(config)
    return {
        "command": "train",
        **{name: value for name, value in flat.items() if name not in (*_NOT_IDENTITY, *unused)},
        "pipeline": fingerprint(as_it_runs(pipeline)),
        "model": start and weights_fingerprint(start.weights),
        "data": data_fingerprint(data),
        "validation_data": validation and data_fingerprint(validation),
    }
