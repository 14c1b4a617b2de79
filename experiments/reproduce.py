"""Trains the paper's models, and fills its tables and figure. Run again, it resumes.

python experiments/reproduce.py --scale=full --source=miniimagenet \\
    --other_sources=cub,cifar100,dtd,caltech256 --targets=eurosat,cropdisease,isic,chestx \\
    --out=runs/paper
"""

import dataclasses
import functools
from pathlib import Path

from absl import app, flags
from common import EXPORT, export, report_errors

from sbmtl_jax.cli.flags import from_flagfile
from sbmtl_jax.config import FROM_NOTHING, EpisodeConfig, EvaluateConfig, TrainConfig
from sbmtl_jax.data.sources import open_images, set_names, validation_beside
from sbmtl_jax.errors import check_choice
from sbmtl_jax.evaluation.evaluate import evaluate_together
from sbmtl_jax.evaluation.evaluation import Evaluation
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.reports.report import write_report
from sbmtl_jax.runtime import cluster, devices
from sbmtl_jax.runtime.model_file import load_model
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
    """How much to train and test.

    Attributes:
        episodic_baseline_steps: of ProtoNet, ProtoNet+FWT and MetaOpt.
        other_source_steps: of each further encoder of All Embed and IMS-f.
        short: one model serves all shot counts, and only its GNN trains again on label groups.
    """

    flagfile: str
    cells: tuple[Cell, ...]
    episodic_baseline_steps: int
    other_source_steps: int
    short: bool
    queries: int = 15
    most_ims_episodes: int = 600


SCALES = {
    "full": Scale(
        "paper.flags",
        tuple(
            Cell(shots, augment, 600, True) for shots in (5, 20, 50) for augment in (False, True)
        ),
        episodic_baseline_steps=40_000,
        other_source_steps=960_000,
        short=False,
    ),
    "two_cores": Scale(
        "two_cores.flags",
        (Cell(5, False, 100, True), Cell(20, False, 50, False), Cell(5, True, 100, False)),
        episodic_baseline_steps=600,
        other_source_steps=600,
        short=True,
        most_ims_episodes=12,
    ),
    "miniature": Scale("miniature.flags", (Cell(2, False, 2, True),), 2, 2, short=True, queries=2),
}

_ROWS = ("sbmtl", "pretrained", "ft_last1", *FROM_NOTHING, "all_embed", "ims_f")

SCALE = flags.DEFINE_enum("scale", "two_cores", list(SCALES), "How much to run.")
SOURCE = flags.DEFINE_string("source", None, "The training classes.", required=True)
OTHER_SOURCES = flags.DEFINE_list(
    "other_sources", [], "For All Embed and IMS-f: more sets to train an encoder on, one each."
)
ROWS = flags.DEFINE_list("rows", list(_ROWS), "The rows to run.")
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

    def from_nothing(self, method: str, shots: int) -> Model:
        steps = self.scale.episodic_baseline_steps
        return self._train(method, None, shots, method=method, stages=None, meta_steps=steps)

    @functools.cached_property
    def of_all_sources(self) -> Model:
        """A supervised encoder from each source."""
        self.pretrained()
        files = [self.out / "models/pretrained/after_supervised.safetensors"]
        changes = {"supervised_steps": self.scale.other_source_steps, "validation_episodes": 0}
        config = dataclasses.replace(self.config, stages=("supervised",), **changes)
        for name, spec in set_names(OTHER_SOURCES.value).items():
            files.append(self.out / "models" / f"encoder_{name}")
            train(config, open_images(spec), files[-1], named=())
        return load_model("fast", encoders=files)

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
        episodes = min(cell.episodes, models.scale.most_ims_episodes) if method == "ims_f" else None
        changes = {"method": method, "grouping": grouping, "episodes": episodes or cell.episodes}
        settings = dataclasses.replace(config, **changes)
        return Evaluation(settings, model, models.out / "results" / row, model_name, name, label)

    def evaluations(row: str) -> list[Evaluation]:
        if row in FROM_NOTHING:
            return [run(models.from_nothing(row, cell.shots), row, row)]
        if row in ("all_embed", "ims_f"):
            return [run(models.of_all_sources, "sources", row)]
        if row == "pretrained":
            label = "Linear MTL, before meta-training"
            return [run(models.pretrained(), "pretrained", "linear_mtl", label=label)]
        sbmtl = models.sbmtl(cell.shots)
        if row == "ft_last1":
            return [run(sbmtl, "sbmtl", method) for method in ("ft_last1", "transft")]
        labelled = models.on_label_groups(cell.shots, sbmtl)
        return [
            *(run(sbmtl, "sbmtl", method) for method in ("sbmtl", "linear_mtl")),
            *(run(labelled, "by_label", "sbmtl", grouping) for grouping in ("by_label", "random")),
        ]

    for row in ROWS.value:
        # Only the paper's own row and TransFT are quoted with augmentation.
        if row == "sbmtl" or (cell.baselines and (row == "ft_last1" or not cell.augment)):
            evaluate_together(data, evaluations(row))


def main(_: list[str]) -> None:
    scale, out = SCALES[SCALE.value], Path(OUT.value)
    for row in ROWS.value:
        check_choice("--rows", row, _ROWS)
    for spec in (*TARGETS.value, *OTHER_SOURCES.value):
        open_images(spec)  # A wrong path should not wait for the training to end.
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
