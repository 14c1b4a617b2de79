"""From a graph's N nodes to its P pairs, i < j, and back.

Their gradients are gathers. JAX's own would scatter to repeated places, which a GPU sums in an
order that changes from run to run.
"""

import numpy as np
from jax import Array

from sbmtl_jax.nets.multilinear import with_pullbacks


def differences(nodes: Array) -> Array:
    """From [G, N, F] to each pair's first less its second, [G, P, F]."""
    count = nodes.shape[1]
    first, second = np.triu_indices(count, 1)
    signs = np.sign(np.arange(count) - np.arange(count)[:, None]).astype(nodes.dtype)

    def to_nodes(cotangent: Array) -> Array:
        return (cotangent[:, _pair_numbers(count)] * signs[..., None]).sum(axis=2)

    return with_pullbacks(lambda x: x[:, first] - x[:, second], to_nodes)(nodes)


def as_matrix(values: Array, count: int) -> Array:
    """From [G, P] to symmetric [G, N, N], with a zero diagonal."""
    first, second = np.triu_indices(count, 1)
    apart = ~np.eye(count, dtype=bool)
    return with_pullbacks(
        lambda x: x[:, _pair_numbers(count)] * apart,
        lambda cotangent: cotangent[:, first, second] + cotangent[:, second, first],
    )(values)


def _pair_numbers(count: int) -> np.ndarray:
    first, second = np.triu_indices(count, 1)
    numbers = np.zeros((count, count), np.int32)
    numbers[first, second] = numbers[second, first] = np.arange(len(first))
    return numbers
