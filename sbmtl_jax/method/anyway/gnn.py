"""The any-way score GNN: one set of weights for any classes, shots and mix of queries.

Its state is one logit for each (query, class), and every weight is shared among them, so it
cannot tell classes or queries apart by their order or their number. From the scores s of a query,

    z₀ = τ × exp(tanh MLP(its best score, margin and likeness; the task)) × s

is its answer alone: calibrated, with the same best class. Each round of message passing then gives

    zₜ₊₁ = z₀ + Δ − min Δ        Δ = 3 × MLP(messages(zₜ), setting, t)

on the query's shortlist, so that no class off the list gains on one that is on it.
"""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.method.algebra import full_precision
from sbmtl_jax.method.anyway.messages import Neighbours, Shortlist, messages, setting
from sbmtl_jax.method.anyway.task import SCORE_SCALE, Task, summarize
from sbmtl_jax.method.anyway.trust import blend
from sbmtl_jax.method.parts import Head, hide_absent_classes
from sbmtl_jax.types import Evidence, Graph, Scores

_STEP_SIZE = 3


class _MLP(nn.Module):
    """From a tree of inputs that broadcast together to one number each. It starts at zero."""

    width: int

    @nn.compact
    def __call__(self, *inputs: Any) -> Array:
        x = jnp.stack(jnp.broadcast_arrays(*jax.tree.leaves(inputs)), axis=-1)
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(x)[..., 0]


class AnyWayGNN(Head):
    """Calibrates each query's scores alone; then, if transductive, passes messages among them.

    Attributes:
        rounds: of message passing. With none it is its own input, calibrated.
        shortlist: how many of a query's best classes the messages may reorder.
        tuned_share: of the probabilities of each branch that has no graph, added to the scores
            of the one that has. If None, it learns how far to trust them.
    """

    rounds: int = 6
    width: int = 40
    shortlist: int = 8
    tuned_share: float | None = 0.1
    independent = True
    calibrated = True
    fits_any_encoders = True

    @nn.compact
    @full_precision
    def __call__(self, evidence: Evidence) -> Array:
        ((scores, graph),) = ((s, s.graph) for s in evidence.scores.values() if s.graph is not None)
        targets = evidence.targets
        chex.assert_equal_shape([scores.support, targets])
        chex.assert_equal_shape([scores.queries, graph.to_classes])
        log_temperature, task = summarize(scores.support, targets)
        scores = self._with_the_tuned(scores, evidence, jnp.exp(log_temperature))

        best, second = lax.top_k(hide_absent_classes(scores.queries, targets), 2)[0].T
        likeness = hide_absent_classes(graph.to_classes, targets).max(axis=1)
        own = [SCORE_SCALE * x for x in (best, best - second, likeness)]
        correction = jnp.tanh(_MLP(self.width, name="calibration")(own, task))
        temperatures = jnp.exp(log_temperature + correction)[:, None]
        alone = hide_absent_classes(temperatures * scores.queries, targets)
        if not (self.transductive and self.rounds):
            return alone
        # The calibration is trained for queries alone, so that one set of weights serves both uses.
        return self._together(lax.stop_gradient(alone), scores.queries, graph, task, evidence)

    def _with_the_tuned(self, probe: Scores, evidence: Evidence, temperature: Array) -> Scores:
        present, share = evidence.targets.any(axis=0), self.tuned_share
        if share is None:
            trust = self.param("trust", nn.initializers.zeros, (2,))
        for tuned in (s for s in evidence.scores.values() if s.graph is None):
            if share is None:
                queries = blend(trust, probe, tuned, evidence.targets, temperature)
            else:
                beliefs = nn.softmax(tuned.queries, where=present)
                queries = probe.queries + share * (beliefs - present / present.sum())
            probe = probe._replace(queries=queries)
        return probe

    def _together(
        self, alone: Array, scores: Array, graph: Graph, task: Task, evidence: Evidence
    ) -> Array:
        present = evidence.targets.any(axis=0)
        shortlist = Shortlist.of(alone, present, self.shortlist)
        neighbours = Neighbours.of(graph, evidence.query_mask)
        fixed = setting(alone, scores, graph, task, present, shortlist, neighbours)
        rows = jnp.arange(len(alone))[:, None]

        def one_round(update: _MLP, logits: Array, progress: Array) -> tuple[Array, None]:
            heard = messages(logits, scores, present, shortlist, neighbours)
            change = _STEP_SIZE * update(heard, fixed, progress)
            change -= change.min(axis=1, keepdims=True, where=shortlist.real, initial=jnp.inf)
            # A lone query hears nothing.
            change = jnp.where(shortlist.real & (neighbours.company > 0), change, 0)
            return alone.at[rows, shortlist.classes].add(change), None

        rounds = nn.scan(one_round, variable_broadcast="params", split_rngs={"params": False})
        progress = jnp.linspace(-1, 1, self.rounds, dtype=alone.dtype)
        return rounds(_MLP(self.width, name="update"), alone, progress)[0]
