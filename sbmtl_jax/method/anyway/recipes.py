"""The shipped models, on any encoders."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from sbmtl_jax.method import edits
from sbmtl_jax.method.anyway.adapters import Adapters
from sbmtl_jax.method.anyway.gnn import AnyWayGNN
from sbmtl_jax.method.anyway.prior import LearnedPrior
from sbmtl_jax.method.anyway.probe import Probe
from sbmtl_jax.method.encoders import ViTViews
from sbmtl_jax.method.parts import Branch, Encoder
from sbmtl_jax.method.pipeline import Pipeline


class Shipped(NamedTuple):
    """Without an `image_size`, each encoder reads its own."""

    sources: tuple[str, ...]
    fine_tunes: bool
    image_size: int | None = None


_SMALL = ("facebook/dinov2-small",)
SHIPPED = {
    "large": Shipped(("facebook/dinov2-base", "google/siglip2-base-patch16-224"), True),
    "base": Shipped(_SMALL, True),
    "small": Shipped(_SMALL, False, 168),
    "fast": Shipped(_SMALL, False, 112),
}
_SHARE_OF_FEATURES_THAT_KNOW_OBJECTS = (0.2, 0.92)


def anyway(
    encoders: Sequence[Encoder], fine_tunes: bool, prior: LearnedPrior | None = LearnedPrior()
) -> Pipeline:
    """One probe on all the encoders, under the any-way GNN.

    If it `fine_tunes`, the first transformer also gets adapters, which need the prior's advice.
    """
    probe = Probe(name="probe", encoders=tuple(encoders), prior=prior)
    if not prior and any(encoder.knows_objects for encoder in encoders):
        probe = dataclasses.replace(probe, last_view_share=_SHARE_OF_FEATURES_THAT_KNOW_OBJECTS)
    branches: list[Branch] = [probe]
    transformers = [encoder for encoder in encoders if isinstance(encoder, ViTViews)]
    if fine_tunes and prior and transformers:
        branches.append(Adapters(name="tuned", encoders=(transformers[0],)))
    head = AnyWayGNN(tuned_share=None, doubts_strangers=True)
    return edits.at_their_own_sizes(Pipeline(tuple(branches), head))
