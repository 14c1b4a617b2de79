"""Trains the paper's models, and fills its tables and figure. Run again, it resumes.

python experiments/reproduce.py --scale=full --source=miniimagenet \\
    --targets=eurosat,cropdisease,isic,chestx --out=runs/paper
"""

import dataclasses
from pathlib import Path

from absl import app, flags
from common import EXPORT, export, report_errors

from sbmtl_jax.cli.flags import from_flagfile
from sbmtl_jax.config import EpisodeConfig, EvaluateConfig, TrainConfig
from sbmtl_jax.data.sources import open_images, validation_beside
from sbmtl_jax.evaluation.evaluate import Evaluation, evaluate_together
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.reports.report import write_report
from sbmtl_jax.runtime import cluster, devices
from sbmtl_jax.training.train import train


@dataclasses.dataclass(frozen=True)
class Cell:
    """Episodes of one kind, run on every target. `baselines` adds all but SB-MTL and Linear MTL."""

    shots: int
    augment: bool
    episodes: int
    baselines: bool


@dataclasses.dataclass(frozen=True)
class Scale:
    """`short` trains one model for all shot counts, and only its GNN again on label groups."""

    flagfile: str
    cells: tuple[Cell, ...]
    protonet_steps: int
    short: bool
    queries: int = 15


SCALES = {
    "full": Scale(
        "paper.flags",
        tuple(
            Cell(shots, augment, 600, True) for shots in (5, 20, 50) for augment in (False, True)
        ),
        protonet_steps=40_000,
        short=False,
    ),
    "two_cores": Scale(
        "two_cores.flags",
        (Cell(5, False, 100, True), Cell(20, False, 50, False), Cell(5, True, 100, False)),
        protonet_steps=600,
        short=True,
    ),
    "miniature": Scale("miniature.flags", (Cell(2, False, 2, True),), 2, short=True, queries=2),
}

SCALE = flags.DEFINE_enum("scale", "two_cores", list(SCALES), "How much to run.")
SOURCE = flags.DEFINE_string("source", None, "The training classes.", required=True)
TARGETS = flags.DEFINE_list("targets", None, "The data sets to evaluate on.", required=True)
OUT = flags.DEFINE_string("out", None, "A folder for models and results.", required=True)
DISTRIBUTED = flags.DEFINE_boolean("distributed", True, "Join a cluster's tasks into one run.")


class Models:
    """Trains each model when it is first needed."""

    def __init__(self, scale: Scale, source: str, out: Path) -> None:
        self.scale, self.out, self.data = scale, out, open_images(source)
        held_out = validation_beside(source)
        self.validation = open_images(held_out) if held_out else None
        self.config = from_flagfile(TrainConfig, Path(__file__).parent / "configs" / scale.flagfile)
        self._trained: dict[str, Model] = {}

    def pretrained(self) -> Model:
        return self._train("pretrained", stages=("supervised", "episodic"))

    def sbmtl(self, shots: int) -> Model:
        stages = ("meta", "head") if self.scale.short else ("meta",)
        return self._train("sbmtl", self.pretrained(), shots, stages=stages)

    def on_label_groups(self, shots: int, sbmtl: Model) -> Model:
        if not self.scale.short:
            return self._train("by_label", self.pretrained(), shots, grouping="by_label")
        # Answering by elimination takes longer to learn, and a step has a fifth as many graphs.
        longer = {"head_steps": 5 * self.config.head_steps, "learning_rate": 0.005}
        model = self._train(
            "by_label", sbmtl, shots, grouping="by_label", stages=("head",), **longer
        )
        return model._replace(weights={**sbmtl.weights, "head": model.weights["head"]})

    def protonet(self, shots: int) -> Model:
        steps = self.scale.protonet_steps
        return self._train(
            "protonet", None, shots, method="protonet", stages=None, meta_steps=steps
        )

    def _train(self, name: str, start: Model | None = None, shots: int = 0, **changes) -> Model:
        config = dataclasses.replace(self.config, **changes)
        if shots and not self.scale.short:
            name, episode = f"{name}_{shots}shot", dataclasses.replace(config.episode, shots=shots)
            config = dataclasses.replace(config, episode=episode)
        folder = self.out / "models" / name
        if name not in self._trained:  # It takes up a finished run only if its settings are these.
            self._trained[name] = train(config, self.data, folder, self.validation, start, named=())
        return self._trained[name]


def run_cell(models: Models, cell: Cell, target: str) -> None:
    data = open_images(target)
    name = data.benchmark or Path(target).name
    episode = EpisodeConfig(shots=cell.shots, queries=models.scale.queries)
    config = EvaluateConfig(episode=episode, episodes=cell.episodes, augment=cell.augment)
    prefix = f"{name}_{cell.shots}shot{'_augmented' * cell.augment}"

    def run(
        model: Model, model_name: str, method: str, grouping="single", label=None
    ) -> Evaluation:
        row = "_".join(dict.fromkeys([prefix, model_name, method, grouping])).removesuffix(
            "_single"
        )
        settings = dataclasses.replace(config, method=method, grouping=grouping)
        return Evaluation(settings, model, models.out / "results" / row, model_name, name, label)

    sbmtl = models.sbmtl(cell.shots)
    labelled = models.on_label_groups(cell.shots, sbmtl)
    blind = [run(sbmtl, "sbmtl", method) for method in ("sbmtl", "linear_mtl")]
    grouped = [run(labelled, "by_label", "sbmtl", grouping) for grouping in ("by_label", "random")]
    # Each list shares one adaptation.
    lists = [blind + grouped] if models.scale.short else [blind, grouped]
    if cell.baselines:
        label = "Linear MTL, before meta-training"
        lists += [
            [run(models.pretrained(), "pretrained", "linear_mtl", label=label)],
            [run(sbmtl, "sbmtl", method) for method in ("ft_last1", "transft")],
            [run(models.protonet(cell.shots), "protonet", "protonet")],
        ]
    for evaluations in lists:
        evaluate_together(data, evaluations)


def main(_: list[str]) -> None:
    scale, out = SCALES[SCALE.value], Path(OUT.value)
    for target in TARGETS.value:
        open_images(target)  # A wrong path should not wait for the training to end.
    cluster.join_processes(DISTRIBUTED.value)
    models = Models(scale, SOURCE.value, out)
    for cell in scale.cells:
        for target in TARGETS.value:
            run_cell(models, cell, target)
    if devices.is_first_process():
        print(write_report([out / "results"], out / "report"))
        if EXPORT.value:
            export(out / "results", Path(EXPORT.value))


if __name__ == "__main__":
    app.run(report_errors(main))
