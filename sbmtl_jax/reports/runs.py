"""Finding results files, and naming the runs that they describe."""

import dataclasses
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from sbmtl_jax.config import RESULTS_FORMAT
from sbmtl_jax.data.labels.folders import find_files
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.registry import METHODS
from sbmtl_jax.reports import published

METHOD_NAMES = {name: method.title for name, method in METHODS.items()}
_GROUPING_NAMES = {"by_label": "groups by label", "random": "random groups"}

_log = logging.getLogger(__name__)

# A mean and the half-width of its 95% interval.
Estimate = tuple[float, float]


class Span(NamedTuple):
    """The ways or the shots of a run."""

    fewest: int
    most: int

    @classmethod
    def of(cls, count: int | str) -> "Span":
        numbers = str(count).split("-")
        return cls(int(numbers[0]), int(numbers[-1]))

    def __str__(self) -> str:
        return "-".join(map(str, dict.fromkeys(self)))


class Setting(NamedTuple):
    """What runs must share for their accuracies to be compared."""

    data: str
    ways: Span
    shots: Span
    query_mix: str

    @property
    def task(self) -> str:
        mix = "" if self.query_mix == "balanced" else f", {self.query_mix} queries"
        return f"{self.ways}-way {self.shots}-shot{mix}"

    def __str__(self) -> str:
        return f"{self.data} {self.task.removeprefix(f'{published.WAYS}-way ')}"


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One evaluation, as the tables need it.

    Attributes:
        source: its results file.
        name: the method or model, and each setting that makes it another method.
        renamed: whether its author chose the name.
        details: the settings that are left, to tell apart two runs of one name.
        measures: accuracy in percent, and psi0 and psi1 times 100 where they are defined.
    """

    source: Path
    name: str
    renamed: bool
    details: tuple[str, ...]
    method: str | None
    augment: bool
    grouping: str
    reads_query_labels: bool
    reads_other_queries: bool
    setting: Setting
    benchmark: str | None
    classes: int
    images: int
    image_size: int
    encoder: str
    pretrained: bool
    measures: dict[str, Estimate]
    episode_accuracies: tuple[float, ...]
    episodes_fingerprint: str
    seconds_per_episode: float | None
    device: str

    @property
    def episodes(self) -> int:
        return len(self.episode_accuracies)


def reads_query_labels(results: dict) -> bool:
    return bool(results["reads_query_labels"]) or results["config"]["grouping"] == "by_label"


def run_name(results: dict) -> str:
    config = results["config"]
    name = results.get("label") or METHOD_NAMES.get(config["method"], config["method"])
    name = str(name or config["model"])
    if config["augment"] and "(Aug)" not in name:
        name += " (Aug)"
    qualifiers = [
        _GROUPING_NAMES.get(config["grouping"]),
        results["model"]["trained_on_label_groups"] and "trained on label groups",
        not config["transductive"] and "inductive",
        config["queries"] != published.QUERIES and f"queries={config['queries']}",
        config["inner_epochs"] is not None and f"inner_epochs={config['inner_epochs']}",
        config["clean_copies"] != 1 and f"clean_copies={config['clean_copies']}",
    ]
    return ", ".join([name, *(text for text in qualifiers if text and text not in name)])


def parse_results(results: dict, source: Path = Path()) -> Run:
    config, data, model = results["config"], results["data"], results["model"]
    measures = {"accuracy": (float(results["accuracy"]), float(results["ci95"]))}
    for psi in ("psi0", "psi1"):
        if results[psi] is not None:
            measures[psi] = (100 * float(results[psi]), 100 * float(results[f"{psi}_ci95"] or 0))
    accuracies = tuple(map(float, results["episode_accuracies"]))
    seconds, mix = results["seconds_per_episode"], str(config["query_mix"])
    settings = ("seed", "augmentation", "precision")
    return Run(
        source=source,
        name=run_name(results),
        renamed=bool(results.get("label")),
        details=(
            *(f"{key}={'default' if config[key] is None else config[key]}" for key in settings),
            f"episodes={len(accuracies)}",
            f"images={data['images']}",
            f"model={config['model']}",
            f"data={config['data']}",
            *(f"{key}={config.get(key)}" for key in ("window", "bands")),
            f"weights={results['fingerprints'].get('model')}",
        ),
        method=config["method"],
        augment=bool(config["augment"]),
        grouping=str(config["grouping"]),
        reads_query_labels=reads_query_labels(results),
        reads_other_queries=bool(model.get("reads_other_queries", config["transductive"])),
        setting=Setting(
            str(published.TARGETS.get(data["benchmark"], data["name"])),
            Span.of(config["ways"]),
            Span.of(config["shots"]),
            f"dirichlet({config['dirichlet_alpha']:g})" if mix == "dirichlet" else mix,
        ),
        benchmark=data["benchmark"],
        classes=len(data["classes"]),
        images=int(data["images"]),
        image_size=int(config["image_size"]),
        encoder=" + ".join(dict.fromkeys(model["encoders"])),
        pretrained=bool(model["pretrained"]),
        measures=measures,
        episode_accuracies=accuracies,
        episodes_fingerprint=str(results["fingerprints"]["episodes"] or ""),
        seconds_per_episode=None if seconds is None else float(seconds),
        device=str(results["device"]),
    )


def _read(path: Path, expected: bool) -> Run | None:
    """Returns None for JSON of another kind, unless results were `expected` there."""
    damaged = f"{path} is not a whole results file; evaluate again, or remove it."
    try:
        results: Any = json.loads(path.read_bytes())
    except (RecursionError, ValueError):
        if expected:
            raise InputError(damaged) from None
        _log.warning("Skipping %s, which is not valid JSON.", path)
        return None
    if isinstance(results, dict) and results.get("kind") == "classifier":
        return None  # A saved classifier's test has no episodes.
    if not isinstance(results, dict) or "episode_accuracies" not in results:
        if expected:
            raise InputError(damaged)
        return None
    if results.get("format") != RESULTS_FORMAT:
        raise InputError(
            f"{path} has results format {results.get('format')} and not {RESULTS_FORMAT}; "
            "report it with the version of sbmtl that wrote it."
        )
    try:
        return parse_results(results, path)
    except (KeyError, TypeError, ValueError):
        raise InputError(damaged) from None


def find_runs(folders: Iterable[str | os.PathLike]) -> list[Run]:
    """Reads the results at any depth under `folders`, each file once. A file stands for itself."""
    runs: dict[Path, Run] = {}
    for folder in (Path(folder).expanduser() for folder in folders):
        if not folder.exists():
            raise InputError(f"There is no folder {folder}; give the --out of sbmtl evaluate.")
        paths = [folder] if folder.is_file() else sorted(find_files(folder, ".json"))
        found = [
            run
            for path in paths
            if (run := _read(path, expected=path == folder or path.name == "results.json"))
        ]
        if not found:
            raise InputError(f"{folder} holds no results; give the --out of sbmtl evaluate.")
        for run in found:
            runs.setdefault(run.source.resolve(), run)
    if not runs:
        raise InputError("No folder was given; name one or more that sbmtl evaluate wrote.")
    return list(runs.values())
