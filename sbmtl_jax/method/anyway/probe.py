"""The closed-form branch: ridge regression on many views, weighted in each episode.

Each view v of an image x is centred and scaled by the support set, then normalised. The features
and the kernel are

    φ(x) = [√wᵥ × unit((xᵥ − meanᵥ) × scaleᵥ)]ᵥ        k(x, x') = φ(x) · φ(x') + 1

where the weights w sum to 1, and the 1 is an intercept. With centred one-hot labels Y,

    A = (K + noise)⁻¹ Y        scores(x) = (k(x, support) A + offset) × gain

which is also the mean of a Gaussian process. Its covariance tells the GNN which queries are linked.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sbmtl_jax.fields import later
from sbmtl_jax.method.algebra import TINY, full_precision, spd_inverse, unit
from sbmtl_jax.method.anyway import view_weights
from sbmtl_jax.method.parts import Branch, hide_absent_classes, support_mask
from sbmtl_jax.nets.layers import sum_rows
from sbmtl_jax.types import Embedding, Graph, Scores, Support, Weights

# The most support images that weigh the views, and that are kept to relate queries to each other.
_MOST_WEIGHING, _MOST_ANCHORS = 256, 512
_TOGETHER = 4  # A subsample takes this many of a class at a time, so that they can agree.
_CENTRING_PUSH = 0.8  # See `_evening`.


class ProbeState(NamedTuple):
    """For F features in V views, and A anchors.

    Attributes:
        mean, scale: [F].
        radii: [V], the support images' mean distance from `mean`, after scaling.
        view_weights: [V].
        kernel, bias: [W, F] and [W], from φ to the scores.
        prototypes: [W, F], the direction of each class's mean φ.
        scores: [S, W], each image's when it, or its group, is left out.
        anchors, anchor_mask: [A, F] and [A], φ of some or all support images.
        inverse: [A, A], (K + noise)⁻¹ among the anchors.
    """

    mean: Array
    scale: Array
    radii: Array
    view_weights: Array
    kernel: Array
    bias: Array
    prototypes: Array
    scores: Array
    anchors: Array
    anchor_mask: Array
    inverse: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probe(Branch):
    """Regresses the labels on the views, with each class counting equally.

    Attributes:
        ridge: the noise of an image when the shots are equal.
        shrinkage: the share of a view's mean variance that is added to each feature's.
        last_view_share: the bounds of `view_weights.prior`.
        weighing_steps: of `view_weights.refine`.
        drop_views: whether to keep a random subset of the views, for harder episodes.
        remoteness: the weight of distance in `unfamiliarity`.
    """

    ridge: float = 0.2
    shrinkage: float = 0.3
    last_view_share: tuple[float, float] = (0.15, 0.15)
    weighing_steps: int = 4
    drop_views: bool = False
    remoteness: float = later(1.0)
    independent = True

    @full_precision
    def adapt(self, weights: Weights, support: Support, key: Array) -> ProbeState:
        x, targets = self.views(support.embedding), jnp.asarray(support.targets)
        chex.assert_shape(x, (len(targets), sum(self._sizes)))
        mask, shots = support_mask(targets), targets.sum(axis=0)
        ways = jnp.count_nonzero(shots)
        shares = targets @ (1 / jnp.maximum(shots, 1)) / ways
        labels = (targets - 1 / ways) * mask[:, None] * (shots > 0)
        # An image of a large class is trusted less, in proportion.
        noise = self.ridge * jnp.where(mask, (shares @ shares) / jnp.maximum(shares, TINY), 1)

        mean = shares @ x
        variances = self._split(shares @ jnp.square(x - mean))
        shrunk = [v + self.shrinkage * v.mean() + TINY for v in variances]
        scale = lax.rsqrt(jnp.concatenate(shrunk))
        standard = self._split((x - mean) * scale)
        # Padding is zero in every view and in the intercept, so it is related to nothing.
        views = [unit(view) * mask[:, None] for view in standard]
        rest = jnp.outer(mask, mask) + jnp.diag(noise)

        prior = view_weights.prior(self.encoders, self._split(x), shares, self.last_view_share)
        if self.drop_views:
            prior = view_weights.drop_views(prior, self.encoders, key)
        few = _subsample(targets, _MOST_WEIGHING)
        grams = jnp.stack([view[few] @ view[few].T for view in views])
        refined = view_weights.refine(
            prior, grams, rest[few][:, few], labels[few], self.weighing_steps
        )
        mix = jnp.where(shots.max() > 1, refined, prior)

        features = _join(views, mix)
        weighed_all = len(targets) <= _MOST_WEIGHING
        covariance = (jnp.tensordot(mix, grams, 1) if weighed_all else features @ features.T) + rest
        inverse = spd_inverse(covariance)
        dual = inverse @ labels
        offset, gain = _evening(dual, targets)
        held_out = labels - _held_out_errors(inverse, dual, support.groups)

        anchors = _subsample(targets, _MOST_ANCHORS)
        if len(targets) > _MOST_ANCHORS:
            inverse = spd_inverse(covariance[anchors][:, anchors])
        return ProbeState(
            mean=mean,
            scale=scale,
            radii=shares @ _lengths(standard),
            view_weights=mix,
            kernel=(dual * gain).T @ features,
            bias=(sum_rows(dual) + offset) * gain,
            prototypes=unit(targets.T @ features),
            scores=(held_out + offset) * gain,
            anchors=features[anchors],
            anchor_mask=mask[anchors],
            inverse=inverse,
        )

    @full_precision
    def score(self, state: ProbeState, queries: Embedding, query_mask: Array) -> Scores:
        """The queries' covariance is k(Q, Q) − k(Q, anchors) (K + noise)⁻¹ k(anchors, Q)."""
        features = _join(list(map(unit, self._standard(state, queries))), state.view_weights)
        among_queries = features @ features.T
        to_anchors = features @ state.anchors.T + state.anchor_mask
        covariance = among_queries + 1 - to_anchors @ state.inverse @ to_anchors.T
        graph = Graph(features @ state.prototypes.T, among_queries, covariance)
        return Scores(state.scores, features @ state.kernel.T + state.bias, graph)

    @full_precision
    def unfamiliarity(self, state: ProbeState, queries: Embedding, targets: Array) -> Array:
        """1 − the cosine to the nearest class + remoteness × Σᵥ wᵥ log(distanceᵥ / radiusᵥ).

        Scores see only directions, and an image of another kind may lie in a class's direction.
        """
        standard = self._standard(state, queries)
        cosines = _join(list(map(unit, standard)), state.view_weights) @ state.prototypes.T
        distance = jnp.log(_lengths(standard) / state.radii) @ state.view_weights
        return 1 - hide_absent_classes(cosines, targets).max(axis=1) + self.remoteness * distance

    def restore(self, stored: dict) -> ProbeState:
        return ProbeState(**stored)

    def for_head_training(self) -> "Probe":
        return dataclasses.replace(self, drop_views=True)

    @property
    def _sizes(self) -> list[int]:
        return [size for encoder in self.encoders for size in encoder.view_sizes]

    def _split(self, x: Array) -> list[Array]:
        return jnp.split(x, np.cumsum(self._sizes)[:-1], axis=-1)

    def _standard(self, state: ProbeState, queries: Embedding) -> list[Array]:
        return self._split((self.views(queries) - state.mean) * state.scale)


def _lengths(views: list[Array]) -> Array:
    return jnp.sqrt(jnp.stack([jnp.square(view).sum(axis=1) for view in views], axis=1) + TINY)


def _join(views: list[Array], weights: Array) -> Array:
    return jnp.concatenate([jnp.sqrt(w) * v for w, v in zip(weights, views, strict=True)], axis=1)


def _held_out_errors(inverse: Array, dual: Array, groups: Array | None) -> Array:
    """Each label less its prediction from the other groups: (K⁻¹)[G, G]⁻¹ (K⁻¹ y)[G]."""
    if groups is None:
        return dual / jnp.diag(inverse)[:, None]
    return spd_inverse(jnp.where(groups[:, None] == groups, inverse, 0)) @ dual


def _evening(dual: Array, targets: Array) -> tuple[Array, Array]:
    """An offset and a gain for each class's scores: 0 and 1 when the shots are equal.

    Much of an image's unit length is its own, and a query shares none of that. It acts as a ridge
    of about 1, which shrinks a small class's scores most, so that the class is seldom predicted.
    With r = 1 / shots, and r̄ its mean over the W classes,

        offset = (1 + 0.8 / W) / W × Σᵢ (r of image i's class − r̄) Aᵢ      gain = (1 + r) / (1 + r̄)

    The offset centres the scores that new images of all classes would get; its 0.8 is for centring,
    which pushes a class's images away from its queries. The gain undoes the shrinking.
    """
    shots = targets.sum(axis=0)
    ways, rarity = jnp.count_nonzero(shots), jnp.where(shots > 0, 1 / jnp.maximum(shots, 1), 0)
    usual = rarity.sum() / ways
    own_part = 1 + _CENTRING_PUSH / ways
    return own_part * (targets @ (rarity - usual)) @ dual / ways, (1 + rarity) / (1 + usual)


def _subsample(targets: Array, most: int) -> Any:
    """Indexes at most `most` rows, a few of each class in turn, whatever the classes' order."""
    if len(targets) <= most:
        return slice(None)
    rank = (targets * targets.cumsum(axis=0)).sum(axis=1) - 1
    first_of_class = targets.argmax(axis=0)[targets.argmax(axis=1)]
    return jnp.lexsort((first_of_class, rank // _TOGETHER, ~support_mask(targets)))[:most]
