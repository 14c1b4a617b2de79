"""What a support set shows of each view and of each turn, for the learned prior to read.

No sign depends on the order of the images or the classes, or grows with their number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.algebra import TINY, spd_inverse
from sbmtl_jax.method.anyway.held_out import held_out_errors
from sbmtl_jax.method.anyway.task import PRIOR_COUNT
from sbmtl_jax.method.parts import support_mask

_CHANGE_SCALE = 10


class Problem(NamedTuple):
    """A ridge regression, less the settings that a prior chooses. S images, V views and K turns.

    Attributes:
        grams: [V, 1 + K, S, 1 + K, S], the cosines among the images and then their turned copies.
        spreads: [V], 1 − the mean cosine of two images, before centring.
        targets: [S, W].
        labels: [S, W], the centred targets.
        noise: [S], for a ridge of 1.
    """

    grams: Array
    spreads: Array
    targets: Array
    labels: Array
    noise: Array

    @property
    def upright(self) -> Array:
        return self.grams[:, 0, :, 0]

    @property
    def mask(self) -> Array:
        return support_mask(self.targets)

    @property
    def pairs(self) -> tuple[Array, Array]:
        """[S, S] each: two images of one class, and of two classes."""
        same = self.targets @ self.targets.T > 0
        return same & ~jnp.eye(len(same), dtype=bool), jnp.outer(self.mask, self.mask) & ~same

    @property
    def tested(self) -> Array:
        """[S], true for an image that is not alone in its class."""
        return self.pairs[0].any(axis=1)

    def rest(self, ridge: Array | float) -> Array:
        """The intercept and the noise, [S, S]."""
        return jnp.outer(self.mask, self.mask) + jnp.diag(ridge * self.noise)


class Size(NamedTuple):
    """Scalars.

    Attributes:
        scarcity: the mean of 1 / shots.
        plenty: the mean of log(shots), up to 20.
        inequality: the deviation of log(shots).
        narrowness, fewness: 1 / ways, and 1 / images.
    """

    scarcity: Array
    plenty: Array
    inequality: Array
    narrowness: Array
    fewness: Array


class ViewSigns(NamedTuple):
    """[V] each.

    Attributes:
        spread, log_spread: as in `Problem`.
        scatter: the log deviation of the cosines between classes. High if few directions vary.
        separation: how much higher the cosines are within classes, in units of that deviation.
        consensus: the correlation of its cosines with those of all views together.
        steadiest, steadiness: the highest and the mean cosine of images and their own copies.
    """

    spread: Array
    log_spread: Array
    scatter: Array
    separation: Array
    consensus: Array
    steadiest: Array
    steadiness: Array


class TurnSigns(NamedTuple):
    """[K, S] each. All but the first are the copy's value less the upright image's own.

    Attributes:
        steadiness: the cosine of an image and its copy.
        huddle: the cosine to other classes. It rises where turned images all look strange.
        intrusion: the highest cosine to another class. It rises where direction is the class.
        kinship: the cosine to the other images of its class.
        margin: of its class's score over the next, from the upright images but its own.
        benefit: the upright image's margin when it is left out, with this turn's copies learned.
    """

    steadiness: Array
    huddle: Array
    intrusion: Array
    kinship: Array
    margin: Array
    benefit: Array


def size(problem: Problem) -> Size:
    shots = problem.targets.sum(axis=0)
    present, logs = shots > 0, jnp.log(jnp.clip(shots, 1, 20))
    return Size(
        scarcity=2 * jnp.mean(1 / jnp.maximum(shots, 1), where=present) - 1,
        plenty=jnp.mean(logs, where=present) / 1.5 - 1,
        inequality=jnp.std(logs, where=present),
        narrowness=4 / present.sum() - 1,
        fewness=4 / shots.sum(),
    )


def view_signs(problem: Problem) -> ViewSigns:
    grams, (same, apart) = problem.upright, problem.pairs
    centred = grams - _mean(grams, apart)[:, None, None]
    scatter = jnp.sqrt(_mean(centred**2, apart) + 1e-3)
    standard = centred / scatter[:, None, None]
    together = standard.mean(axis=0)
    own = _mean(jnp.diagonal(problem.grams[:, :, :, 0], axis1=-2, axis2=-1), problem.mask)
    own = own[:, 1:] if own.shape[1] > 1 else own  # With no copies, as if they were the images.
    return ViewSigns(
        spread=3 * problem.spreads - 1,
        log_spread=jnp.log(jnp.maximum(problem.spreads, 1e-3)) / 2 + 1,
        scatter=jnp.log(scatter) + 2,
        separation=jnp.arcsinh(_mean(standard, same, PRIOR_COUNT)),
        consensus=_mean(standard * together, apart),
        steadiest=2 * own.max(axis=1) - 1,
        steadiness=2 * own.mean(axis=1) - 1,
    )


def turn_signs(problem: Problem, kernel: Array, ridge: Array) -> TurnSigns:
    """`kernel` [1 + K, S, 1 + K, S] is the weighted sum of the Gram matrices."""
    (same, apart), mask, labels = problem.pairs, problem.mask, problem.labels
    to_upright, rivals = kernel[:, :, 0], problem.targets.any(axis=0) & (problem.targets == 0)
    inverse = spd_inverse(to_upright[0] + problem.rest(ridge))
    dual, rows = inverse @ labels, to_upright + mask
    leverage = (rows * inverse).sum(axis=-1) / jnp.diag(inverse)
    scores = rows @ dual - leverage[..., None] * dual

    def with_copies(across: Array, among: Array) -> Array:
        rest, across = problem.rest(ridge), across + jnp.outer(mask, mask)
        inverse = spd_inverse(jnp.block([[to_upright[0] + rest, across.T], [across, among + rest]]))
        duals = inverse @ jnp.tile(labels, (2, 1))
        return labels - held_out_errors(inverse, duals.reshape(2, *labels.shape))

    def margin(scores: Array) -> Array:
        own = (scores * problem.targets).sum(axis=-1)
        return problem.tested * (own - scores.max(axis=-1, where=rivals, initial=-1))

    def change(x: Array) -> Array:
        return jnp.arcsinh(_CHANGE_SCALE * (x[1:] - x[0]))

    def mean(x: Array, others: Array) -> Array:
        return (x * others).sum(axis=-1) / jnp.maximum(others.sum(axis=-1), 1)

    among = jnp.einsum("kikj->kij", kernel)
    learned = jax.vmap(with_copies)(to_upright[1:], among[1:])
    return TurnSigns(
        steadiness=2 * jnp.diagonal(to_upright[1:], axis1=1, axis2=2) - 1,
        huddle=change(mean(among, apart)),
        intrusion=change(to_upright.max(axis=-1, where=apart, initial=-1)),
        kinship=change(mean(to_upright, same)),
        margin=change(margin(scores)),
        benefit=change(margin(jnp.concatenate([scores[:1], learned]))),
    )


def _mean(x: Array, chosen: Array, more: float = TINY) -> Array:
    """Over the last axes, which `chosen` covers."""
    return jnp.tensordot(x, chosen.astype(x.dtype), chosen.ndim) / (chosen.sum() + more)
