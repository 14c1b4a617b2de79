"""Gradients written by hand, without losing forward mode as `jax.custom_vjp` does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_primitive = Primitive("multilinear")


def with_pullbacks(function: Callable[..., Array], *pullbacks: Callable) -> Callable[..., Array]:
    """For a function that is linear in each argument, and closes over no traced array.

    `pullbacks[i](cotangent, *the other arguments)` is the gradient in argument i.
    """
    return functools.partial(_primitive.bind, function=jax.jit(function), pullbacks=pullbacks)


def _run(*arguments: Any, function: Callable, pullbacks: tuple) -> Array:
    return function(*arguments)


def _shape(*arguments: Any, **forms: Any) -> Any:
    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments)
    output = forms["function"].eval_shape(*shapes)
    return arguments[0].update(shape=output.shape, dtype=output.dtype, weak_type=False)


def _derivative(arguments: tuple, tangents: tuple, **forms: Any) -> tuple[Array, Array]:
    terms = (
        _primitive.bind(*arguments[:i], tangent, *arguments[i + 1 :], **forms)
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    )
    return _primitive.bind(*arguments, **forms), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *arguments: Any, function: Callable, pullbacks: tuple) -> list:
    others = [x for x in arguments if not ad.is_undefined_primal(x)]
    return [
        pullback(ad.instantiate_zeros(cotangent), *others) if ad.is_undefined_primal(x) else None
        for x, pullback in zip(arguments, pullbacks, strict=True)
    ]


def _batch(arguments: tuple, axes: tuple, function: Callable, pullbacks: tuple) -> tuple:
    def batched(i: int) -> Callable:
        each = jax.vmap(pullbacks[i], (0, *axes[:i], *axes[i + 1 :]), axes[i] or 0)
        return each if axes[i] is not None else lambda *given: each(*given).sum(axis=0)

    whole = with_pullbacks(jax.vmap(function, tuple(axes)), *map(batched, range(len(axes))))
    return whole(*arguments), 0


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_shape)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_primitive] = _derivative
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
