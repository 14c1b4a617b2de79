"""Measure a model's accuracy over episodes. Run again, it resumes.

sbmtl evaluate --data=EuroSAT_RGB --model=base --shots=5 --out=runs/eurosat
"""

import tempfile
from pathlib import Path

from absl.flags import FlagValues

from sbmtl_jax.cli import flags
from sbmtl_jax.cli.process import keep_freed_memory
from sbmtl_jax.config import EvaluateConfig
from sbmtl_jax.data.sets import LabelColumns


def define(values: FlagValues) -> None:
    flags.define_text(values, "data", f"Give {flags.LABELLED_IMAGES} to evaluate on.")
    flags.define_text(values, "model", "base, small, fast or a model file.", "base")
    flags.define_text(values, "out", "A folder for results.json and report.html.")
    flags.define(EvaluateConfig(), values)
    flags.define(LabelColumns(), values)
    flags.define_levels(values)


def run(values: FlagValues) -> None:
    config, columns = flags.read(EvaluateConfig, values), flags.read(LabelColumns, values)
    flags.require(values, "data")
    flags.refuse_idle_alpha(values)
    keep_freed_memory()

    from sbmtl_jax.data.episodes import EpisodeSampler
    from sbmtl_jax.data.sources import open_images

    data = open_images(values.data, columns, flags.read_levels(values))
    EpisodeSampler(data, config.episode, config.seed)  # Names a short class before any download.

    from sbmtl_jax import outputs
    from sbmtl_jax.evaluation.evaluate import Evaluation, evaluate_together
    from sbmtl_jax.reports.evaluation_page import write_evaluation_page
    from sbmtl_jax.runtime import devices, model_file

    devices.join_processes()
    model = model_file.load_model(values.model)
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
        "transductive" if config.transductive and config.method != "ft_last1" else "inductive",
        *["trained on label groups"] * model["trained_on_label_groups"],
    ]
    copies = results["copies"]
    if copies["exact"]:
        parts.append(f"{copies['exact']:,} exact copies left out")
    if copies["near"]:
        parts.append(f"{copies['near']:,} of {copies['checked']:,} images seem to have a near copy")
    return "; ".join(parts + ["READS QUERY LABELS"] * results["reads_query_labels"])
