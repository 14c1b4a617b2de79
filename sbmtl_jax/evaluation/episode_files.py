"""episodes.csv, a row for each image of each episode, and logits.npz beside it."""

import collections
import csv
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sbmtl_jax import outputs
from sbmtl_jax.config import MOST_EPISODES, EpisodeConfig
from sbmtl_jax.data.episodes import Episode
from sbmtl_jax.data.labels.tables import Row, Table, column_key, read_table
from sbmtl_jax.data.sets import ImageSet, spelling
from sbmtl_jax.errors import InputError
from sbmtl_jax.outputs import as_text

COLUMNS = ("episode", "role", "image", "label", "predicted", "confidence")
_ROLES = ("support", "query")


def write_episodes(
    path: Path, data: ImageSet, episodes: Sequence[Episode], lines: Sequence[dict]
) -> None:
    """The queries of `lines` are in the order of those of `episodes`."""
    names, classes = [as_text(name, "./") for name in data.names], list(map(as_text, data.classes))
    with (
        outputs.output(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for index, (episode, line) in enumerate(zip(episodes, lines, strict=True)):
            labels = [classes[c] for c in episode.classes]
            for image, label in zip(episode.support, episode.support_labels, strict=True):
                writer.writerow((index, "support", names[image], labels[label], "", ""))
            columns = (episode.queries, episode.query_labels, line["predicted"], line["confidence"])
            for image, label, guess, confidence in zip(*columns, strict=True):
                cells = (names[image], labels[label], labels[guess], confidence)
                writer.writerow((index, "query", *cells))


def write_logits(
    path: Path, data: ImageSet, episodes: Sequence[Episode], lines: Sequence[dict]
) -> None:
    ways = max(len(episode.classes) for episode in episodes)
    logits = [
        np.pad(x, ((0, 0), (0, ways - x.shape[1])), constant_values=-np.inf)
        for x in (np.array(line["logits"], np.float32) for line in lines)
    ]
    classes = [
        [data.classes[c] for c in e.classes] + [""] * (ways - e.shape.ways) for e in episodes
    ]
    numbers = np.arange(len(episodes)).repeat([len(x) for x in logits])
    with outputs.output(path) as temporary, temporary.open("wb") as file:
        np.savez(file, logits=np.concatenate(logits), episode=numbers, classes=np.array(classes))


def read_episodes(path: Path, data: ImageSet) -> list[Episode]:
    """In the order of the file. The labels are those of `data`, and any in the file must agree."""
    if not path.is_file():
        raise InputError(f"There is no file {path}; give --episodes_from an episodes.csv.")
    table = read_table(path, COLUMNS)
    places = {column_key(name): place for place, name in enumerate(table.header)}
    if missing := [name for name in COLUMNS[:3] if name not in places]:
        raise InputError(f"{path} has no column {missing[0]}; it needs episode, role and image.")
    images = {_key(name): index for index, name in enumerate(data.names)}
    listed: dict[str, dict[str, dict[int, Row]]] = collections.defaultdict(
        lambda: {role: {} for role in _ROLES}
    )
    for row in table.rows:
        episode, role, name = (row.cells[places[column]] for column in COLUMNS[:3])
        if role.lower() not in _ROLES:
            raise table.error(row, f"the role is {role!r}; use support or query")
        if (image := images.get(_key(name))) is None:
            raise table.error(row, f"--data has no image {name!r}; name it as {data.names[0]!r} is")
        if any(image in rows for rows in listed[episode].values()):
            raise table.error(row, f"episode {episode} already has {name!r}; list it once")
        label, true = row.cells[places["label"]] if "label" in places else "", data.labels[image]
        if label and not _same_label(label, data.classes[true]):
            raise table.error(
                row, f"--data labels {name!r} as {data.classes[true]!r}; mend or clear the label"
            )
        listed[episode][role.lower()][image] = row
    if len(listed) > MOST_EPISODES:
        raise InputError(f"{path} has {len(listed):,} episodes; the limit is {MOST_EPISODES:,}.")
    return [_episode(table, data, name, **roles) for name, roles in listed.items()]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().replace("\\", "/").removeprefix("./")


def _same_label(listed: str, true: str) -> bool:
    """A spreadsheet drops leading zeros, and may drop the quote that kept a cell text."""
    return listed == true or len({spelling(x.lstrip("'0")) for x in (listed, true)}) == 1


def _episode(
    table: Table, data: ImageSet, name: str, support: dict[int, Row], query: dict[int, Row]
) -> Episode:
    columns = {c: i for i, c in enumerate(dict.fromkeys(data.labels[list(support)].tolist()))}
    if len(columns) < 2 or not query:
        raise InputError(
            f"Episode {name} of {table.path} needs a query, and support images of two classes; "
            "add or remove its rows."
        )
    for image, row in query.items():
        if data.labels[image] not in columns:
            raise table.error(row, f"episode {name} has no support image of this class; add one")

    def labelled(rows: dict[int, Row]) -> tuple[np.ndarray, np.ndarray]:
        return np.array(list(rows)), np.array([columns[data.labels[i]] for i in rows], np.int32)

    return Episode(np.array(list(columns)), *labelled(support), *labelled(query))


def describe(episodes: Sequence[Episode]) -> tuple[EpisodeConfig, bool]:
    """The ways and shots that they span, and whether their queries are balanced."""
    ways = [len(episode.classes) for episode in episodes]
    shots = np.concatenate([np.bincount(episode.support_labels) for episode in episodes])
    queries = np.concatenate([np.bincount(e.query_labels, None, e.shape.ways) for e in episodes])
    spans = (min(ways), max(ways)), (int(shots.min()), int(shots.max()))
    return EpisodeConfig(*spans, max(1, round(queries.mean()))), not np.ptp(queries)
