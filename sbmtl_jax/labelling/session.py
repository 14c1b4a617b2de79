"""One sitting at a folder. Two threads read its images and learn, while a person labels."""

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from sbmtl_jax.classifier.estimator import FewShotClassifier
from sbmtl_jax.config import MOST_CLASSES
from sbmtl_jax.errors import InputError
from sbmtl_jax.labelling.catalogue import Catalogue
from sbmtl_jax.labelling.folder_map import FolderMap
from sbmtl_jax.labelling.guesses import Guesser, Guesses
from sbmtl_jax.labelling.ledger import Changes, Ledger, Mark, class_name
from sbmtl_jax.labelling.standing import Standing
from sbmtl_jax.labelling.watching import list_images, read_files, unread

# While images are read, the map is drawn at this many, and whenever they have doubled.
_FIRST_MAP = 32
_SECONDS_BETWEEN_LISTINGS, _IDLE_PER_LISTING = 3, 20


class Session:
    """Any thread may call it.

    Attributes:
        history: (labels, expected share of errors), after each round of learning.
        problems: by thread, why its last round failed.
    """

    def __init__(self, folder: Path, out: Path, classifier: FewShotClassifier) -> None:
        self.folder, self.classifier, self.ledger = folder.resolve(), classifier, Ledger(out)
        self.files = list_images(self.folder, out)
        if self.ledger.marks and not self.ledger.marks.keys() & self.files.keys():
            raise InputError(f"{out} holds the labels of other images; choose another --out.")
        self.catalogue = Catalogue.for_images(classifier, [x.path for x in self.files.values()])
        self.history: list[tuple[int, float]] = []
        self.problems: dict[str, str] = {}
        self._guesser = Guesser(self.catalogue, classifier.seed)
        self._names: dict[int, list[str]] = {}
        self._places: dict[str, int] = {}
        self._map: FolderMap | None = None
        self._guesses: Guesses | None = None
        self._learned_from: tuple | None = None
        self._undoable: dict[str, list[tuple[Changes, Changes]]] = collections.defaultdict(list)
        self._lock, self._learning = threading.RLock(), threading.Lock()
        self._changed, self._closing = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        work = (self._keep_reading, self._keep_learning)
        threads = [threading.Thread(target=x, daemon=True) for x in work]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._closing.set()
            self._changed.set()
            for thread in threads:
                thread.join()

    def standing(self) -> Standing | None:
        """None until the first images are read."""
        with self._lock:
            if self._map is None:
                return None
            present = np.zeros(len(self.catalogue), bool)
            present[list(self._names)] = True
            count, marks = len(self._map), {}
            for name, mark in self.ledger.marks.items():
                row = self.files[name].row if name in self.files else None
                if row is not None and row < count:
                    marks[row] = mark
            return Standing(self._map, present[:count], marks, self._guesses)

    def classes(self) -> list[str]:
        """In an order that holds for the sitting, so that each keeps its key."""
        with self._lock:
            names = dict.fromkeys(x.label for x in self.ledger.marks.values() if x.label)
            return sorted(names, key=lambda name: self._places.setdefault(name, len(self._places)))

    def path(self, row: int) -> Path:
        with self._lock:
            return self.files[self._names_of(row)[0]].path

    def is_behind(self, standing: Standing) -> bool:
        """Whether the guesses have yet to learn from something."""
        return self._learned_from != (standing.labels, len(standing.folder))

    def mark(self, labels: dict[int, str | None], audit: bool, tab: str) -> None:
        """Saves labels for rows. "" skips an image, and None takes its mark away."""
        with self._editing():
            classes, changes = self.classes(), Changes()
            spelt = {}
            for label in filter(None, dict.fromkeys(labels.values())):
                spelt[label] = class_name(label, classes)
                classes.append(spelt[label])
            if len(set(classes)) > MOST_CLASSES:
                raise InputError(f"The limit is {MOST_CLASSES:,} classes; merge some.")
            for row, typed in labels.items():
                for name in self._names_of(row):
                    # An audit would flatter the guesses if its corrected labels left it.
                    how = self.ledger.marks.get(name, Mark("", audit)).audit
                    changes[name] = None if typed is None else Mark(spelt.get(typed, ""), how)
            self._undoable[tab].append((changes, self.ledger.change(changes)))

    def rename(self, old: str, typed: str, tab: str) -> str:
        """To another class's name, it merges the two. Returns the name as it is kept."""
        with self._editing():
            new = class_name(typed, (name for name in self.classes() if name != old))
            marks = self.ledger.marks.items()
            changes: Changes = {name: x._replace(label=new) for name, x in marks if x.label == old}
            if not (old and changes):
                raise InputError(f"There is no class {old!r} now.")
            self._undoable[tab].append((changes, self.ledger.change(changes)))
            self._places.setdefault(new, self._places[old])
            return new

    def undo(self, tab: str) -> list[int]:
        """Takes back this tab's last action, but not what another did since. Returns the rows."""
        with self._editing():
            if not self._undoable[tab]:
                raise InputError("There is nothing to undo.")
            made, before = self._undoable[tab][-1]
            names = [name for name in made if self.ledger.marks.get(name) == made[name]]
            self.ledger.change({name: before[name] for name in names})
            self._undoable[tab].pop()
            rows = (self.files[name].row for name in names if name in self.files)
            return [row for row in dict.fromkeys(rows) if row is not None]

    def read(self) -> None:
        """Reads every file that is waiting."""
        names = unread(self.files, self.ledger.marks)
        found = read_files(self.catalogue, [self.files[name] for name in names])
        for name, file in zip(names, found, strict=True):
            if self._closing.is_set():
                return
            with self._lock:
                self.files[name] = file
                if file.row is not None:
                    self._names.setdefault(file.row, []).append(name)
            if len(self.catalogue) >= max(_FIRST_MAP, 2 * len(self._map or ())):
                self._draw_map()
        if len(self.catalogue) > len(self._map or ()):
            self._draw_map()
        with self._editing():
            self.ledger.set_absent(set(filter(self._is_absent, self.ledger.marks)))

    def list_again(self) -> None:
        listed, names = list_images(self.folder, self.ledger.path), collections.defaultdict(list)
        for name, file in listed.items():
            if (known := self.files.get(name)) and known.stamp == file.stamp:
                listed[name] = known
                if known.row is not None:
                    names[known.row].append(name)
        with self._lock:
            self.files, self._names = listed, dict(names)

    def learn(self) -> Standing | None:
        """Brings the guesses up to date, and returns the standing that they are of."""
        with self._learning:
            with self._lock:
                if not (standing := self.standing()) or not self.is_behind(standing):
                    return standing
                labels, count = standing.labels, len(standing.folder)
                paths = {row: self.path(row) for row in labels}
            guesses = self._guesser(labels, paths, count)
            with self._lock:
                self._guesses, self._learned_from = guesses, (labels, count)
            standing = Standing(standing.folder, standing.present, standing.marks, guesses)
            if (errors := standing.expected_errors()) is not None:
                earlier = [point for point in self.history if point[0] < len(labels)]
                self.history = [*earlier, (len(labels), errors / int(standing.present.sum()))]
            return standing

    def _draw_map(self) -> None:
        self._map = FolderMap(self.catalogue)
        self._changed.set()

    def _is_absent(self, name: str) -> bool:
        if name in self.files:
            return bool(self.files[name].problem)
        return not (self.ledger.path.parent / name).exists()

    def _names_of(self, row: int) -> list[str]:
        if row not in self._names:
            raise InputError("That image has changed or is gone.")
        return self._names[row]

    @contextlib.contextmanager
    def _editing(self) -> Iterator[None]:
        with self._lock:
            self.ledger.refresh()
            yield
        self._changed.set()

    def _keep_reading(self) -> None:
        pause: float = _SECONDS_BETWEEN_LISTINGS
        self._try("reading", self.read)
        while not self._closing.wait(pause):
            start = time.monotonic()
            self._try("listing", self.list_again)
            pause = max(_SECONDS_BETWEEN_LISTINGS, _IDLE_PER_LISTING * (time.monotonic() - start))
            self._try("reading", self.read)

    def _keep_learning(self) -> None:
        while self._changed.wait() and not self._closing.is_set():
            self._changed.clear()
            self._try("learning", self.learn)

    def _try(self, name: str, work: Callable[[], object]) -> None:
        """A file may vanish at any time, and the next round may do better."""
        try:
            work()
        except Exception as error:
            if self.problems.get(name) != str(error):
                expected = isinstance(error, InputError | OSError)
                logging.getLogger(__name__).warning("%s", error, exc_info=not expected)
            self.problems[name] = str(error)
        else:
            self.problems.pop(name, None)
