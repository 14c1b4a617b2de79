"""The image tower of SigLIP (Zhai et al. 2023) and of SigLIP 2 at a fixed size."""

import numpy as np

from sbmtl_jax.nets.pretrained import Loaded, Pretrained
from sbmtl_jax.nets.transformer import RENAMES, read_transformer

_ANCHOR = r"(vision_model\.)?head\.probe"


def read(pretrained: Pretrained) -> Loaded | None:
    if (tensors := pretrained.tensors("siglip(_vision_model)?", _ANCHOR, RENAMES)) is None:
        return None
    net, params = read_transformer(pretrained.config, tensors, "gelu_pytorch_tanh", 1e-6)
    kernels = np.split(tensors["head.attention.in_proj_weight"].T, 3, axis=1)
    biases = np.split(tensors["head.attention.in_proj_bias"], 3)
    params["pool"] = {
        "probe": tensors["head.probe"][0],
        "norm2": tensors.affine("head.layernorm"),
        **{name: tensors.dense(f"head.{name}") for name in ("output", "fc1", "fc2")},
        **{
            name: {"kernel": kernel, "bias": bias}
            for name, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True)
        },
    }
    return Loaded(net, params, {}, (0.5,) * 3, (0.5,) * 3, net.grid * net.patch)
