"""Bring 16-bit, integer and float pixels to 8 bits without losing their contrast.

A file's type says little about its range: 12-bit cameras write 16-bit files, and floats run
to 1, to 255 or to anything. So the range is read from the values.
"""

import math

import numpy as np

# What one 8-bit level becomes when a picture is saved as 0..1, 0..255, 16, 12, 10 or 14 bits.
_STEPS = (1 / 255, 1, 257, 256, 16, 4095 / 255, 4, 64)
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_OUTLIERS = 0.001  # The share of values at each end, such as hot pixels, that may be clipped.
_OVERSHOOT = 0.1  # Resampling leaves floats a little outside their scale.
_LEAST_CONTRAST = 1 / 16  # A narrower part of the scale would keep under 16 grey levels.
_SAMPLE_PIXELS = 2**18


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Maps [H, W, C] numbers to uint8, with one scale for all channels. NaN becomes black."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == bool:
        return pixels.astype(np.uint8) * np.uint8(255)
    black, white = _black_and_white(_sample(pixels), whole=pixels.dtype.kind != "f")
    result = np.empty(pixels.shape, np.uint8)
    rows = max(1, _SAMPLE_PIXELS // pixels.shape[1])
    # In strips: a large photo as float64 would take gigabytes.
    for top in range(0, len(pixels), rows):
        strip = np.clip(pixels[top : top + rows].astype(np.float64), black, white)
        result[top : top + rows] = np.rint(np.nan_to_num((strip - black) * (255 / (white - black))))
    return result


def _sample(pixels: np.ndarray) -> np.ndarray:
    """The finite values on an even grid of about `_SAMPLE_PIXELS`."""
    stride = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / _SAMPLE_PIXELS))
    grid = pixels[::stride, ::stride]
    return grid[np.isfinite(grid)].astype(np.float64)


def _black_and_white(values: np.ndarray, whole: bool) -> tuple[float, float]:
    """The values that map to 0 and 255. `whole` says that they were stored as integers."""
    if not values.any():
        return 0, 255
    for step in _STEPS[1:] if whole else _STEPS:
        if _is_8_bit_picture(values, step):
            return 0, 255 * step
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    if low == high:  # A few spots on an even background are the picture, not outliers.
        low, high = values.min(), values.max()
    for scale in _FULL_SCALES:
        if high <= scale * (1 if whole else 1 + _OVERSHOOT):
            signed = low < -_OVERSHOOT * high
            faint = 0 < high - low < _LEAST_CONTRAST * scale
            if not signed and not faint:
                return 0, scale
            break
    return low, (high if high > low else low + abs(low))


def _is_8_bit_picture(values: np.ndarray, step: float) -> bool:
    """Whether every value is one of 256 levels, `step` apart. Such a picture is restored."""
    if values.min() < 0 or not 0.9 * step < values.max() < 255.1 * step:
        return False
    levels = values / step
    # A fractional step was rounded when the file was saved, at worst to float16.
    tolerance = 0 if isinstance(step, int) else 1 / 16
    return bool(np.abs(levels - np.rint(levels)).max() <= tolerance)
