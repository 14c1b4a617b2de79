"""The original vision transformer (Dosovitskiy et al. 2021), from transformers."""

from sbmtl_jax.nets.pretrained import Loaded, Pretrained
from sbmtl_jax.nets.transformer import RENAMES, read_transformer

_ANCHOR = r"(encoder\.layer|layers)\.0\.layernorm_before\.weight"


def read(pretrained: Pretrained) -> Loaded | None:
    if (tensors := pretrained.tensors("vit", _ANCHOR, RENAMES)) is None:
        return None
    net, params = read_transformer(pretrained.config, tensors, "gelu", 1e-12)
    return Loaded(net, params, {}, (0.5,) * 3, (0.5,) * 3, net.grid * net.patch)
