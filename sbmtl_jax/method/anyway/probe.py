"""The closed-form branch: ridge regression on many views, weighted in each episode.

Each view v of an image x is centred and scaled by the support set, then normalised. The features
and the kernel are

    φ(x) = [√wᵥ × unit((xᵥ − meanᵥ) × scaleᵥ)]ᵥ        k(x, x') = φ(x) · φ(x') + 1

where the weights w sum to 1, and the 1 is an intercept. With centred one-hot labels Y,

    A = (K + noise)⁻¹ Y        scores(x) = (k(x, support) A + offset) × gain

which is also the mean of a Gaussian process. Its covariance tells the GNN which queries are linked.
Turned copies of the support images are more rows. The less one is trusted, the more its noise.
"""

import dataclasses
from typing import Any, NamedTuple, cast

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sbmtl_jax.data.turns import TURNS
from sbmtl_jax.fields import later
from sbmtl_jax.method.algebra import TINY, full_precision, spd_inverse, unit
from sbmtl_jax.method.anyway import view_weights
from sbmtl_jax.method.anyway.held_out import held_out_errors
from sbmtl_jax.method.anyway.prior import LearnedPrior, Tuning
from sbmtl_jax.method.anyway.signs import Problem
from sbmtl_jax.method.parts import Branch, hide_absent_classes, support_mask
from sbmtl_jax.nets.layers import sum_rows
from sbmtl_jax.types import TURNED, Advice, Embedding, Graph, Scores, Support, Weights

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
        trust: [8], in each turn, if a learned prior set it.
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
    trust: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probe(Branch):
    """Regresses the labels on the views, with each class counting equally.

    Attributes:
        prior: chooses the `Tuning`. Without one, the ridge, the share and the steps below do.
        ridge: the noise of an image when the shots are equal.
        shrinkage: the share of a view's mean variance that is added to each feature's.
        last_view_share: the bounds of `view_weights.prior`.
        weighing_steps: of `view_weights.refine`.
        drop_views: whether to keep a random subset of the views, for harder episodes.
        shift_signs: whether the prior reads its signs through noise, as it does in training.
        remoteness: the weight of distance in `unfamiliarity`.
    """

    prior: LearnedPrior | None = later(None)
    ridge: float = 0.2
    shrinkage: float = 0.3
    last_view_share: tuple[float, float] = (0.15, 0.15)
    weighing_steps: int = 4
    drop_views: bool = False
    shift_signs: bool = later(False)
    remoteness: float = later(1.0)
    independent = True

    @property
    def wants_varied_tasks(self) -> bool:
        return self.prior is not None

    def turns(self, support: int) -> tuple[int, ...]:
        return self.prior.turns if self.prior and support <= _MOST_WEIGHING else ()

    def init(self, key: Array) -> dict:
        if not self.prior:
            return {}
        views, copies = len(self._sizes), 1 + len(self.prior.turns)
        grams, labels = jnp.zeros((views, copies, 2, copies, 2)), jnp.eye(2)
        problem = Problem(grams, jnp.ones(views), labels, labels, jnp.ones(2))
        return self.prior.init(key, problem, self.encoders)["params"]

    @full_precision
    def adapt(self, weights: Weights, support: Support, key: Array) -> ProbeState:
        copies, targets = self._copies(support), jnp.asarray(support.targets)
        chex.assert_shape(copies, (None, len(targets), sum(self._sizes)))
        x, mask, shots = copies[0], support_mask(targets), targets.sum(axis=0)
        ways = jnp.count_nonzero(shots)
        shares = targets @ (1 / jnp.maximum(shots, 1)) / ways
        labels = (targets - 1 / ways) * mask[:, None] * (shots > 0)
        # An image of a large class is trusted less, in proportion.
        noise = jnp.where(mask, (shares @ shares) / jnp.maximum(shares, TINY), 1)

        mean = shares @ x
        variances = self._split(shares @ jnp.square(x - mean))
        shrunk = [v + self.shrinkage * v.mean() + TINY for v in variances]
        scale = lax.rsqrt(jnp.concatenate(shrunk))
        standard = self._split((copies - mean) * scale)
        # Padding is zero in every view and in the intercept, so it is related to nothing.
        views = [unit(view) * mask[:, None] for view in standard]

        few = _subsample(targets, _MOST_WEIGHING)
        grams = jnp.stack([jnp.inner(view[:, few], view[:, few]) for view in views])
        spreads = view_weights.spreads(self._split(x), shares)
        tuning = self._tune(
            weights, Problem(grams, spreads, targets[few], labels[few], noise[few]), key
        )

        mix, count = tuning.view_weights, len(targets)
        trust = jnp.vstack([jnp.ones(count), tuning.trust.reshape(len(copies) - 1, count)])
        features = _join(views, mix)
        weighed_all = count <= _MOST_WEIGHING
        kernel = jnp.tensordot(mix, grams, 1) if weighed_all else jnp.inner(features, features)
        real = jnp.tile(mask, len(copies))
        covariance = kernel.reshape(len(real), -1) + jnp.outer(real, real)
        covariance += jnp.diag((tuning.ridge * noise / trust).ravel())
        inverse = spd_inverse(covariance)
        duals = (inverse @ jnp.tile(labels, (len(copies), 1))).reshape(-1, *labels.shape)
        offset, gain = _evening(duals.sum(axis=0), targets, tuning)
        held_out = labels - held_out_errors(inverse, duals, support.groups)

        anchors, turns = _subsample(targets, _MOST_ANCHORS), [0, *self.turns(1)]
        if len(real) > min(count, _MOST_ANCHORS):
            inverse = spd_inverse(covariance[:count, :count][anchors][:, anchors])
        return ProbeState(
            mean=mean,
            scale=scale,
            radii=shares @ _lengths([view[0] for view in standard]),
            view_weights=mix,
            kernel=_join(
                [jnp.tensordot(duals * gain, view, ((0, 1), (0, 1))) for view in views], mix
            ),
            bias=(sum_rows(duals.sum(axis=0)) + offset) * gain,
            prototypes=unit(targets.T @ (trust[..., None] * features).sum(axis=0)),
            scores=(held_out + offset) * gain,
            anchors=features[0][anchors],
            anchor_mask=mask[anchors],
            inverse=inverse,
            trust=trust @ shares @ np.eye(TURNS)[turns][: len(trust)] if self.prior else None,
        )

    def advice(self, state: ProbeState) -> Advice | None:
        return None if state.trust is None else Advice(state.scores, state.trust)

    def _copies(self, support: Support) -> Array:
        """The views of the support set and then of its turned copies, [1 + K, S, F]."""
        upright = self.views(support.embedding)[None]
        turned = all(TURNED in support.embedding[e.name] for e in self.encoders)
        if not (turned and self.turns(len(support.targets))):
            return upright
        return jnp.concatenate([upright, self.views(support.embedding, TURNED).swapaxes(0, 1)])

    def _tune(self, weights: Weights, problem: Problem, key: Array) -> Tuning:
        if self.prior:
            params = {"params": weights["branches"][self.name]}
            noise = key if self.shift_signs else None
            return cast(Tuning, self.prior.apply(params, problem, self.encoders, noise))
        first = view_weights.prior(self.encoders, problem.spreads, self.last_view_share)
        if self.drop_views:
            first = view_weights.drop_views(first, self.encoders, key)
        inputs = (problem.upright, problem.rest(self.ridge), problem.labels)
        refined = view_weights.refine(first, *inputs, self.weighing_steps)
        return Tuning(jnp.where(problem.tested.any(), refined, first), self.ridge, jnp.zeros(0))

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

    def for_varied_tasks(self) -> "Probe":
        return dataclasses.replace(self, drop_views=not self.prior, shift_signs=bool(self.prior))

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
    return jnp.concatenate([jnp.sqrt(w) * v for w, v in zip(weights, views, strict=True)], axis=-1)


def _evening(dual: Array, targets: Array, tuning: Tuning) -> tuple[Array, Array]:
    """An offset and a gain for each class's scores: 0 and 1 when the shots are equal.

    Much of an image's unit length is its own, and a query shares none of that. It acts as a ridge
    of about 1, which shrinks a small class's scores most, so that the class is seldom predicted.
    With r = 1 / shots, and r̄ its mean over the W classes,

        offset = (1 + 0.8 / W) / W × Σᵢ (r of image i's class − r̄) Aᵢ      gain = (1 + r) / (1 + r̄)

    The offset centres the scores that new images of all classes would get; its 0.8 is for centring,
    which pushes a class's images away from its queries. The gain undoes the shrinking. A
    learned prior scales the offset, and raises the gain to a power.
    """
    shots = targets.sum(axis=0)
    ways, rarity = jnp.count_nonzero(shots), jnp.where(shots > 0, 1 / jnp.maximum(shots, 1), 0)
    usual = rarity.sum() / ways
    offset = (1 + _CENTRING_PUSH / ways) * (targets @ (rarity - usual)) @ dual / ways
    return tuning.push * offset, ((1 + rarity) / (1 + usual)) ** tuning.power


def _subsample(targets: Array, most: int) -> Any:
    """Indexes at most `most` rows, a few of each class in turn, whatever the classes' order."""
    if len(targets) <= most:
        return slice(None)
    rank = (targets * targets.cumsum(axis=0)).sum(axis=1) - 1
    first_of_class = targets.argmax(axis=0)[targets.argmax(axis=1)]
    return jnp.lexsort((first_of_class, rank // _TOGETHER, ~support_mask(targets)))[:most]
