import functools

import jax
import pytest

from sbmtl_jax.nets import layers
from sbmtl_jax.nets.cpu import convolution, winograd
from tests.tiny import assert_close, normal, with_gradients


def reference(x, kernel, stride=1):
    padding = [(len(kernel) // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout)


def assert_same(ours, theirs, *inputs):
    results = (jax.tree.leaves(with_gradients(f, *inputs)) for f in (ours, theirs))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("form", [convolution.matrix_conv, convolution.direct_conv])
@pytest.mark.parametrize(
    ("side", "size", "stride"), [(7, 3, 1), (6, 3, 2), (5, 3, 2), (6, 1, 2), (1, 3, 1), (9, 7, 2)]
)
def test_each_form_equals_lax_conv_in_value_and_gradient(form, side, size, stride):
    x, kernel = normal(0, 2, side, side + 1, 3), normal(1, size, size, 3, 4)
    assert_same(*(functools.partial(f, stride=stride) for f in (form, reference)), x, kernel)


# Whole tiles and ragged ones; then even chunks, a padded last chunk, and the kernel by rows.
@pytest.mark.parametrize(
    ("images", "height", "width", "chunk"),
    [(2, 8, 4, 2**20), (2, 3, 6, 2**20), (6, 7, 7, 2000), (7, 5, 5, 1000), (2, 7, 7, 100)],
)
def test_winograd_equals_lax_conv_in_value_and_gradient(images, height, width, chunk, monkeypatch):
    monkeypatch.setattr(convolution, "_CHUNK", chunk)
    x, kernel = normal(0, images, height, width, 5), normal(1, 3, 3, 5, 6)
    assert_same(convolution.winograd_conv, reference, x, kernel)


@pytest.mark.parametrize("stride", [1, 2])
def test_each_episode_may_have_a_kernel_of_its_own(stride):
    x, kernels = normal(0, 2, 8, 7, 7, 512), normal(1, 2, 3, 3, 512, 512)
    assert winograd.pays(x.shape[1:])
    ours = jax.vmap(
        lambda x, kernel: layers.convolve(
            x, kernel, stride=stride, adapted=True, precision="float32"
        )
    )

    def one_by_one(x, kernels):
        return jax.numpy.stack([reference(*pair, stride) for pair in zip(x, kernels, strict=True)])

    assert_same(ours, one_by_one, x, kernels)


def test_the_form_is_chosen_when_the_program_is_lowered():
    x, kernel = normal(0, 64, 28, 28, 64), normal(1, 3, 3, 64, 64)
    traced = layers.convolve.trace(x, kernel, stride=1, adapted=False, precision="float32")
    cpu, cuda = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert "stablehlo.convolution" not in cpu
    assert "stablehlo.convolution" in cuda and "stablehlo.while" not in cuda


@pytest.mark.parametrize(
    "form", [convolution.winograd_conv, functools.partial(convolution.direct_conv, stride=1)]
)
def test_the_forms_differentiate_forwards_and_twice(form):
    x, kernel = normal(0, 2, 5, 5, 3), normal(1, 3, 3, 3, 4)

    def derivatives(conv):
        def loss(*inputs):
            return jax.numpy.sin(conv(*inputs)).sum()

        tangents = (normal(2, *x.shape), normal(3, *kernel.shape))
        return jax.jit(lambda: jax.jvp(jax.value_and_grad(loss, (0, 1)), (x, kernel), tangents))()

    assert_close(derivatives(form), derivatives(reference), 1e-4)


def test_a_kernel_that_episodes_share_gets_the_sum_of_their_gradients():
    x, kernel = normal(0, 3, 2, 5, 5, 3), normal(1, 3, 3, 3, 4)
    assert_same(
        *(jax.vmap(f, (0, None)) for f in (convolution.winograd_conv, reference)), x, kernel
    )
