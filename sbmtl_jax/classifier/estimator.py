"""`FewShotClassifier`, after scikit-learn's conventions."""

import dataclasses
import itertools
import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from sbmtl_jax.classifier.inputs import as_images, numbered
from sbmtl_jax.classifier.labeller import Answer, Labeller, Outcome
from sbmtl_jax.classifier.quality import cross_validate, with_shareable_names
from sbmtl_jax.classifier.support import SupportSet, check_size, for_users
from sbmtl_jax.config import MOST_SUPPORT_IMAGES, SHIPPED_MODELS, LabelConfig
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.images.loading import ImageSource, UnreadableImage
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import fingerprint, shareable
from sbmtl_jax.forks import refuse_forked_worker
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.runtime import code, devices, model_file
from sbmtl_jax.runtime.cache import Embedder


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Learns classes from a few labelled images each.

    Images are paths, PIL images, arrays or tensors, of any size. Labels are strings or integers.

    Args:
        model: "base", "small", "fast", a model file, or a `Model`.
        transductive: let the images of one `predict` call inform each other.
        seed: fixes the order of the fine-tuning batches.
        precision: "float32", "bfloat16", or "auto" for bfloat16 on accelerators.
        window: for images of more than 8 bits, the (low, high) values that become black and white,
            or "each" to scale every image alone. If None, `fit` chooses one from its images.
        bands: for many-band images, one band or those for red, green and blue, counted from 1.

    Attributes:
        classes_: the labels, sorted.
        quality_: cross-validated `balanced_accuracy`, each of the `classes`' recall and precision,
            the likely `mislabelled` images, the `conflicts` of one image in two classes, and the
            sets of `near_copies`.
        threshold_: the unfamiliarity past which an image is flagged; None with one shot a class.
        levels_: the `window` and `bands` that it was fitted with.
    """

    def __init__(
        self,
        model: str | os.PathLike | Model = "base",
        transductive: bool = False,
        seed: int = 0,
        precision: str = "float32",
        window: tuple[float, float] | str | None = None,
        bands: tuple[int, ...] | None = None,
    ) -> None:
        self.model = model
        self.transductive = transductive
        self.seed = seed
        self.precision = precision
        self.window = window
        self.bands = bands

    def fit(self, X: Iterable[ImageSource], y: Any, groups: Any = None) -> "FewShotClassifier":
        """`groups` keeps images together, such as one patient's, when the quality is estimated."""
        images = list(itertools.islice(as_images(X), 2 * MOST_SUPPORT_IMAGES))
        if len(images) == 2 * MOST_SUPPORT_IMAGES:  # It may have no end.
            raise InputError(
                f"X has more images than the limit of {MOST_SUPPORT_IMAGES:,}; use fewer."
            )
        classes, labels = numbered(y, "y", len(images))
        numbered_groups = None if groups is None else numbered(groups, "groups", len(images))[1]
        names = tuple(map(str, classes))
        self.fit_set(ImageSet(images, labels, names, _names(images), numbered_groups))
        self.classes_ = classes
        self.grey_arrays_ = all(getattr(image, "ndim", None) == 2 for image in images)
        return self

    def fit_set(self, data: ImageSet) -> "FewShotClassifier":
        """Fits to what `open_labelled` returns for class folders or a label file."""
        refuse_forked_worker()
        LabelConfig(self.seed, self.precision)
        check_size(data)
        data = dataclasses.replace(data, levels=self._levels(data.levels))
        model = self.model if isinstance(self.model, Model) else model_file.load_model(self.model)
        precision = devices.resolve_precision(self.precision)
        support = SupportSet(for_users(model, data), data, precision, self.seed)
        self.quality_, self.threshold_ = cross_validate(support)
        self.labeller_ = support.adapt()
        self.classes_ = np.array(data.classes)
        self.levels_, self.grey_arrays_ = support.data.levels, False
        self.model_name_ = "custom" if isinstance(self.model, Model) else shareable(self.model)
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

        Unless `transductive`, they come in order and X is read only a little ahead.
        """
        labeller, shape = self._labeller, tuple(getattr(X, "shape", ()))
        refuse_forked_worker()
        channels = len(shape) == 3 and (shape[0] in (3, 4) or self.query_levels.bands is not None)
        images = as_images(X, one_image=channels and not self.grey_arrays_)
        return labeller.label(images, self.query_levels, self.transductive, done)

    @property
    def query_levels(self) -> Levels:
        """Those of the fit. Where it needed none, `window` and `bands` may be set later."""
        return self._levels(self.levels_)

    @property
    def can_expect_accuracy(self) -> bool:
        """Whether its mean confidence on new images is an estimate of its accuracy on them."""
        tested = self.quality_["balanced_accuracy"] is not None
        return tested and self._labeller.model.pipeline.head.calibrated

    def save(self, path: str | os.PathLike) -> None:
        """Writes one file, which needs no support image. The hub's encoders stay outside it."""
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
        weights = model_file.weights_fingerprint(tree)
        return fingerprint({**header, "quality": None}, weights, code.of_built_in_parts())

    def __getstate__(self) -> dict:
        state = dict(self.__dict__)
        if labeller := state.pop("labeller_", None):  # It holds locks and compiled programs.
            state["labeller_"] = (labeller.model, jax.device_get(labeller.arrays))
        return state

    def __setstate__(self, state: dict) -> None:
        self.__dict__.update(state)
        if "labeller_" in state:
            self._restore(*state["labeller_"])

    def _levels(self, settled: Levels) -> Levels:
        asked = Levels.parse(self.window, self.bands)
        return Levels(settled.window or asked.window, settled.bands or asked.bands)

    def _restore(self, model: Model, arrays: dict) -> None:
        embedder = Embedder(model, devices.resolve_precision(self.precision))
        self.labeller_ = Labeller(model, embedder, **arrays)

    def _pack(self) -> tuple[dict, dict]:
        labeller = self._labeller
        model, weights = model_file.pack_model(labeller.model)
        asked = dataclasses.asdict(Levels.parse(self.window, self.bands))
        header = {
            "model": model,
            "settings": {
                **self.get_params(),
                **asked,
                "model": self.model_name_,
                "seed": int(self.seed),
            },
            "classes": self.classes_.tolist(),
            "quality": with_shareable_names(self.quality_),
            "threshold": self.threshold_,
            "levels": dataclasses.asdict(self.levels_),
            "grey_arrays": self.grey_arrays_,
        }
        return header, {"weights": weights, **labeller.arrays}

    def _unpack(self, header: dict, tree: dict, parts: Iterable[type]) -> None:
        model = model_file.unpack_model(header["model"], tree.pop("weights", {}), parts)
        name = header["settings"]["model"]
        # So that a clone can be fitted where the model's own file is not.
        self.set_params(
            **{**header["settings"], "model": name if name in SHIPPED_MODELS else model}
        )
        self.model_name_, self.classes_ = shareable(name), np.array(header["classes"])
        self.quality_, self.threshold_ = (
            {"near_copies": [], **header["quality"]},
            header["threshold"],
        )
        self.levels_ = Levels.parse(**header.get("levels", {}))
        self.grey_arrays_ = header.get("grey_arrays", False)
        self._restore(model, tree)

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


def _names(images: list[ImageSource]) -> list[str]:
    return [
        os.fspath(x) if isinstance(x, str | os.PathLike) else f"X[{i}]"
        for i, x in enumerate(images)
    ]
