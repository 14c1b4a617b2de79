"""The three kinds of part that a pipeline is made of. Subclass one to add your own.

Parts are frozen dataclasses: they hold settings, never weights, so `jit` treats them as static.
"""

import abc
import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.types import Embedding, Evidence, Scores, Support, Weights

# The logit of a class that is padding. Finite, so that no gradient through it is NaN.
ABSENT = -1e9
# Marks a field that came after a release of its class. See `model_file.describe`.
_LATER = {"later": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder(abc.ABC):
    """Turns images into what the branches read.

    Attributes:
        name: its key in the weights and in an embedding.
        source: the hub name or folder of its pretrained weights.
        frozen: whether meta-training leaves its weights alone.
        pixel_mean, pixel_deviation: what it was trained with, on a scale of 0 to 1.
    """

    name: str
    source: str | None = None
    frozen: bool = False
    pixel_mean: tuple = dataclasses.field(default=(0.485, 0.456, 0.406), metadata=_LATER)
    pixel_deviation: tuple = dataclasses.field(default=(0.229, 0.224, 0.225), metadata=_LATER)

    @abc.abstractmethod
    def init(self, key: Array) -> dict:
        """Returns fresh `params` and `statistics`."""

    @abc.abstractmethod
    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        """Returns named outputs with one row an image, and the statistics that it used.

        `images` are [N, size, size, 3], normalised. With `statistics` None, it measures its own.
        Pooled features go side by side in the output "views", [N, sum(view_sizes)].
        """

    @property
    def title(self) -> str:
        """What results call it."""
        return self.source or type(self).__name__

    @property
    def view_sizes(self) -> tuple[int, ...]:
        return ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Branch(abc.ABC):
    """Adapts to a support set, then scores every image."""

    name: str
    encoders: tuple[Encoder, ...]
    # The output of its encoders that it reads from augmented views, if it uses them.
    augmented_output: ClassVar[str | None] = None

    def init(self, key: Array) -> dict:
        """Returns the branch's own meta-learned weights."""
        return {}

    @abc.abstractmethod
    def adapt(self, weights: Weights, support: Support, key: Array) -> Any:
        """Returns a state: nested dictionaries of arrays."""

    @abc.abstractmethod
    def score(self, state: Any, queries: Embedding, query_mask: Array) -> Scores: ...

    def inductive(self) -> "Branch":
        """The branch's own way to score queries that must not inform each other."""
        return self

    def views(self, embedding: Embedding) -> Array:
        """All the views of the branch's encoders, side by side."""
        return jnp.concatenate([embedding[e.name]["views"] for e in self.encoders], axis=1)


class Head(nn.Module):
    """Turns the branches' scores into the queries' logits, [Q, W].

    Attributes:
        transductive: whether queries may inform each other.
        calibrated: whether its confidence is an estimate of its accuracy.
    """

    calibrated: ClassVar[bool] = False

    transductive: bool = dataclasses.field(default=True, kw_only=True)

    @property
    def fixed_ways(self) -> int | None:
        """The only number of classes that its weights fit, if there is one."""
        return None

    def __call__(self, evidence: Evidence) -> Array:
        raise NotImplementedError


def keeps_images_apart(part: Encoder | Branch | Head) -> bool:
    """Whether the part promises, by `independent`, that one image never changes another's output.

    An encoder promises it of given statistics, and a head of `transductive=False`. A subclass
    does not inherit the promise, since it may override anything.
    """
    return "independent" in vars(type(part)) and part.independent  # type: ignore[union-attr]


def support_mask(targets: Array) -> Array:
    return targets.any(axis=1)


def hide_absent_classes(logits: Array, targets: Array) -> Array:
    return jnp.where(targets.any(axis=0), logits, ABSENT)


def class_means(targets: Array, x: Array) -> Array:
    """Averages x [S, F] within each class, to [W, F]."""
    return (targets / jnp.maximum(targets.sum(axis=0), 1)).T @ x
