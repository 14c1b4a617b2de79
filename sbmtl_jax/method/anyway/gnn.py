"""The any-way score GNN: one set of weights for any classes, shots and mix of queries.

Its state is one logit for each (query, class), and every weight is shared among them, so it
cannot tell classes or queries apart by their order or their number.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.method.algebra import full_precision, spd_inverse
from sbmtl_jax.method.parts import Head, hide_absent_classes
from sbmtl_jax.types import Evidence, Graph, Scores

# Where the temperature of ridge scores starts, before the support set says otherwise.
_TEMPERATURES = tuple(2 ** (i / 3) for i in range(-3, 19))
_USUAL_TEMPERATURE = 7.0


def fuse(evidence: Evidence, tuned_share: float) -> Scores:
    """The probe's scores, plus a share of every other branch's probabilities."""
    (probe,) = (scores for scores in evidence.scores.values() if scores.graph is not None)
    present, queries = evidence.targets.any(axis=0), probe.queries
    for scores in evidence.scores.values():
        if scores.graph is None:
            queries += tuned_share * (
                nn.softmax(scores.queries, where=present) - present / present.sum()
            )
    return probe._replace(queries=queries)


class _MLP(nn.Module):
    """From features that broadcast together to one number each. It starts at zero."""

    width: int

    @nn.compact
    def __call__(self, features: Sequence[Array]) -> Array:
        x = jnp.stack(jnp.broadcast_arrays(*features), axis=-1)
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(x)[..., 0]


class AnyWayGNN(Head):
    """Calibrates each query's scores alone; then, if transductive, passes messages among them.

    Attributes:
        rounds: of message passing. With none it is its own input, calibrated.
        shortlist: how many of a query's best classes the messages may reorder.
        tuned_share: see `fuse`.
    """

    rounds: int = 6
    width: int = 40
    shortlist: int = 8
    tuned_share: float = 0.1
    independent = True
    calibrated = True

    @nn.compact
    @full_precision
    def __call__(self, evidence: Evidence) -> Array:
        scores, targets = fuse(evidence, self.tuned_share), evidence.targets
        assert scores.graph is not None
        fitted, context = _support_summary(scores.support, targets)
        best = lax.top_k(hide_absent_classes(scores.queries, targets), 2)[0]
        nearest = hide_absent_classes(scores.graph.to_classes, targets).max(axis=1)
        own = [3 * best[:, 0], 3 * (best[:, 0] - best[:, 1]), 3 * nearest]
        correction = jnp.tanh(_MLP(self.width, name="calibration")([*own, *context]))
        logits = hide_absent_classes(
            scores.queries * jnp.exp(fitted + correction)[:, None], targets
        )
        if not (self.transductive and self.rounds):
            return logits
        # The calibration is trained for queries alone, so that one set of weights serves both uses.
        return self._pass_messages(lax.stop_gradient(logits), scores, evidence, context)

    def _pass_messages(
        self, start: Array, scores: Scores, evidence: Evidence, context: list[Array]
    ) -> Array:
        graph, mask, present = scores.graph, evidence.query_mask, evidence.targets.any(axis=0)
        assert graph is not None
        ways, others = present.sum(), mask & ~jnp.eye(len(mask), dtype=bool)
        count = mask.sum() - 1
        operators = self._operators(graph, others)
        shortlist = lax.top_k(start, min(self.shortlist, len(present)))[1]
        candidate = present[shortlist]

        def pick(x: Array) -> Array:
            return jnp.take_along_axis(x, shortlist, axis=-1)

        def lead(x: Array) -> Array:
            x = pick(x)
            return x - x.max(axis=1, keepdims=True, where=candidate, initial=-jnp.inf)

        closest = graph.among_queries.max(axis=1, where=others, initial=0)[:, None]
        fixed = [3 * lead(scores.queries), 3 * pick(graph.to_classes), 3 * lead(graph.to_classes)]
        fixed += [pick(nn.softmax(start)), 3 * closest, jnp.log1p(count / ways) / 2, *context]
        # A query's score, less the mean of the others', shows a class that everything leans to.
        fixed.append(3 * pick(others @ scores.queries / (count + 4)))

        def one_round(update: _MLP, logits: Array, progress: Array) -> tuple[Array, Array]:
            beliefs = nn.softmax(logits)
            residuals = beliefs - present / ways - scores.queries
            smoothed = [scores.queries + operator @ residuals for operator in operators[:2]]
            votes = [operator @ beliefs for operator in operators[2:]]
            mass = others @ beliefs
            certainty = (others @ beliefs.max(axis=1) / (count + 1))[:, None]
            evenness = jnp.square(mass / (count + 1)).sum(axis=1, keepdims=True)
            messages = [
                *(3 * lead(x) for x in smoothed),
                *(2 * pick(x) - 1 for x in [*votes, beliefs]),
            ]
            messages += [lead(x) for x in votes]
            messages += [pick(jnp.log((mass + 1) / (count / ways + 1))), certainty, 2 * evenness]
            agreement = mask @ (beliefs * votes[1]).sum(axis=1) / (count + 1)
            change = 3 * update([*messages, 2 * agreement - 1, *fixed, progress])
            # Classes off the shortlist gain on none that is on it. A lone query gets no message.
            change -= change.min(axis=1, keepdims=True, where=candidate, initial=jnp.inf)
            change = jnp.where(candidate & (count > 0), change, 0)
            logits = start.at[jnp.arange(len(start))[:, None], shortlist].add(change)
            return logits, logits

        rounds = nn.scan(one_round, variable_broadcast="params", split_rngs={"params": False})
        logits, _ = rounds(
            _MLP(self.width, name="update"),
            start,
            jnp.linspace(-1, 1, self.rounds, dtype=start.dtype),
        )
        return logits

    def _operators(self, graph: Graph, others: Array) -> list[Array]:
        """Two leave-one-out ridge smoothers and two softmaxes over similarity, each [Q, Q]."""
        linked, identity = others & others.T, jnp.eye(len(others), dtype=bool)
        covariance = jnp.where(linked | identity, graph.covariance, 0)
        operators = []
        for noise in (0.15, 1.5):
            inverse = spd_inverse(covariance + noise * identity)
            operators.append(identity - inverse / jnp.diag(inverse)[:, None])
        for sharpness in (8, 24):
            operators.append(nn.softmax(sharpness * graph.among_queries, where=others))
        return operators


def _support_summary(scores: Array, targets: Array) -> tuple[Array, list[Array]]:
    """Returns the log temperature that fits the leave-one-out scores, and how well they do."""
    shots = targets.sum(axis=0)
    ways = jnp.count_nonzero(shots)
    typical_shots = ways / jnp.where(shots > 0, 1 / jnp.maximum(shots, 1), 0).sum()
    # The only image of a class has no honest score. The rest count so that classes are equal.
    weights = targets @ jnp.where(shots > 1, typical_shots / jnp.maximum(shots, 1), 0)
    own = (scores * targets).sum(axis=1)

    def log_likelihood(temperature: Array) -> Array:
        return weights @ (
            temperature * own
            - nn.logsumexp(hide_absent_classes(temperature * scores, targets), axis=1)
        )

    temperatures = jnp.array(_TEMPERATURES, scores.dtype)
    log_prior = -jnp.square(jnp.log(temperatures / _USUAL_TEMPERATURE))
    fitted = nn.softmax(lax.map(log_likelihood, temperatures, batch_size=11) + log_prior) @ jnp.log(
        temperatures
    )
    rival = hide_absent_classes(scores, targets).max(axis=1, where=targets == 0, initial=-1)
    total = weights.sum() + 4
    return fitted, [
        fitted - jnp.log(_USUAL_TEMPERATURE),
        3 * (weights @ own) / total,
        3 * (weights @ (own - rival)) / total,
        2 / typical_shots - 1,
        jnp.log(jnp.minimum(typical_shots, 32)) / 2 - 1,
        4 / jnp.minimum(ways, 10) - 1,
    ]
