"""Every built-in family of encoders and every method. Each is imported when it is first used."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from sbmtl_jax.errors import check_choice

# A module of `nets` that has a `read`, and the class of `method.encoders` for its network.
FAMILIES = {
    "resnet": "ResNetViews",
    "convnext": "Views",
    "dinov2": "ViTViews",
    "vit": "ViTViews",
    "siglip": "ViTViews",
    "clip": "ViTViews",
}


class Method(NamedTuple):
    """A name for tables, and the function in `method` that rearranges a model's pipeline.

    Attributes:
        transductive: whether it is nothing without the other queries.
    """

    title: str
    function: str
    transductive: bool = False

    @property
    def arrange(self) -> Callable[[Any], Any]:
        return pkgutil.resolve_name(f"sbmtl_jax.method.{self.function}")


# In the order of the tables.
METHODS = {
    "simpleshot": Method("SimpleShot", "baselines.simpleshot:arrange"),
    "logistic": Method("Logistic regression", "baselines.logistic:arrange"),
    "protonet": Method("ProtoNet", "baselines.protonet:arrange"),
    "protonet_fwt": Method("ProtoNet+FWT", "baselines.protonet:with_noise"),
    "metaopt": Method("MetaOpt", "baselines.metaopt:arrange"),
    "bdcspn": Method("BD-CSPN", "baselines.bdcspn:BDCSPN.arrange", True),
    "laplacianshot": Method("LaplacianShot", "baselines.bdcspn:LaplacianShot.arrange", True),
    "ptmap": Method("PT-MAP", "baselines.ptmap:PTMAP.arrange", True),
    "tim": Method("TIM", "baselines.tim:TIM.arrange", True),
    "alpha_tim": Method("α-TIM", "baselines.tim:AlphaTIM.arrange", True),
    "ft_last1": Method("FT Last1", "paper.recipes:ft_last1"),
    "transft": Method("TransFT", "paper.recipes:transft", True),
    "all_embed": Method("All Embed", "baselines.all_embed:arrange"),
    "ims_f": Method("IMS-f", "baselines.ims:arrange"),
    "linear_mtl": Method("Linear MTL", "paper.recipes:linear_mtl"),
    "sbmtl": Method("SB-MTL", "paper.recipes:as_trained"),
}

_SHARED_MODULES = (
    *("nets.transformer", "method.pipeline", "method.encoders", "method.softmax_sum"),
    *("method.paper.inner_loop", "method.paper.fine_tune", "method.paper.score_gnn"),
    *("method.anyway.probe", "method.anyway.prior", "method.anyway.adapters"),
    *("method.anyway.gnn", "method.baselines.transductive"),
)


def find_method(name: str) -> Method:
    check_choice("--method", name, list(METHODS))
    return METHODS[name]


@functools.cache
def built_in_parts() -> dict[str, type]:
    """The classes that a model file may name: the public dataclasses of the modules above."""
    names = [*_SHARED_MODULES, *(f"nets.{family}" for family in FAMILIES)]
    names += [f"method.{method.function.partition(':')[0]}" for method in METHODS.values()]
    return {
        name: part
        for module in (importlib.import_module(f"sbmtl_jax.{name}") for name in names)
        for name, part in vars(module).items()
        if isinstance(part, type) and dataclasses.is_dataclass(part)
        if part.__module__ == module.__name__ and not name.startswith("_")
    }
