import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sbmtl_jax.nets import layers
from sbmtl_jax.nets.resnet import ResNet, init_resnet
from tests.tiny import assert_close, normal, with_gradients


@pytest.mark.parametrize("side", [6, 7])
def test_max_pool_equals_flax(side):
    x = normal(0, 2, side, side, 3)
    expected = with_gradients(lambda x: nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))), x)
    assert_close(with_gradients(layers.max_pool, x), expected)


def test_normalisation_has_the_gradient_of_its_formula_and_ignores_padding():
    x, scale, bias, mask = normal(0, 7, 3) + 2, normal(1, 3), normal(2, 3), np.arange(7) < 5

    def ours(x, scale, bias):
        return layers.standardize(x, *layers.moments(x, mask), scale, bias)

    def formula(x, scale, bias):
        return (x - x[:5].mean(axis=0)) / jnp.sqrt(x[:5].var(axis=0) + 1e-5) * scale + bias

    assert_close(with_gradients(ours, x, scale, bias), with_gradients(formula, x, scale, bias))


@pytest.mark.parametrize(
    ("net", "count"), [(ResNet(), 4_905_792), (ResNet((2, 2, 2, 2)), 11_176_512)]
)
def test_resnet_10_and_18_have_their_known_sizes(net, count):
    shapes = jax.eval_shape(lambda: init_resnet(net, jax.random.key(0)))
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == count


@pytest.mark.parametrize("length", [1, 16, 37])
def test_softmax_and_gelu_equal_flax(length):
    x = 40 * normal(0, 3, length)
    assert_close(with_gradients(layers.softmax, x), with_gradients(nn.softmax, x))
    exact = with_gradients(lambda x: nn.gelu(x, approximate=False), x / 20)
    assert_close(with_gradients(layers.gelu, x / 20), exact)
