"""`sbmtl train` as a function: checks the inputs, then takes a model through its stages."""

import dataclasses
import json
import logging
from collections.abc import Callable, Collection
from pathlib import Path

from sbmtl_jax import files
from sbmtl_jax.config import STAGES, TrainConfig, flat_settings
from sbmtl_jax.data.episodes import data_fingerprint
from sbmtl_jax.data.frames import Frames, refuse_idle_window, spare_memory
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import Diverged, InputError
from sbmtl_jax.files import fingerprint
from sbmtl_jax.method import edits
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.runtime import cluster, code, devices, model_file
from sbmtl_jax.runtime.descriptions import as_it_runs, weights_fingerprint
from sbmtl_jax.runtime.encoders import read_pretrained
from sbmtl_jax.training import settings, stages
from sbmtl_jax.training.loop import run_stage
from sbmtl_jax.training.recipes import make_pipeline
from sbmtl_jax.training.splits import Sets, split
from sbmtl_jax.training.stored_scores import head_stage
from sbmtl_jax.types import Weights

# These change how a run is carried out or watched, not what it computes. The last may name
# folders of this machine, and the pipeline's fingerprint holds it.
_NOT_IDENTITY = ("stages", "episodes_at_once", "checkpoint_seconds", "validations", "encoders")


def train(
    config: TrainConfig,
    data: Sets,
    out: str | Path,
    validation: Sets | None = None,
    model: Model | Pipeline | None = None,
    named: Collection[str] | None = None,
    callback: Callable[[dict], object] | None = None,
) -> Model:
    """Trains a model, resuming or extending the run in `out`, and saves it there.

    Args:
        data: one set, or several by name.
        validation: held-out classes. If None, a fifth of the classes of `data` are held out.
        model: in place of `config.method`, a pipeline to train or a model to go on training.
        named: the settings that the user gave. One that would do nothing is refused.
        callback: gets each new line of metrics.jsonl.
    """
    out = Path(out).expanduser()
    start = model if isinstance(model, Model) else None
    given = model.pipeline if isinstance(model, Model) else model
    pipeline, pretrained = (given, {}) if given else make_pipeline(config)
    pipeline = edits.with_image_size(pipeline, config.image_size)
    config = dataclasses.replace(config, precision=devices.resolve_precision(config.precision, out))
    wanted = _check_stages(config, pipeline, start, given is not None)
    files.check_run_folder(out, {"command": "train"})
    names = _with_earlier_stages(wanted, out)
    idle = settings.idle_settings(config, pipeline, names, model is not None)
    if named is not None:
        settings.refuse_idle(idle, named)
    elif model is None:  # One configuration may serve several runs, of different stages.
        never = settings.idle_settings(config, pipeline, _possible_stages(pipeline), False)
        settings.refuse_idle(never, settings.changed_settings(config))
    data, validation = split(config, data, validation)
    unused = [*idle, *(() if model is None else (*settings.SHAPING, *settings.INNER_LOOP))]
    identity = _identity(config, unused, pipeline, start, data, validation)
    shorter = files.shorter_run(out, identity, _extendable(names, out))
    files.check_run_folder(out, identity, shorter)
    for encoder in pipeline.encoders:
        if not start and encoder.pretraining and encoder.pretraining not in names:
            logging.getLogger(__name__).warning(
                "Without the %s stage or a --model, that encoder is not pre-trained.",
                encoder.pretraining,
            )

    if start:
        weights = start.weights
    else:
        for e in pipeline.encoders:
            if e.source and e.name not in pretrained:
                pretrained[e.name] = read_pretrained(e.source).variables
        identity["pretrained"] = {name: weights_fingerprint(x) for name, x in pretrained.items()}
        weights = stages.fresh_weights(pipeline, config.episode.most_ways, config.seed, pretrained)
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

    extended = files.recorded(out).get("extended", [])
    if config.cosine_decay and (extended or shorter):
        # The rate jumps back up, so the weights are not those of an unbroken run.
        identity["extended"] = [*extended, shorter] if shorter else extended
        shorter = shorter | {"extended": extended}

    cluster.require_one_job(identity)

    def save(stem: str, weights: Weights, done: int, **notes: float) -> Model:
        result = Model(pipeline, weights, _record(identity, names[: done + 1], start) | notes)
        if devices.is_first_process():
            model_file.save_model(result, out / f"{stem}.safetensors")
        return result

    held = files.run_folder(out, identity, devices.is_first_process(), shorter)
    with held, devices.one_blas_thread():
        if devices.is_first_process():
            files.write_json(out / "stages.json", names)
        for done, name in enumerate(names):
            is_last = name == names[-1]

            def save_best(trained: Weights, **notes: float) -> None:
                stem = "best" if is_last else f"best_of_{name}"  # noqa: B023
                save(stem, _merged(weights, trained, name), done, **notes)  # noqa: B023

            try:
                trained = run_stage(_STAGES[name](run, weights), config, out, save_best, callback)
            except Diverged as error:
                if not done:
                    raise
                earlier, left = out / f"after_{names[done - 1]}.safetensors", ",".join(names[done:])
                raise Diverged(
                    f"{error} To keep the earlier stages, add --model={earlier} --stages={left}."
                ) from None
            weights = _merged(weights, trained, name)
            result = save("model" if is_last else f"after_{name}", weights, done)
    return result


def _merged(weights: Weights, trained: Weights, stage: str) -> Weights:
    """Pre-training keeps its encoder, and drops the head that it was trained under."""
    kept = trained if stage in ("meta", "head", "rates") else {}
    return {**weights, **kept, "encoders": {**weights["encoders"], **trained["encoders"]}}


def _extendable(names: list[str], out: Path) -> list[str]:
    """The lengths of the stages that no later one has built on."""
    begun = [i for i, name in enumerate(names) if any(out.glob(f"checkpoints/{name}/*"))]
    return [f"{name}_steps" for name in names[max(begun, default=0) :]]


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
    "rates": stages.rates_stage,
}


def _possible_stages(pipeline: Pipeline) -> list[str]:
    pretraining = [s for s in STAGES if any(e.pretraining == s for e in pipeline.encoders)]
    later = {"head": pipeline.head.learns, "rates": pipeline.reads_frames()}
    return [*pretraining, "meta", *(name for name, possible in later.items() if possible)]


def _check_stages(
    config: TrainConfig, pipeline: Pipeline, start: Model | None, given: bool
) -> list[str]:
    possible = _possible_stages(pipeline)
    pretraining = possible[: possible.index("meta")]
    fixed = all(e.frozen for e in pipeline.encoders) and not any(
        b.learns for b in pipeline.branches
    )
    default = ["head"] if fixed else ["meta"] if start else [*pretraining, "meta"]
    if any(branch.wants_varied_tasks for branch in pipeline.branches):
        quick = [name for name in possible if name != "rates"]  # It takes many hours on a CPU.
        default = ["head"] if given and pipeline.head.learns else quick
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


def _identity(
    config: TrainConfig,
    unused: list[str],
    pipeline: Pipeline,
    start: Model | None,
    data: ImageSet,
    validation: ImageSet | None,
) -> dict:
    flat = flat_settings(config) | {"inner_learning_rate": config.inner_rates[0]}
    return {
        "command": "train",
        **{name: value for name, value in flat.items() if name not in (*_NOT_IDENTITY, *unused)},
        "pipeline": fingerprint(as_it_runs(pipeline)),
        "model": start and weights_fingerprint(start.weights),
        "data": data_fingerprint(data),
        "validation_data": validation and data_fingerprint(validation),
    }
