"""The closed-form branch: ridge regression on many views, weighted in each episode."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sbmtl_jax.method.algebra import full_precision, spd_inverse
from sbmtl_jax.method.parts import Branch, support_mask
from sbmtl_jax.nets.layers import sum_rows
from sbmtl_jax.types import Embedding, Graph, Scores, Support, Weights

_TINY = 1e-12
# The most support images that weigh the views, and that are kept to relate queries to each other.
_WEIGHING_IMAGES, _ANCHORS = 256, 512
# Class tokens that differ by more than this show different objects, not kinds of one thing.
_DISTINCT_SPREAD, _SPREAD_WIDTH = 0.78, 0.04


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probe(Branch):
    """Regresses the one-hot labels on the views, with each class counting equally.

    Each view is centred and scaled by the support set and normalised to unit length. The kernel
    is a weighted sum of their Gram matrices, plus 1 for the intercept. Its support scores are
    leave-one-out, or leave-one-group-out, so they look like a query's.

    Attributes:
        shrinkage: the share of a view's mean variance that is added to each feature's.
        last_view_share: the last view's prior weight when the support images are alike in it,
            and when they are distinct. The other views share the rest equally.
        weighing_steps: multiplicative steps on the support set's marginal likelihood.
        drop_views: for training a head: keep a random subset of the views, for harder episodes.
    """

    ridge: float = 0.2
    shrinkage: float = 0.3
    last_view_share: tuple[float, float] = (0.15, 0.15)
    weighing_steps: int = 4
    drop_views: bool = False
    independent = True

    @property
    def _sizes(self) -> list[int]:
        return [size for encoder in self.encoders for size in encoder.view_sizes]

    @full_precision
    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        x, targets = self.views(support.embedding), jnp.asarray(support.targets)
        mask, shots = support_mask(targets), targets.sum(axis=0)
        ways = jnp.count_nonzero(shots)
        shares = targets @ (1 / jnp.maximum(shots, 1)) / ways
        labels = (targets - 1 / ways) * mask[:, None] * (shots > 0)
        # An image of a large class is trusted less, in proportion.
        noise = self.ridge * jnp.where(mask, (shares @ shares) / jnp.maximum(shares, _TINY), 1)

        mean = shares @ x
        variances = self._split(shares @ jnp.square(x - mean))
        scale = lax.rsqrt(
            jnp.concatenate([v + self.shrinkage * v.mean() + _TINY for v in variances])
        )
        # Padding is zero in every view and in the intercept, so it is related to nothing.
        views = [view * mask[:, None] for view in self._unit_views(x, mean, scale)]
        intercept = jnp.outer(mask, mask)

        few = _subsample(targets, _WEIGHING_IMAGES)
        grams = jnp.stack([view[few] @ view[few].T for view in views])
        prior = self._prior(self._split(x)[-1], shares, key)
        view_weights = self._weigh(
            prior, grams, intercept[few][:, few] + jnp.diag(noise[few]), labels[few]
        )
        view_weights = jnp.where(shots.max() > 1, view_weights, prior)

        features = _join(views, view_weights)
        whole = len(targets) <= _WEIGHING_IMAGES
        gram = jnp.tensordot(view_weights, grams, 1) if whole else features @ features.T
        covariance = gram + intercept + jnp.diag(noise)
        inverse = spd_inverse(covariance)
        dual = inverse @ labels
        offset, gain = _evening(dual, targets)
        prototypes = targets.T @ features
        anchors = _subsample(targets, _ANCHORS)
        return {
            "mean": mean,
            "scale": scale,
            "radii": shares @ self._radii(x, mean, scale),
            "view_weights": view_weights,
            "kernel": (dual * gain).T @ features,
            "bias": (sum_rows(dual) + offset) * gain,
            "prototypes": _unit(prototypes),
            "scores": (labels - _held_out_errors(inverse, dual, support.groups) + offset) * gain,
            "anchors": features[anchors],
            "anchor_mask": mask[anchors],
            "inverse": inverse
            if len(targets) <= _ANCHORS
            else spd_inverse(covariance[anchors][:, anchors]),
        }

    @full_precision
    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        views = self._unit_views(self.views(queries), state["mean"], state["scale"])
        features = _join(views, state["view_weights"])
        among_queries = features @ features.T
        to_anchors = features @ state["anchors"].T + state["anchor_mask"]
        covariance = among_queries + 1 - to_anchors @ state["inverse"] @ to_anchors.T
        graph = Graph(features @ state["prototypes"].T, among_queries, covariance)
        return Scores(state["scores"], features @ state["kernel"].T + state["bias"], graph)

    @full_precision
    def remoteness(self, state: dict, queries: Embedding) -> Array:
        """The log of each query's distance from the support set's mean, over the usual distance.

        Scores see only directions, and an image of another kind may lie in a class's direction.
        """
        radii = self._radii(self.views(queries), state["mean"], state["scale"])
        return jnp.log(radii / state["radii"]) @ state["view_weights"]

    def _split(self, x: Array) -> list[Array]:
        return jnp.split(x, np.cumsum(self._sizes)[:-1], axis=-1)

    def _unit_views(self, x: Array, mean: Array, scale: Array) -> list[Array]:
        return [_unit(view) for view in self._split((x - mean) * scale)]

    def _radii(self, x: Array, mean: Array, scale: Array) -> Array:
        squares = [jnp.square(view).sum(axis=1) for view in self._split((x - mean) * scale)]
        return jnp.sqrt(jnp.stack(squares, axis=1) + _TINY)

    def _prior(self, last_view: Array, shares: Array, key: Array) -> Array:
        """One shot says nothing of which views separate the classes, so the prior must."""
        count, (alike, distinct) = len(self._sizes), self.last_view_share
        centre = shares @ _unit(last_view)
        spread = (1 - centre @ centre) / (1 - shares @ shares)  # 1 − the mean cosine of two images.
        share = alike + (distinct - alike) * jax.nn.sigmoid(
            (spread - _DISTINCT_SPREAD) / _SPREAD_WIDTH
        )
        prior = jnp.append(jnp.full(count - 1, (1 - share) / max(count - 1, 1)), share)
        if self.drop_views:
            prior = _drop_views(prior, [len(e.view_sizes) for e in self.encoders], key)
        return prior / prior.sum()

    def _weigh(self, prior: Array, grams: Array, rest: Array, labels: Array) -> Array:
        def step(weights: Array, _: None) -> tuple[Array, None]:
            inverse = spd_inverse(jnp.tensordot(weights, grams, 1) + rest)
            dual = inverse @ labels
            # The likelihood's gradient in a view's weight is what it explains less what it costs.
            explains, costs = (jnp.tensordot(grams, m, 2) + _TINY for m in (dual @ dual.T, inverse))
            weights *= jnp.abs(explains / costs)
            return weights / weights.sum(), None

        return lax.scan(step, prior, length=self.weighing_steps)[0]


def _held_out_errors(inverse: Array, dual: Array, groups: Array | None) -> Array:
    """Each label less its prediction from the other groups: (K⁻¹)[G, G]⁻¹ (K⁻¹ y)[G]."""
    if groups is None:
        return dual / jnp.diag(inverse)[:, None]
    return spd_inverse(jnp.where(groups[:, None] == groups, inverse, 0)) @ dual


def _evening(dual: Array, targets: Array) -> tuple[Array, Array]:
    """An offset and a gain for each class's scores: 0 and 1 when the shots are equal.

    Much of an image's unit length is its own, and a query shares none of that. It acts as a ridge
    of about 1, which shrinks a small class's scores most, so that the class is seldom predicted.
    The offset centres the scores that new images of all classes would get, and the gain undoes
    the shrinking.
    """
    shots = targets.sum(axis=0)
    ways, rarity = jnp.count_nonzero(shots), jnp.where(shots > 0, 1 / jnp.maximum(shots, 1), 0)
    usual = rarity.sum() / ways
    # Centring pushes a class's images away from its queries, and more so among few classes.
    own_part = 1 + 0.8 / ways
    return own_part * (targets @ (rarity - usual)) @ dual / ways, (1 + rarity) / (1 + usual)


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _TINY)


def _join(views: list[Array], weights: Array) -> Array:
    return jnp.concatenate([jnp.sqrt(w) * v for w, v in zip(weights, views, strict=True)], axis=1)


def _subsample(targets: Array, most: int) -> Any:
    """Indexes at most `most` rows, four of a class at a time, whatever the order of the classes."""
    if len(targets) <= most:
        return slice(None)
    rank = (targets * targets.cumsum(axis=0)).sum(axis=1) - 1
    first_of_class = targets.argmax(axis=0)[targets.argmax(axis=1)]
    return jnp.lexsort((first_of_class, rank // 4, ~support_mask(targets)))[:most]


def _drop_views(prior: Array, counts: list[int], key: Array) -> Array:
    """In most episodes, keeps some of the views up to a random depth, with equal weights."""
    draws = jax.random.uniform(key, (len(prior) + 3,))
    depths = np.concatenate([np.arange(count) / count for count in counts])
    chance = jnp.where(depths <= 0.15 + draws[0], draws[3:], 2)
    kept = chance <= jnp.maximum(draws[1], chance.min())
    return jnp.where(draws[2] < 0.2, prior, kept)
