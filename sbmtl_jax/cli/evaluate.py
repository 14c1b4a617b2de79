"""Measure a model's accuracy over episodes, or a saved classifier's on a test set.

sbmtl evaluate --data=EuroSAT_RGB --model=base --shots=5 --out=runs/eurosat
sbmtl evaluate --classifier=classifier.safetensors --data=test/ --out=runs/test

Run again, an evaluation over episodes resumes.
"""

import tempfile
from pathlib import Path

from absl.flags import FlagValues

from sbmtl_jax.cli import fit, flags
from sbmtl_jax.cli.process import keep_freed_memory
from sbmtl_jax.config import EvaluateConfig
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.registry import find_method


def define(values: FlagValues) -> None:
    flags.define_text(values, "data", f"Give {flags.LABELLED_IMAGES} to evaluate on.")
    flags.define_model(values)
    flags.define_text(values, "classifier", "A file from sbmtl fit, to score on all of --data.")
    flags.define_text(values, "out", "A folder for results.json and report.html.")
    flags.define(EvaluateConfig(), values)
    values["method"].help += flags.METHOD_CHOICES
    flags.define(LabelColumns(), values)
    flags.define_levels(values)
    flags.define_distributed(values)


def run(values: FlagValues) -> None:
    flags.require(values, "data")
    (_of_a_classifier if values.classifier else _over_episodes)(values)


def _of_a_classifier(values: FlagValues) -> None:
    flags.refuse_beside_classifier(values, "data", "image_column", "label_column", "image_folder")

    from sbmtl_jax import files, outputs
    from sbmtl_jax.data.sources import open_labelled

    out = Path(values.out or "").expanduser()
    if values.out:
        if (out / "run.json").exists():
            raise InputError(f"--out={out} holds a different run; choose another --out.")
        outputs.check_in_folder(out, "results.json")
        outputs.check_in_folder(out, "report.html")
    data = open_labelled([values.data], flags.read(LabelColumns, values), whole=False)

    from sbmtl_jax.classifier.scoring import evaluate_classifier
    from sbmtl_jax.reports.evaluation_page import write_classifier_page
    from sbmtl_jax.reports.predictions import score_text

    results = evaluate_classifier(fit.load(values), data, values.data)
    if values.out:
        outputs.write_text(out / "results.json", files.as_json(results))
        write_classifier_page(out / "report.html", results, data)
    print(score_text(results))


def _over_episodes(values: FlagValues) -> None:
    config, columns = flags.read(EvaluateConfig, values), flags.read(LabelColumns, values)
    if config.method:
        find_method(config.method)
    flags.refuse_idle_alpha(values)
    keep_freed_memory()

    from sbmtl_jax.data.episodes import EpisodeSampler
    from sbmtl_jax.data.sources import open_images

    data = open_images(values.data, columns, flags.read_levels(values))
    EpisodeSampler(data, config.episode, config.seed)  # Names a short class before any download.

    from sbmtl_jax import outputs
    from sbmtl_jax.evaluation.evaluate import Evaluation, evaluate_together
    from sbmtl_jax.reports.evaluation_page import write_evaluation_page
    from sbmtl_jax.runtime import cluster, model_file

    cluster.join_processes(values.distributed)
    model = model_file.load_model(values.model, encoders=values.encoders)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(values.out or scratch).expanduser()
        evaluation = Evaluation(config, model, out, values.model, values.data)
        for results in evaluate_together(data, [evaluation]):
            if values.out:
                with outputs.unless_changed():
                    write_evaluation_page(out / "report.html", results, data)
            print(_summary(results, config))


def _summary(results: dict, config: EvaluateConfig) -> str:
    model = results["model"]
    parts = [
        f"{results['accuracy']:.2f}% ± {results['ci95']:.2f} on {results['data']['name']}",
        f"{config.episodes} episodes, {config.episode.ways}-way {config.episode.shots}-shot",
        ("pretrained " if model["pretrained"] else "") + " and ".join(model["encoders"]),
        "transductive" if model["reads_other_queries"] else "inductive",
    ]
    if model["trained_on_label_groups"]:
        parts.append("trained on label groups")
    copies = results["copies"]
    if copies["exact"]:
        parts.append(f"{copies['exact']:,} exact copies left out")
    if copies["near"]:
        parts.append(f"{copies['near']:,} of {copies['checked']:,} images seem to have a near copy")
    if results["reads_query_labels"]:
        parts.append("READS QUERY LABELS")
    return "; ".join(parts)
