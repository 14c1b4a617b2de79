"""DINOv2 (Oquab et al. 2023), also with registers (Darcet et al. 2023), from transformers."""

from sbmtl_jax.nets.pretrained import Loaded, Pretrained
from sbmtl_jax.nets.transformer import RENAMES, read_transformer

_ANCHOR = r"encoder\.layer\.0\.layer_scale1\.lambda1"


def read(pretrained: Pretrained) -> Loaded | None:
    if (tensors := pretrained.tensors("dinov2(_with_registers)?", _ANCHOR, RENAMES)) is None:
        return None
    pretrained.require(use_swiglu_ffn=False)
    net, params = read_transformer(pretrained.config, tensors, "gelu", 1e-6)
    if "embeddings.register_tokens" in tensors:
        params["registers"] = tensors["embeddings.register_tokens"][0]
        net = net.clone(registers=len(params["registers"]), antialias=True)
    return Loaded(net, params, {})
