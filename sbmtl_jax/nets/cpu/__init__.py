"""The forms of a few layers that suit a CPU. Each equals its plain form, to rounding."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

# The pairs of the GNN's nodes that stay in the cache.
CACHED_PAIRS = 2**12


def on_a_cpu(form: Callable) -> Callable[[Callable], Callable]:
    """Gives a plain function a second form, which is chosen when a program is lowered for a CPU.

    Both take arrays by position and settings by keyword.
    """

    def decorate(plain: Callable) -> Callable:
        @functools.wraps(plain)
        def either(*arrays: Any, **settings: Any) -> Any:
            usual, cpu = (functools.partial(f, **settings) for f in (plain, form))
            # A form that is cut to fit a cache needs sizes, which an export may leave open.
            if any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(arrays) for n in x.shape):
                return usual(*arrays)
            return lax.platform_dependent(*arrays, cpu=cpu, default=usual)

        # So that layers of one shape are traced once.
        return jax.jit(either, static_argnames=inspect.getfullargspec(plain).kwonlyargs)

    return decorate
