"""What the other queries tell a query about each class on its shortlist.

Every input is [Q, K] for a shortlist of K classes, or broadcasts to that, and has about unit size.
The order of the fields is that of the stored weights. A lead is a value less the shortlist's best.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.method.algebra import spd_inverse
from sbmtl_jax.method.anyway.task import PRIOR_COUNT, SCORE_SCALE, Task
from sbmtl_jax.types import Graph

_RIDGE_NOISES, _VOTE_SHARPNESSES = (0.15, 1.5), (8, 24)


class Shortlist(NamedTuple):
    """Each query's best classes, [Q, K], and whether each is a class and not padding."""

    classes: Array
    real: Array

    @classmethod
    def of(cls, logits: Array, present: Array, size: int) -> "Shortlist":
        classes = lax.top_k(logits, min(size, len(present)))[1]
        return cls(classes, present[classes])

    def pick(self, x: Array) -> Array:
        return jnp.take_along_axis(x, self.classes, axis=-1)

    def lead(self, x: Array) -> Array:
        x = self.pick(x)
        return x - x.max(axis=1, keepdims=True, where=self.real, initial=-jnp.inf)


class Neighbours(NamedTuple):
    """The graph among the queries.

    Attributes:
        mask: [Q], false for padding.
        others: [Q, Q], true where the column is another query, and not padding.
        smoothers: each [Q, Q]. I − diag(C⁻¹)⁻¹ C⁻¹ with C the scores' covariance plus a noise,
            which predicts a query's residual from the others' as a Gaussian process would.
        voters: each [Q, Q], a softmax over the others' cosines; a broad one, then a sharp one.
    """

    mask: Array
    others: Array
    smoothers: list[Array]
    voters: list[Array]

    @classmethod
    def of(cls, graph: Graph, mask: Array) -> "Neighbours":
        identity = jnp.eye(len(mask), dtype=bool)
        others = mask & ~identity
        covariance = jnp.where((others & others.T) | identity, graph.covariance, 0)
        inverses = (spd_inverse(covariance + noise * identity) for noise in _RIDGE_NOISES)
        smoothers = [identity - inverse / jnp.diag(inverse)[:, None] for inverse in inverses]
        voters = [nn.softmax(s * graph.among_queries, where=others) for s in _VOTE_SHARPNESSES]
        return cls(mask, others, smoothers, voters)

    @property
    def company(self) -> Array:
        """How many other queries each has."""
        return self.mask.sum() - 1


class Setting(NamedTuple):
    """What no round changes.

    Attributes:
        score_lead: of the probe's scores.
        likeness, likeness_lead: the cosine to the class's mean.
        first_belief: the probability that the query got alone.
        nearest_query: its highest cosine to another query.
        crowd: the log of the other queries for each class.
        common_score: the others' mean score, which shows a class that everything leans to.
    """

    score_lead: Array
    likeness: Array
    likeness_lead: Array
    first_belief: Array
    nearest_query: Array
    crowd: Array
    task: Task
    common_score: Array


class Messages(NamedTuple):
    """What follows from the current beliefs P = softmax(logits), [Q, W].

    Attributes:
        smoothed_leads: of s + smoother (P − 1/W − s), the scores had the others been labelled P.
        votes, vote_leads: voter P.
        belief: the query's own P.
        mass: the log of the others' P summed, over an equal share.
        certainty: the others' mean highest P.
        concentration: the sum of squares of their mean P, which is 1 if all are of one class.
        agreement: how far beliefs match the sharp votes, over all queries.
    """

    smoothed_leads: list[Array]
    votes: list[Array]
    belief: Array
    vote_leads: list[Array]
    mass: Array
    certainty: Array
    concentration: Array
    agreement: Array


def setting(
    logits: Array,
    scores: Array,
    graph: Graph,
    task: Task,
    present: Array,
    shortlist: Shortlist,
    neighbours: Neighbours,
) -> Setting:
    others, company = neighbours.others, neighbours.company
    nearest = graph.among_queries.max(axis=1, keepdims=True, where=others, initial=0)
    return Setting(
        score_lead=SCORE_SCALE * shortlist.lead(scores),
        likeness=SCORE_SCALE * shortlist.pick(graph.to_classes),
        likeness_lead=SCORE_SCALE * shortlist.lead(graph.to_classes),
        first_belief=shortlist.pick(nn.softmax(logits)),
        nearest_query=SCORE_SCALE * nearest,
        crowd=jnp.log1p(company / present.sum()) / 2,
        task=task,
        common_score=SCORE_SCALE * shortlist.pick(others @ scores / (company + PRIOR_COUNT)),
    )


def messages(
    logits: Array, scores: Array, present: Array, shortlist: Shortlist, neighbours: Neighbours
) -> Messages:
    others, company, ways = neighbours.others, neighbours.company, present.sum()
    beliefs, queries = nn.softmax(logits), company + 1
    residuals = beliefs - present / ways - scores
    smoothed = [scores + smoother @ residuals for smoother in neighbours.smoothers]
    _, sharp_votes = votes = [voter @ beliefs for voter in neighbours.voters]
    mass = others @ beliefs
    return Messages(
        smoothed_leads=[SCORE_SCALE * shortlist.lead(x) for x in smoothed],
        votes=[_signed(shortlist.pick(x)) for x in votes],
        belief=_signed(shortlist.pick(beliefs)),
        vote_leads=[shortlist.lead(x) for x in votes],
        mass=shortlist.pick(jnp.log((mass + 1) / (company / ways + 1))),
        certainty=(others @ beliefs.max(axis=1) / queries)[:, None],
        concentration=2 * jnp.square(mass / queries).sum(axis=1, keepdims=True),
        agreement=_signed(neighbours.mask @ (beliefs * sharp_votes).sum(axis=1) / queries),
    )


def _signed(share: Array) -> Array:
    return 2 * share - 1
