"""Measure a model's accuracy over episodes, or a saved classifier's on a test set.

sbmtl evaluate --data=EuroSAT_RGB --model=base --shots=5 --out=runs/eurosat
sbmtl evaluate --data=EuroSAT_RGB,isic --method=own,logistic,tim --out=runs/compared
sbmtl evaluate --classifier=classifier.safetensors --data=test/ --out=runs/test

Run again, an evaluation over episodes resumes. With more --episodes, it goes on.
"""

import dataclasses
import functools
import tempfile
from pathlib import Path

from absl.flags import FlagValues

from sbmtl_jax.cli import fit, flags
from sbmtl_jax.cli.process import keep_freed_memory
from sbmtl_jax.config import SHIPPED_MODELS, EvaluateConfig
from sbmtl_jax.data.sets import ImageSet, LabelColumns
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.registry import METHODS, find_method

_DRAWING = ("episodes", "ways", "shots", "queries", "query_mix")


def define(values: FlagValues) -> None:
    flags.define_text(
        values, "data", f"Give {flags.LABELLED_IMAGES} to evaluate on; or several, with commas."
    )
    flags.define_model(values)
    flags.define_text(values, "classifier", "A file from sbmtl fit, to score on all of --data.")
    flags.define_text(values, "out", "A folder for results.json and report.html.")
    flags.define(EvaluateConfig(), values)
    values["method"].help += (
        f"{flags.METHOD_CHOICES} Several, with commas, are compared on the same episodes; own is "
        "the model as it is, and base, small or fast is that model."
    )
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
    config = flags.read(EvaluateConfig, values)
    methods = config.method.split(",") if config.method else ["own"]
    for method in methods:
        if method not in ("own", *SHIPPED_MODELS):
            find_method(method)
    flags.refuse_idle_alpha(values)
    for name in _DRAWING if config.episodes_from else ():
        if values[name].present:
            raise InputError(f"--{name} does nothing with --episodes_from; drop it.")
    if config.save_logits and not values.out:
        raise InputError("--save_logits does nothing without --out; add it.")

    keep_freed_memory()
    from sbmtl_jax.data.episodes import EpisodeSampler
    from sbmtl_jax.data.sources import set_names, split_list

    sets = flags.open_sets(values, set_names(split_list(values.data)))
    for data in () if config.episodes_from else sets.values():
        EpisodeSampler(data, config.episode, config.seed)  # Names a short class before a download.
    from sbmtl_jax.runtime import cluster

    cluster.join_processes(values.distributed)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(values.out or scratch).expanduser()
        if len(sets) == len(methods) == 1:
            _one_run(values, config, next(iter(sets.values())), methods[0], out)
        else:
            _comparison(values, config, sets, methods, out)


def _one_run(
    values: FlagValues, config: EvaluateConfig, data: ImageSet, method: str, out: Path
) -> None:
    from sbmtl_jax.evaluation.evaluate import evaluate_together
    from sbmtl_jax.evaluation.evaluation import Evaluation
    from sbmtl_jax.runtime.model_file import load_model

    name = method if method in SHIPPED_MODELS else values.model
    config = dataclasses.replace(config, method=method if method in METHODS else None)
    model = load_model(name, encoders=values.encoders)
    for results in evaluate_together(data, [Evaluation(config, model, out, name, values.data)]):
        if values.out:
            _write_page(out, results, data)
        print(_summary(results))


def _comparison(
    values: FlagValues,
    config: EvaluateConfig,
    sets: dict[str, ImageSet],
    methods: list[str],
    out: Path,
) -> None:
    from sbmtl_jax import outputs
    from sbmtl_jax.data.sources import split_list
    from sbmtl_jax.evaluation.compare import compare
    from sbmtl_jax.reports.comparison import paired_table
    from sbmtl_jax.runtime.model_file import load_model

    lists = split_list(config.episodes_from) if config.episodes_from else []
    if lists and len(lists) != len(sets):
        raise InputError("--episodes_from needs one file for each set of --data, in their order.")
    if len(set(methods)) < len(methods):
        raise InputError("--method has a repeat; name each method once.")
    load = functools.cache(functools.partial(load_model, encoders=values.encoders))
    rows = {name: load(name) if name in SHIPPED_MODELS else name for name in methods}
    listed = dict(zip(sets, lists, strict=False))
    comparison = compare(config, sets, load(values.model), rows, out, listed, values.model)
    if not all(comparison.values()):
        return  # Another process has the results.
    table = paired_table(comparison)
    print(table)
    if values.out:
        for set_name, row in comparison.items():
            for name, results in row.items():
                _write_page(out / set_name / name, results, sets[set_name])
        with outputs.unless_changed():
            outputs.write_text(out / "comparison.md", table + "\n")


def _write_page(out: Path, results: dict, data: ImageSet) -> None:
    from sbmtl_jax import outputs
    from sbmtl_jax.reports.evaluation_page import write_evaluation_page

    with outputs.unless_changed():
        write_evaluation_page(out / "report.html", results, data)


def _summary(results: dict) -> str:
    model, config = results["model"], results["config"]
    parts = [
        f"{results['accuracy']:.2f}% ± {results['ci95']:.2f} on {results['data']['name']}",
        f"{config['episodes']} episodes, {config['ways']}-way {config['shots']}-shot",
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
