"""IMS-f (Guo et al. 2020): fine-tunes several encoders whole, and selects among their blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from sbmtl_jax.errors import InputError
from sbmtl_jax.method.baselines.all_embed import AllEmbed, fit_linear
from sbmtl_jax.method.edits import each_encoder, on_final_features
from sbmtl_jax.method.paper.inner_loop import batch_loss, fine_tune, linear, zero_classifier
from sbmtl_jax.method.parts import Encoder
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.types import Embedding, Scores, Support, Weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnrunEncoder(Encoder):
    """Hands on the images as "pixels", for a branch that runs all of `inner` itself."""

    inner: Encoder

    independent = True

    @classmethod
    def before(cls, inner: Encoder) -> "UnrunEncoder":
        fields = {field.name: getattr(inner, field.name) for field in dataclasses.fields(Encoder)}
        return cls(inner=inner, **fields)

    @property
    def title(self) -> str:
        return self.inner.title

    @property
    def least_side(self) -> int:
        return self.inner.least_side

    def init(self, key: Array) -> dict:
        return self.inner.init(key)

    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        return {"pixels": images}, {}

    def pooled_blocks(self, params: Any, statistics: Any, images: Array) -> tuple[list, Any]:
        inner = dataclasses.replace(self.inner, precision=self.precision)
        return inner.pooled_blocks(params, statistics, images)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IncrementalSelection(AllEmbed):
    """The tuned encoders normalise with the support set's statistics.

    Attributes:
        trial_epochs: of the classifier that judges a choice of blocks.
    """

    trial_epochs: int = 20

    independent = True
    takes_padding = False

    def for_folders(self) -> "IncrementalSelection":
        raise InputError("--method=ims_f is only for sbmtl evaluate; use all_embed.")

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        targets, tuned, blocks = jnp.asarray(support.targets), {}, []
        for encoder in self.encoders:
            pixels = support.embedding[encoder.name]["pixels"]
            start = weights["encoders"][encoder.name]["params"]
            params = self._tune(encoder, start, pixels, targets, key)
            pooled, statistics = encoder.pooled_blocks(params, None, pixels)
            tuned[encoder.name] = {"params": params, "statistics": statistics}
            blocks.append(pooled)
        features = jnp.hstack(jax.tree.leaves(blocks))
        sizes = [[block.shape[1] for block in pooled] for pooled in blocks]
        chosen = select(self._trial(features, targets, key), sizes)
        # A feature that is always zero keeps a weight of zero.
        classifier = fit_linear(self.loop, features * chosen, targets, key)
        return {"tuned": tuned, "classifier": classifier, "scores": linear(classifier, features)}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        blocks = []
        for encoder in self.encoders:
            tuned, pixels = state["tuned"][encoder.name], queries[encoder.name]["pixels"]
            blocks += encoder.pooled_blocks(tuned["params"], tuned["statistics"], pixels)[0]
        return Scores(state["scores"], linear(state["classifier"], jnp.hstack(blocks)))

    def _tune(self, encoder: Encoder, start: Any, pixels: Array, targets: Array, key: Array) -> Any:
        def finals(params: Any, batch: Array) -> Array:
            return encoder.pooled_blocks(params, None, pixels[batch])[0][-1]

        def loss(params: dict, batch: Array) -> Array:
            logits = linear(params["classifier"], finals(params["blocks"], batch))
            return batch_loss(logits, targets, batch)

        width = jax.eval_shape(finals, start, np.arange(self.loop.batch_size)).shape[1]
        params = {"blocks": start, "classifier": zero_classifier(width, targets)}
        return fine_tune(self.loop, loss, params, targets, key)["blocks"]

    def _trial(self, features: Array, targets: Array, key: Array) -> Callable[[Array], Array]:
        """From a mask of features to the loss on one half of each class, fitted on the other."""
        first = targets * (targets.cumsum(axis=0) % 2)
        second, loop = targets - first, dataclasses.replace(self.loop, epochs=self.trial_epochs)

        def loss(mask: Array) -> Array:
            logits = linear(fit_linear(loop, features * mask, first, key), features)
            return optax.softmax_cross_entropy(logits, second).sum()

        return loss


def select(loss: Callable[[Array], Array], sizes: list[list[int]]) -> Array:
    """Keeps each encoder's best block, then adds encoders, best first, until the loss would rise.

    Ties, as at one shot, go to later blocks and more encoders. Returns a mask of the features.
    """
    flat = [size for blocks in sizes for size in blocks]
    masks = jnp.asarray(np.eye(len(flat), dtype=np.float32).repeat(flat, axis=1))
    ends = np.cumsum(list(map(len, sizes)))[:-1]
    pairs = zip(jnp.split(masks, ends), jnp.split(jax.vmap(loss)(masks), ends), strict=True)
    best = jnp.stack([own[::-1][losses[::-1].argmin()] for own, losses in pairs])

    def add_one(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        chosen, lowest = carry
        losses = jnp.where(best @ chosen > 0, jnp.inf, jax.vmap(loss)(best + chosen))
        added = jnp.where(losses.min() <= lowest, best[losses.argmin()], 0)
        return (chosen + added, jnp.minimum(losses.min(), lowest)), None

    return lax.scan(add_one, (jnp.zeros_like(best[0]), jnp.array(jnp.inf)), length=len(best))[0][0]


def arrange(pipeline: Pipeline) -> Pipeline:
    return each_encoder(
        on_final_features(pipeline, IncrementalSelection, "ims"), UnrunEncoder.before
    )
