"""A function as a flat program of JAX's primitives, in the forms that jax2onnx converts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

_CALLS = ("jit", "custom_jvp_call", "remat2")


def portable(function: Callable, *shapes: jax.ShapeDtypeStruct) -> Callable[..., list]:
    """Traces it now. What depends on no input is computed, and what no output needs is dropped."""
    traced = jax.make_jaxpr(function)(*shapes)

    def inlined(*inputs: Any) -> list:
        with jax.ensure_compile_time_eval():
            return _run(traced, inputs)

    flat = jax.make_jaxpr(inlined)(*shapes)
    needed, kept = set(map(id, flat.jaxpr.outvars)), []
    for step in reversed(flat.jaxpr.eqns):
        if needed.intersection(map(id, step.outvars)):
            needed.update(map(id, step.invars))
            kept.append(step)
    return core.jaxpr_as_fun(flat.replace(jaxpr=flat.jaxpr.replace(eqns=kept[::-1])))


def _run(program: Any, inputs: Any) -> list:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variables: Any) -> list:
        return [x.val if isinstance(x, core.Literal) else values[x] for x in variables]

    for step in jaxpr.eqns:
        values.update(zip(step.outvars, _step(step, read(step.invars)), strict=True))
    return read(jaxpr.outvars)


def _step(step: Any, inputs: list) -> list:
    primitive, settings = step.primitive, step.params
    if platforms := settings.get("branches_platforms"):
        return _run(settings["branches"][platforms.index(None)], inputs[1:])
    if primitive.name == "cond" and not isinstance(inputs[0], jax.core.Tracer):
        return _run(settings["branches"][int(inputs[0])], inputs[1:])
    if primitive.name in _CALLS:
        return _run(settings.get("jaxpr") or settings["call_jaxpr"], inputs)
    if primitive.name == "multilinear":
        return _run(settings["function"].trace(*inputs).jaxpr, inputs)
    # `lax.map` over one row has no carry, and only adds an axis.
    if primitive.name == "scan" and settings["length"] == 1 and not settings["num_carry"]:
        fixed = settings["num_consts"]
        outputs = _run(settings["jaxpr"], [*inputs[:fixed], *(x[0] for x in inputs[fixed:])])
        return [x[None] for x in outputs]
    if primitive.name == "pad" and all(
        min(c) >= 0 and not c[2] for c in settings["padding_config"]
    ):
        return [_pad(inputs[0], inputs[1], settings["padding_config"])]
    outputs = primitive.bind(*inputs, **settings)
    return outputs if primitive.multiple_results else [outputs]


def _pad(x: Any, fill: Any, widths: tuple) -> jax.Array:
    """By concatenation, since jax2onnx 0.20 cannot pad when the size of the batch is open."""
    for axis, (before, after, _) in enumerate(widths):
        first, last = (
            jnp.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), fill) for n in (before, after)
        )
        x = jnp.concatenate([part for part in (first, x, last) if part.size], axis)
    return x
