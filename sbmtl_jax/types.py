"""What passes between the parts of the pipeline.

Shapes are for one episode: S support images, Q queries and W classes (ways).
"""

import enum
from typing import Any, NamedTuple

from jax import Array

# {"encoders": {name: {"params": ..., "statistics": ...}}, "branches": {name: ...}, "head": ...}
Weights = dict[str, Any]
# For each encoder's name, its outputs by name, each with one row an image.
Embedding = dict[str, dict[str, Array]]
# Where an embedding holds the images themselves, for a branch that reads them: {"pixels": ...}.
FRAMES = "frames"
# The output of an encoder that holds the views of a support set's turned copies.
TURNED = "turned"
# For each encoder's name, the means and variances that its trunk normalises with.
Statistics = dict[str, Any]


class Normalization(enum.StrEnum):
    """Whose statistics batch normalisation uses. In the inner loop it is always each batch's."""

    STORED = "stored"  # The trunks keep those of their training; adapted blocks, as SUPPORT.
    SUPPORT = "support"
    QUERIES = "queries"  # The support set has its own, and the queries theirs.
    EPISODE = "episode"  # Of the support set and the queries together.

    @property
    def reads_queries(self) -> bool:
        return self in (Normalization.QUERIES, Normalization.EPISODE)

    @property
    def adapts_to_queries(self) -> bool:
        return self is Normalization.EPISODE

    @property
    def has_fixed_trunks(self) -> bool:
        """Whether an image's embedding is the same in every episode."""
        return self is Normalization.STORED


class Advice(NamedTuple):
    """What a branch found in a support set, for the branches after it.

    Attributes:
        scores: [S, W], each image's when it is left out.
        trust: [8], how far each turn of an image keeps its class, from 0 to 1.
    """

    scores: Array
    trust: Array


class Support(NamedTuple):
    """The embedded support set.

    Attributes:
        embedding: S rows.
        targets: [S, W] one-hot labels. A row of zeros is padding, and so is a column of zeros.
        augmented: for adapting only, V augmented copies of the whole set: V × S rows.
        groups: [S], equal for images that are no test of each other, such as near copies.
    """

    embedding: Embedding
    targets: Array
    augmented: Embedding | None = None
    groups: Array | None = None
    advice: Advice | None = None


class State(NamedTuple):
    """A pipeline adapted to a support set.

    Attributes:
        branches: by name, what each branch learned.
        targets: [S, W], as in `Support`.
        doubt: a gain and a shift, from an image's unfamiliarity to the logit that it has no class.
    """

    branches: dict[str, Any]
    targets: Array
    doubt: Any = None


class Graph(NamedTuple):
    """How alike the images of an episode are, as the probe sees them.

    Attributes:
        to_classes: [Q, W] cosine similarities of the queries and each class's mean.
        among_queries: [Q, Q] the same among the queries.
        covariance: [Q, Q] of the queries' scores, given the support set.
    """

    to_classes: Array
    among_queries: Array
    covariance: Array


class Scores(NamedTuple):
    """What one branch says of an episode: [S, W] for the support set, [Q, W] for the queries."""

    support: Array
    queries: Array
    graph: Graph | None = None


class Evidence(NamedTuple):
    """All that a head sees.

    Attributes:
        scores: by branch name.
        targets: [S, W], as in `Support`.
        query_mask: [Q], false for padding.
        groups: [graphs, queries in a graph] indices, or None for one query a graph.
    """

    scores: dict[str, Scores]
    targets: Array
    query_mask: Array
    groups: Array | None = None


class Answers(NamedTuple):
    """What a classifier says of its queries.

    Attributes:
        probabilities: [Q, W].
        unfamiliarity: [Q], higher for an image that is less like the support set.
    """

    probabilities: Array
    unfamiliarity: Array
