"""The three kinds of part that a pipeline is made of. Subclass one to add your own.

Parts are frozen dataclasses: they hold settings, never weights, so `jit` treats them as static.
Each declares what it can do, and the defaults here assume the least.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.errors import InputError
from sbmtl_jax.fields import advisory, later
from sbmtl_jax.method.algebra import unit
from sbmtl_jax.types import Advice, Embedding, Evidence, Normalization, Scores, Support, Weights

# The logit of a class that is padding. Finite, so that no gradient through it is NaN.
ABSENT = -1e9
POOLINGS = ("grid", "centre", "deviation", "mean", "token")


class View(NamedTuple):
    """Features read at a `depth` of the network, from 0 to 1, by one of `POOLINGS`."""

    size: int
    depth: float
    pooling: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder(abc.ABC):
    """Turns images into what the branches read.

    Attributes:
        name: its key in the weights and in an embedding.
        source: the hub name, folder or file of its pretrained weights.
        frozen: whether meta-training leaves its weights alone.
        pixel_mean, pixel_deviation: what it was trained with, on a scale of 0 to 1.
        image_size: in pixels, if it is not the pipeline's.
        pretraining: the stage, "supervised" or "episodic", that trains it from nothing.
        precision: of its products' operands, "float32" or "bfloat16". It may ignore the second.
        knows_objects: whether its final features alone tell everyday objects apart.
    """

    name: str
    source: str | None = None
    frozen: bool = False
    pixel_mean: tuple = later((0.485, 0.456, 0.406))
    pixel_deviation: tuple = later((0.229, 0.224, 0.225))
    image_size: int | None = later(None)
    pretraining: str | None = advisory(None)
    precision: str = advisory("float32")
    knows_objects: ClassVar[bool] = False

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

    @property
    def view_kinds(self) -> tuple[View, ...]:
        """Unless it says more, they are means from evenly spaced depths."""
        sizes = self.view_sizes
        return tuple(View(size, (i + 1) / len(sizes), "mean") for i, size in enumerate(sizes))

    @property
    def least_side(self) -> int:
        """Of an image that it can read."""
        return 1

    @property
    def tunable(self) -> bool:
        """Whether it gives "maps", which `run_top` turns into `features` outputs."""
        return False

    def final(self, outputs: dict) -> Array:
        """What the network's own classifier would read, [N, F]."""
        return outputs["views"]

    def for_inference(self, params: Any) -> Any:
        """Its parameters in the form that is fastest to use many times."""
        return params

    def for_training(self, params: Any, key: Array) -> Any:
        """Its parameters as one training episode sees them."""
        return params

    def split(self, blocks: int) -> "Encoder":
        """A tunable encoder on the same weights, whose top is the last `blocks` blocks."""
        raise InputError(f"{self.title} cannot be fine-tuned; use a ResNet or a transformer.")

    def pooled_blocks(
        self, params: Any, statistics: Any | None, images: Array
    ) -> tuple[list[Array], Any]:
        """As `embed`, with one vector an image for each block. The last are the final features."""
        outputs, statistics = self.embed(params, statistics, images)
        return [self.final(outputs)], statistics

    def whole(self) -> "Encoder":
        """The same encoder, run to its end so that it has final features."""
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Branch(abc.ABC):
    """Adapts to a support set, then scores every image.

    Attributes:
        augmented_output: the output of its encoders that it reads from augmented copies, if any.
        fine_tunes: whether it has an inner loop, which `with_loop` changes.
        takes_padding: whether rows and columns of padding change nothing.
        takes_advice: whether it reads the `advice` of the branches before it.
        rounds: if any, `fit` shows its progress through them. It then has the `pays`, `start`,
            `one_round` and `finish` of `Adapters`.
    """

    name: str
    encoders: tuple[Encoder, ...]
    augmented_output: ClassVar[str | None] = None
    fine_tunes: ClassVar[bool] = False
    takes_padding: ClassVar[bool] = True
    takes_advice: ClassVar[bool] = False
    rounds: ClassVar[int] = 0

    def init(self, key: Array) -> dict:
        """Returns the branch's own meta-learned weights."""
        return {}

    @abc.abstractmethod
    def adapt(self, weights: Weights, support: Support, key: Array) -> Any:
        """Returns a state: dictionaries or named tuples of arrays."""

    @abc.abstractmethod
    def score(self, state: Any, queries: Embedding, query_mask: Array) -> Scores | None:
        """None if it has nothing to say, and another branch has."""

    def restore(self, stored: dict) -> Any:
        """Its state, from a file that holds each named tuple as a dictionary."""
        return stored

    def unfamiliarity(self, state: Any, queries: Embedding, targets: Array) -> Array | None:
        """How unlike the support set each query is, [Q], if it can tell."""
        return None

    @property
    def fixed_ways(self) -> int | None:
        """The number of classes that its own weights are for, if it has any."""
        return None

    @property
    def learns(self) -> bool:
        """Whether it has weights of its own to meta-train."""
        return bool(jax.tree.leaves(jax.eval_shape(self.init, jax.random.key(0))))

    def turns(self, support: int) -> tuple[int, ...]:
        """The turned copies whose views it reads, if a support set of this size has them."""
        return ()

    def reads_frames(self, targets: Any = None) -> Any:
        """Whether it reads the images themselves: in a task with these targets, or in any."""
        return False

    def advice(self, state: Any) -> Advice | None:
        return None

    def with_weights(self, state: Any, weights: Weights) -> Any:
        """Its state, with whatever `score` needs of the model's weights."""
        return state

    @property
    def wants_varied_tasks(self) -> bool:
        """Whether it meta-trains on tasks like users', and not on the benchmark's."""
        return False

    def under(self, statistics: Normalization) -> "Branch":
        """The branch as it runs in a pipeline that normalises so."""
        return self

    def inductive(self) -> "Branch":
        """The branch's own way to score queries that must not inform each other."""
        return self

    def for_folders(self) -> "Branch":
        """The branch as `fit` runs it, on a support set of any size."""
        return self

    def for_varied_tasks(self) -> "Branch | None":
        """The branch as it trains on tasks like users', or None if those are too many for it."""
        return self

    def with_loop(self, **changes: Any) -> "Branch":
        """The branch with other fields in its `InnerLoop`."""
        return self

    def views(self, embedding: Embedding, output: str = "views") -> Array:
        """All the views of the branch's encoders, side by side."""
        return jnp.concatenate([embedding[e.name][output] for e in self.encoders], axis=-1)

    def finals(self, embedding: Embedding) -> Array:
        """Its encoders' final features, side by side."""
        return jnp.concatenate([e.final(embedding[e.name]) for e in self.encoders], axis=1)

    def unit_finals(self, embedding: Embedding) -> Array:
        """The same, with each encoder's at unit length."""
        return jnp.concatenate([unit(e.final(embedding[e.name])) for e in self.encoders], axis=1)


class Head(nn.Module):
    """Turns the branches' scores into the queries' logits, [Q, W].

    Attributes:
        transductive: whether queries may inform each other.
        doubts_strangers: whether a classifier evens out its answer for an unfamiliar image.
        relates_queries: whether it lets them, where they may.
        assumes_balance: whether it then needs about as many queries of each class.
        takes_groups: whether it reads `Evidence.groups`.
        calibrated: whether its confidence is an estimate of its accuracy.
        fits_any_encoders: whether its weights serve a probe on encoders that it never saw.
        learns: whether it has weights to train.
        most_support: the support images that it can afford, if there is a limit.
    """

    relates_queries: ClassVar[bool] = True
    assumes_balance: ClassVar[bool] = False
    takes_groups: ClassVar[bool] = False
    calibrated: ClassVar[bool] = False
    fits_any_encoders: ClassVar[bool] = False
    learns: ClassVar[bool] = True
    most_support: ClassVar[int | None] = None

    transductive: bool = dataclasses.field(default=True, kw_only=True)
    doubts_strangers: bool = later(False, kw_only=True)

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
