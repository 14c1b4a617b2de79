"""`FewShotClassifier`, after scikit-learn's conventions."""

import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from sbmtl_jax.classifier.labeller import Answer, Labeller, Outcome
from sbmtl_jax.classifier.quality import cross_validate
from sbmtl_jax.classifier.support import SupportSet, check_size, for_users
from sbmtl_jax.config import LabelConfig
from sbmtl_jax.data.episodes import fingerprint
from sbmtl_jax.data.images import ImageSource, UnreadableImage
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.runtime import devices, model_file
from sbmtl_jax.runtime.cache import Embedder


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Learns classes from a few labelled images each.

    Images are paths, PIL images or arrays, of any size. Labels are strings or integers.

    Args:
        model: "base", "small", "fast", a model file, or a `Model`.
        transductive: let the images of one `predict` call inform each other.
        seed: fixes the order of the fine-tuning batches.
        precision: "float32", "bfloat16", or "auto" for bfloat16 on accelerators.

    Attributes:
        classes_: the labels, sorted.
        quality_: cross-validated `balanced_accuracy`, each of the `classes`' recall and precision,
            the likely `mislabelled` images, and the `conflicts` of one image in two classes.
        threshold_: the unfamiliarity past which an image is flagged; None with one shot a class.
    """

    def __init__(
        self,
        model: str | os.PathLike | Model = "base",
        transductive: bool = False,
        seed: int = 0,
        precision: str = "float32",
    ) -> None:
        self.model = model
        self.transductive = transductive
        self.seed = seed
        self.precision = precision

    def fit(self, X: Iterable[ImageSource], y: Any, groups: Any = None) -> "FewShotClassifier":
        """`groups` keeps images together, such as one patient's, when the quality is estimated."""
        images = _as_images(X)
        classes, labels = _numbered(y, "y", len(images))
        names = [
            os.fspath(x) if isinstance(x, str | os.PathLike) else f"X[{i}]"
            for i, x in enumerate(images)
        ]
        numbered_groups = None if groups is None else _numbered(groups, "groups", len(images))[1]
        self.fit_set(ImageSet(images, labels, tuple(map(str, classes)), names, numbered_groups))
        self.classes_ = classes
        return self

    def fit_set(self, data: ImageSet) -> "FewShotClassifier":
        """Fits to what `open_images` returns for class folders or a label CSV."""
        LabelConfig(self.seed, self.precision)
        check_size(data)
        model = self.model if isinstance(self.model, Model) else model_file.load_model(self.model)
        precision = devices.resolve_precision(self.precision)
        support = SupportSet(for_users(model, data), data, precision, self.seed)
        self.quality_, self.threshold_ = cross_validate(support)
        self.labeller_ = support.adapt()
        self.classes_ = np.array(data.classes)
        return self

    def predict(self, X: Iterable[ImageSource]) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Iterable[ImageSource]) -> np.ndarray:
        """Returns [images, classes], with the columns in the order of `classes_`."""
        rows = [answer.probabilities for answer in self._answers(X)]
        probabilities = np.array(rows, np.float64).reshape(-1, len(self.classes_))
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def is_unfamiliar(self, X: Iterable[ImageSource]) -> np.ndarray:
        """Flags the images that are unlike anything labelled."""
        return np.array([self.past_threshold(answer) for answer in self._answers(X)], bool)

    def past_threshold(self, answer: Answer) -> bool:
        return self.threshold_ is not None and answer.unfamiliarity > self.threshold_

    def stream(self, X: Iterable[ImageSource], done: Container[int] = ()) -> Iterator[Outcome]:
        """Yields each image's position with its `Answer`, or with why it is unreadable.

        Memory does not grow with the answers. They come in order unless `transductive`.
        """
        return self._labeller.label(_as_images(X), self.transductive, done)

    def save(self, path: str | os.PathLike) -> None:
        """Writes one file, which needs no support image. Pretrained encoders stay outside it."""
        model_file.write_file(Path(path).expanduser(), "classifier", *self._pack())

    @classmethod
    def load(cls, path: str | os.PathLike, parts: Iterable[type] = ()) -> "FewShotClassifier":
        """Runs no code from the file. `parts` are your own classes, if its model has any."""
        classifier = cls()
        classifier._unpack(*model_file.read_file(Path(path).expanduser(), "classifier"), parts)
        return classifier

    def fingerprint(self) -> str:
        """Equal for classifiers that give the same answers."""
        header, tree = self._pack()
        return fingerprint({**header, "quality": None}, model_file.weights_fingerprint(tree))

    def __getstate__(self) -> dict:
        state = dict(self.__dict__)
        if labeller := state.pop("labeller_", None):  # It holds locks and compiled programs.
            state["labeller_"] = (labeller.model, jax.device_get(labeller.state), labeller.columns)
        return state

    def __setstate__(self, state: dict) -> None:
        self.__dict__.update(state)
        if "labeller_" in state:
            self._restore(*state["labeller_"])

    def _restore(self, model: Model, state: dict, columns: np.ndarray) -> None:
        embedder = Embedder(model, devices.resolve_precision(self.precision))
        self.labeller_ = Labeller(model, embedder, state, columns)

    def _pack(self) -> tuple[dict, dict]:
        labeller = self._labeller
        model, weights = model_file.pack_model(labeller.model)
        name = "custom" if isinstance(self.model, Model) else os.fspath(self.model)
        header = {
            "model": model,
            "settings": {**self.get_params(), "model": name, "seed": int(self.seed)},
            "classes": self.classes_.tolist(),
            "quality": self.quality_,
            "threshold": self.threshold_,
        }
        return header, {"weights": weights, "state": labeller.state, "columns": labeller.columns}

    def _unpack(self, header: dict, tree: dict, parts: Iterable[type]) -> None:
        self.set_params(**header["settings"])
        self.classes_ = np.array(header["classes"])
        self.quality_, self.threshold_ = header["quality"], header["threshold"]
        model = model_file.unpack_model(header["model"], tree.get("weights", {}), parts)
        self._restore(model, tree["state"], tree["columns"])

    @property
    def _labeller(self) -> Labeller:
        if not hasattr(self, "labeller_"):
            raise NotFittedError("This FewShotClassifier is not fitted; call fit or load first.")
        return self.labeller_

    def _answers(self, X: Iterable[ImageSource]) -> list[Answer]:
        answers = {}
        for position, outcome in self.stream(X):
            if isinstance(outcome, UnreadableImage):
                raise outcome.named(f"X[{position}]")
            answers[position] = outcome
        return [answers[position] for position in range(len(answers))]


def _as_images(X: Any) -> list[ImageSource]:
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        if X.ndim == 2:
            raise InputError("X is a table or one grey image; give [images, height, width].")
        single = X.ndim == 3 and X.shape[-1] <= 4
    else:
        single = isinstance(X, str | bytes | os.PathLike) or not isinstance(X, Iterable)
    if single:
        raise InputError("X must be a list of images or of their paths; for one image, give [X].")
    return list(X)


def _numbered(values: Any, name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted distinct values, and each value's index among them."""
    items = [x.item() if isinstance(x, np.generic) else x for x in values]
    if len(items) != count or not count:
        raise InputError(f"X has {count} images and {name} has {len(items)} values; give one each.")
    whole = all(isinstance(x, int) or (isinstance(x, float) and x.is_integer()) for x in items)
    if not whole and not all(isinstance(x, str) for x in items):
        raise InputError(f"{name} must be all strings or all integers, with none missing.")
    distinct, indices = np.unique(items, return_inverse=True)
    return distinct, indices.astype(np.int32)
