"""The shipped models, on any encoders."""

from collections.abc import Sequence

from sbmtl_jax.method.anyway.gnn import AnyWayGNN
from sbmtl_jax.method.anyway.probe import Probe
from sbmtl_jax.method.edits import at_their_own_sizes
from sbmtl_jax.method.paper.fine_tune import FineTune
from sbmtl_jax.method.paper.inner_loop import InnerLoop
from sbmtl_jax.method.parts import Branch, Encoder
from sbmtl_jax.method.pipeline import Pipeline

_RESNET, _DINOV2 = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
# Each model's own encoders, and whether it fine-tunes those that can be.
SHIPPED = {
    "base": ((_RESNET, _DINOV2), True),
    "large": (("facebook/dinov2-base", "google/siglip2-base-patch16-224"), False),
    "small": ((_RESNET,), True),
    "fast": ((_RESNET,), False),
}
_LOOP = InnerLoop("adam", 0.005, batch_size=16, epochs=8, max_steps=12)
_SHARE_OF_FEATURES_THAT_KNOW_OBJECTS = (0.2, 0.92)


def anyway(encoders: Sequence[Encoder], fine_tunes: bool) -> Pipeline:
    """One probe on all the encoders, under the any-way GNN."""
    name = "joint" if len(encoders) > 1 else encoders[0].name
    shares = Probe.last_view_share
    if any(encoder.knows_objects for encoder in encoders):
        shares = _SHARE_OF_FEATURES_THAT_KNOW_OBJECTS
    branches: list[Branch] = [
        Probe(name=f"{name}_probe", encoders=tuple(encoders), last_view_share=shares)
    ]
    for i, encoder in enumerate(e for e in encoders if fine_tunes and e.tunable):
        branches.append(FineTune(name=f"tuned{i or ''}", encoders=(encoder,), loop=_LOOP))
    return at_their_own_sizes(Pipeline(tuple(branches), AnyWayGNN(doubts_strangers=True)))
