"""`FewShotClassifier`, after scikit-learn's conventions."""

import dataclasses
import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from sbmtl_jax.classifier.answer import Answer
from sbmtl_jax.classifier.examples import Examples
from sbmtl_jax.classifier.inputs import as_images, joined_classes, labelled_set
from sbmtl_jax.classifier.labeller import Labeller, Outcome
from sbmtl_jax.classifier.quality import learn, with_shareable_names
from sbmtl_jax.classifier.support import SupportSet, check_size, for_folders
from sbmtl_jax.config import SHIPPED_MODELS, LabelConfig
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.images.loading import ImageSource, UnreadableImage
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import fingerprint, shareable
from sbmtl_jax.forks import refuse_forked_worker
from sbmtl_jax.method import edits
from sbmtl_jax.method.embeddings import without
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.method.registry import find_method
from sbmtl_jax.runtime import code, devices, model_file
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.runtime.descriptions import weights_fingerprint
from sbmtl_jax.runtime.encoders import Sources, with_encoders
from sbmtl_jax.types import FRAMES


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Learns classes from a few labelled images each.

    Images are paths, PIL images, arrays or tensors, of any size. Labels are strings or integers.

    Args:
        model: "base", "large", "small", "fast", a model file, or a `Model`.
        transductive: let the images of one `predict` call inform each other.
        seed: fixes the order of the fine-tuning batches.
        precision: "float32", "bfloat16", or "auto" for the fastest here. A fit keeps its own.
        window: for images of more than 8 bits, the (low, high) values that become black and white,
            or "each" to scale every image alone. If None, `fit` chooses one from its images.
        bands: for many-band images, one band or those for red, green and blue, counted from 1.
        encoders: hub names, folders or safetensors files, in place of the model's own.
        method: such as "simpleshot" or "logistic", to run on the encoders in place of the model.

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
        precision: str = "auto",
        window: tuple[float, float] | str | None = None,
        bands: tuple[int, ...] | None = None,
        encoders: Sources | None = None,
        method: str | None = None,
    ) -> None:
        self.model = model
        self.transductive = transductive
        self.seed = seed
        self.precision = precision
        self.window = window
        self.bands = bands
        self.encoders = encoders
        self.method = method

    def fit(self, X: Iterable[ImageSource], y: Any, groups: Any = None) -> "FewShotClassifier":
        """`groups` keeps images together, such as one patient's, when the quality is estimated."""
        data, classes = labelled_set(X, y, groups)
        self.fit_set(data)
        self.classes_ = classes
        self.grey_arrays_ = all(getattr(image, "ndim", None) == 2 for image in data.images)
        return self

    def fit_set(self, data: ImageSet) -> "FewShotClassifier":
        """Fits to what `open_labelled` returns for class folders or a label file."""
        refuse_forked_worker()
        LabelConfig(self.seed, self.precision)
        check_size(None, data.classes, len(data))
        data = dataclasses.replace(data, levels=self._levels(data.levels))
        model = for_folders(self.chosen_model())
        check_size(model, data.classes, len(data))
        frames = Frames(data, model.pipeline.frame_size)
        embedder = Embedder(model)
        self._learn(model, embedder, Examples.of(frames, embedder), np.array(data.classes))
        self.levels_, self.grey_arrays_ = frames.data.levels, False
        self.model_name_ = self._name_of_model()
        return self

    def partial_fit(
        self, X: Iterable[ImageSource], y: Any, groups: Any = None
    ) -> "FewShotClassifier":
        """Adds images, of old classes or new. It equals `fit` on all, under the first window."""
        if not hasattr(self, "labeller_"):
            return self.fit(X, y, groups)
        return self.add_set(*labelled_set(X, y, groups))

    def add_set(self, data: ImageSet, classes: np.ndarray | None = None) -> "FewShotClassifier":
        """`partial_fit`, for an `ImageSet`. `classes` are its classes, if they are not text."""
        refuse_forked_worker()
        model, embedder = self._labeller.model, self._labeller.embedder
        if (earlier := self.examples_) is None:
            raise InputError(
                "This classifier was saved without its examples, so none can be added; fit it "
                "again on all the images."
            )
        if classes is None:
            known = {str(label): label for label in self.classes_.tolist()}
            typed = set(data.classes) <= set(known)
            classes = np.array([known[name] for name in data.classes] if typed else data.classes)
        every, old_places, new_places = joined_classes(self.classes_, classes)
        check_size(model, tuple(map(str, every)), len(earlier.labels) + len(data))
        if empty := set(range(len(every))) - {*old_places, *new_places[data.labels]}:
            raise InputError(f"The class {str(every[min(empty)])!r} has no labelled image.")
        data = dataclasses.replace(data, labels=new_places[data.labels], levels=self.query_levels)
        frames = Frames(data, model.pipeline.frame_size)
        earlier = earlier._replace(labels=old_places[earlier.labels])
        later = Examples.of(frames, embedder, len(earlier.labels))
        self._learn(model, embedder, earlier.followed_by(later), every)
        self.levels_ = frames.data.levels
        return self

    def transform(self, X: Iterable[ImageSource]) -> np.ndarray:
        """Returns [images, features]: each encoder's final features, side by side."""
        return self._labeller.features(self._queries(X), self.query_levels)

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
        return self._labeller.label(self._queries(X), self.query_levels, self.transductive, done)

    @property
    def query_levels(self) -> Levels:
        """Those of the fit. Where it needed none, `window` and `bands` may be set later."""
        return self._levels(self.levels_)

    @property
    def can_expect_accuracy(self) -> bool:
        """Whether its mean confidence on new images is an estimate of its accuracy on them."""
        tested = self.quality_["balanced_accuracy"] is not None
        return tested and self._labeller.model.pipeline.head.calibrated

    def save(self, path: str | os.PathLike, examples: bool = True) -> None:
        """Writes one file, which needs no support image. The hub's encoders stay outside it.

        Args:
            examples: keep what `partial_fit` needs: each labelled image's name, features and a grey
                thumbnail of 32 px.
        """
        header, tree = self._pack()
        if examples and self.examples_ is not None:
            features = without(self.examples_.embedding, FRAMES)  # A file is for sharing.
            tree["examples"] = self.examples_._replace(embedding=features)._asdict()
            header["names"] = [shareable(name, parts=2) for name in tree["examples"].pop("names")]
        model_file.write_file(Path(path).expanduser(), "classifier", header, tree)

    @classmethod
    def load(cls, path: str | os.PathLike, parts: Iterable[type] = ()) -> "FewShotClassifier":
        """Runs no code from the file. `parts` are your own classes, if its model has any."""
        classifier = cls()
        classifier._unpack(*model_file.read_file(Path(path).expanduser(), "classifier"), parts)
        return classifier

    def fingerprint(self) -> str:
        """Equal for classifiers that give the same answers."""
        header, tree = self._pack()
        weights = weights_fingerprint(tree)
        return fingerprint({**header, "quality": None}, weights, code.of_built_in_parts())

    def __getstate__(self) -> dict:
        state = dict(self.__dict__)
        if labeller := state.pop("labeller_", None):  # It holds locks and compiled programs.
            state["labeller_"] = (labeller.model, jax.device_get(labeller.arrays))
        return state

    def __setstate__(self, state: dict) -> None:
        self.__dict__.update(state)
        if "labeller_" in state:
            model, arrays = state["labeller_"]
            self.labeller_ = Labeller.from_arrays(model, arrays)

    def _levels(self, settled: Levels) -> Levels:
        asked = Levels.parse(self.window, self.bands)
        return Levels(settled.window or asked.window, settled.bands or asked.bands)

    def _queries(self, X: Iterable[ImageSource]) -> Iterable[ImageSource]:
        refuse_forked_worker()
        shape = tuple(getattr(X, "shape", ()))
        channels = len(shape) == 3 and (shape[0] in (3, 4) or self.query_levels.bands is not None)
        return as_images(X, one_image=channels and not self.grey_arrays_)

    def chosen_model(self) -> Model:
        """What the settings come to."""
        method = find_method(self.method) if self.method else None
        if method and method.transductive:
            raise InputError(
                f"--method={self.method} is only for sbmtl evaluate, since it needs a batch of "
                "queries; drop it, and add --transductive."
            )
        if not isinstance(self.model, Model):
            model = model_file.load_model(self.model, encoders=self.encoders)
        else:
            model = with_encoders(self.model, self.encoders) if self.encoders else self.model
        pipeline = method.arrange(model.pipeline) if method else model.pipeline
        precision = devices.resolve_precision(self.precision)
        return model._replace(pipeline=edits.with_precision(pipeline, precision))

    def _name_of_model(self) -> str:
        name = "custom" if isinstance(self.model, Model) else shareable(self.model)
        if not (self.method or self.encoders):
            return name
        titles = (shareable(encoder.title) for encoder in self._labeller.model.pipeline.encoders)
        return f"{self.method or name} on {' and '.join(titles)}"

    def _learn(
        self, model: Model, embedder: Embedder, examples: Examples, classes: np.ndarray
    ) -> None:
        support = SupportSet(model, embedder, examples, tuple(map(str, classes)), self.seed)
        self.labeller_, self.quality_, self.threshold_ = learn(support)
        self.classes_ = classes
        self.examples_: Examples | None = examples.take(np.sort(support.rows))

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
                "encoders": None,  # The stored model has these two built in.
                "method": None,
            },
            "classes": self.classes_.tolist(),
            "quality": with_shareable_names(self.quality_),
            "threshold": self.threshold_,
            "levels": dataclasses.asdict(self.levels_),
            "grey_arrays": self.grey_arrays_,
            "names": [],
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
        self.quality_, self.threshold_ = header["quality"], header["threshold"]
        self.levels_, self.grey_arrays_ = Levels.parse(**header["levels"]), header["grey_arrays"]
        names = np.array(header["names"], object)
        self.examples_ = Examples(names, **tree["examples"]) if "examples" in tree else None
        self.labeller_ = Labeller.from_arrays(model, tree)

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
