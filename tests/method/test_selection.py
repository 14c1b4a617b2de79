import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sbmtl_jax.method.baselines.ims import select
from sbmtl_jax.method.encoders import ResNetEncoder, ViTViews
from sbmtl_jax.nets.transformer import ViT
from tests import tiny


def test_ims_keeps_each_encoders_best_block_while_the_loss_falls():
    costs = jnp.array([-1, -3, -3, -2, 4, 1, 1, -0.5, 0])
    chosen = select(lambda mask: mask @ costs, [[1, 2, 1], [1, 2], [1, 1]])
    assert chosen.tolist() == [0, 1, 1, 0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(("blocks", "class_token"), [(1, True), (3, True), (2, False)])
def test_a_split_transformer_gives_the_features_of_the_whole(blocks, class_token):
    net = ViT(12, depth=3, heads=2, hidden=8, patch=4, grid=4, class_token=class_token)
    whole, images = ViTViews(name="vit", net=net), tiny.normal(0, 3, 16, 16, 3)
    params, split = (
        tiny.shaken(jax.jit(whole.init)(jax.random.key(0))["params"]),
        whole.split(blocks),
    )

    @jax.jit
    def both(params):
        maps = split.embed(params, {}, images)[0]["maps"]
        top, _ = split.run_top(split.top_params(params), None, maps, None)
        return top, whole.final(whole.embed(params, {}, images)[0])

    tiny.assert_close(*both(params))
    assert split.whole() == whole


def test_feature_noise_has_its_deviations_and_touches_only_each_second_normalisation():
    encoder = ResNetEncoder(name="noisy", feature_noise=(0.3, 0.5))
    shapes = jax.eval_shape(encoder.init, jax.random.key(0))["params"]
    params = jax.tree.map(lambda x: np.ones(x.shape[-1:], np.float32), shapes)
    noisy = encoder.for_training(params, jax.random.key(0))
    norm = noisy["block3"]["conv2"]["norm"]
    assert np.std(norm["scale"]) == pytest.approx(0.3, rel=0.1)
    assert np.std(norm["bias"] - norm["scale"]) == pytest.approx(0.5, rel=0.1)
    assert sum((x != 1).any() for x in jax.tree.leaves(noisy)) == 8
    assert all((x == 1).all() for x in jax.tree.leaves(params))
