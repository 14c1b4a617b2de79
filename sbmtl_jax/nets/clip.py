"""The image tower of CLIP (Radford et al. 2021), with its projection if the file has it."""

from sbmtl_jax.nets.pretrained import Loaded, Pretrained
from sbmtl_jax.nets.transformer import RENAMES, read_transformer

_ANCHOR = r"(vision_model\.)?embeddings\.class_embedding"
_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def read(pretrained: Pretrained) -> Loaded | None:
    if (tensors := pretrained.tensors("clip(_vision_model)?", _ANCHOR, RENAMES)) is None:
        return None
    net, params = read_transformer(pretrained.config, tensors, "quick_gelu", 1e-5, first_norm=True)
    params["first_norm"] = tensors.affine("pre_layrnorm")
    if "visual_projection.weight" in tensors:
        params["projection"] = tensors.dense("visual_projection")
        net = net.clone(projection=len(params["projection"]["bias"]))
    return Loaded(net, params, {}, _MEAN, _DEVIATION, net.grid * net.patch)
