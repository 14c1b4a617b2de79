"""3 × 3 convolution by Winograd's minimal filtering: 36 products for a tile of 4 × 4, not 144.

The kernel and each 6 × 6 tile are polynomials. They are evaluated at six points along each axis,
multiplied there, and interpolated (Lavin and Gray 2016).
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sbmtl_jax.nets.multilinear import with_pullbacks

TILE = 4
# With infinity. These round a few times less than the usual 0, ±1 and ±2.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_KERNEL, _INPUT, _OUTPUT = _powers(3), np.linalg.inv(_powers(TILE + 2)).T, _powers(TILE).T


def pays(shape: tuple[int, ...], direct_cost: float = 1.0) -> bool:
    """Whether, for maps of this shape, the products saved outweigh the transforms.

    `direct_cost` is that of a multiplication in the other form, over one in this.
    """
    count, height, width, channels = shape
    products = 36 * math.ceil(height / TILE) * math.ceil(width / TILE)
    # As measured, in products: a tile's transforms, and the kernel's.
    return count * (direct_cost * 9 * height * width - products * (1 + 48 / channels)) > 800


def transform_kernel(kernel: Array, axis: int) -> Array:
    """Takes one axis of a kernel from its 3 taps to 6 points."""
    return _mix(_KERNEL, kernel, axis, axis)


def transform_tiles(x: Array) -> Array:
    """From [N, H, W, C] to [6, 6, N, tiles down, tiles across, C]."""
    padding = [(1, TILE - 1 + -side % TILE) for side in x.shape[1:3]]
    x = lax.optimization_barrier(jnp.pad(x, ((0, 0), *padding, (0, 0))))
    for destination, axis in ((0, 1), (1, 3)):
        x = x.reshape(*x.shape[:axis], -1, TILE, *x.shape[axis + 1 :])
        # A tile is four pixels and the first two of the next four.
        own = lax.slice_in_dim(x, 0, -1, axis=axis)
        borrowed = lax.slice_in_dim(lax.slice_in_dim(x, 1, None, axis=axis), 0, 2, axis=axis + 1)
        x = _mix(_INPUT[:, :TILE], own, axis + 1, destination)
        x = lax.optimization_barrier(x + _mix(_INPUT[:, TILE:], borrowed, axis + 1, destination))
    return x


def interpolate(x: Array) -> Array:
    """From [6, 6, N, tiles down, tiles across, C] to [N, H, W, C], in whole tiles."""
    for source, destination in ((1, 4), (0, 2)):
        x = lax.optimization_barrier(_mix(_OUTPUT, x, source, destination))
    return x.reshape(len(x), TILE * x.shape[1], TILE * x.shape[3], -1)


def _mix(matrix: np.ndarray, x: Array, source: int, destination: int) -> Array:
    """Multiplies one axis of x by a small matrix, and moves it.

    It is a sum of slices, in its gradient too, which XLA makes one vectorised pass.
    """

    def apply(matrix: np.ndarray, source: int, destination: int, x: Array) -> Array:
        columns = matrix.T.reshape(matrix.T.shape + (1,) * (x.ndim - destination - 1))
        parts = (jnp.expand_dims(part, destination) for part in jnp.unstack(x, axis=source))
        return functools.reduce(jnp.add, map(jnp.multiply, parts, columns.astype(x.dtype)))

    forward = functools.partial(apply, matrix, source, destination)
    return with_pullbacks(forward, functools.partial(apply, matrix.T, destination, source))(x)
