"""The model that each `--method` of `sbmtl train` starts from."""

from sbmtl_jax.config import TrainConfig
from sbmtl_jax.method import edits
from sbmtl_jax.method.anyway.recipes import SHIPPED, anyway
from sbmtl_jax.method.baselines.metaopt import metaopt
from sbmtl_jax.method.baselines.protonet import FEATURE_NOISE, protonet
from sbmtl_jax.method.encoders import ResNetEncoder
from sbmtl_jax.method.paper.inner_loop import InnerLoop
from sbmtl_jax.method.paper.recipes import from_pretrained, sbmtl
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.nets.resnet import ResNet
from sbmtl_jax.runtime.encoders import load_encoders


def make_pipeline(config: TrainConfig) -> tuple[Pipeline, dict]:
    """Also returns the variables of its pretrained encoders, by name."""
    method, ways = config.method, config.episode.most_ways
    rate, share = config.inner_rates
    loop = InnerLoop(config.inner_optimizer, rate, block_share=share)
    if method in SHIPPED:
        sources, fine_tunes, size = SHIPPED[method]
        encoders, variables = load_encoders(config.encoders or sources)
        size = config.image_size or (None if config.encoders else size)
        return edits.with_image_size(anyway(encoders, fine_tunes), size), variables
    if config.encoders:
        encoders, variables = load_encoders(config.encoders)
        pipeline = from_pretrained(encoders, config.adapted_blocks, ways, loop)
        return edits.with_image_size(pipeline, config.image_size), variables
    size, net = config.image_size or 224, ResNet(tuple(config.depths), config.width)
    if method == "sbmtl":
        return sbmtl(net, config.adapted_blocks, ways, size, loop), {}
    noise = FEATURE_NOISE if method == "protonet_fwt" else ()
    encoder = ResNetEncoder(name=method, net=net, feature_noise=noise)
    return (metaopt if method == "metaopt" else protonet)((encoder,), size), {}
