"""Mixed precision: a product's operands are rounded to bfloat16, and all else stays in float32."""

import jax.numpy as jnp
from jax import Array

FULL, MIXED = "float32", "bfloat16"


def rounded(x: Array, precision: str) -> Array:
    return x.astype(jnp.bfloat16) if precision == MIXED else x


def summed_in_float32(x: Array, y: Array) -> Array:
    return jnp.matmul(rounded(x, MIXED), rounded(y, MIXED), preferred_element_type=jnp.float32)
