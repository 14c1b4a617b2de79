"""Bring 16-bit, integer and float pixels to 8 bits without losing their contrast.

A file's type says little about its range: 12-bit cameras write 16-bit files, and floats run
to 1, to 255 or to anything. So the window is read from the values: those of a whole set, so that
its images keep their brightness beside each other, or else those of one image.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sbmtl_jax.data.images.formats import Refusal
from sbmtl_jax.data.images.levels import Window

# What one 8-bit level becomes when a picture is saved as 0..1, 0..255, 16, 12, 10 or 14 bits.
_STEPS = (1 / 255, 1, 257, 256, 16, 4095 / 255, 4, 64)
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_OUTLIERS = 0.001  # The share of values at each end, such as hot pixels, that may be clipped.
_OVERSHOOT = 0.1  # Resampling leaves floats a little outside their scale.
_LEAST_CONTRAST = 1 / 16  # A narrower part of the scale would keep under 16 grey levels.
_LEAST_CONTRAST_OF_A_SET = 1 / 2
_MARGIN = 0.1  # Of a set's range, at each end, for later images that are darker or brighter.
# Programs mark missing data with zero, a negative number, a huge one or one of these.
_MARKS, _HUGE = (9999, 32767, 65534, 65535, 99999), 999_999
_SAMPLE_PIXELS = 2**18


class Summary(NamedTuple):
    """What a set's window needs to know of one deep image.

    Attributes:
        quantiles: evenly spaced, without the outliers at each end.
        steps: those of `_STEPS` by which it may be an 8-bit picture that was saved deeper.
        whole: whether it was stored as integers.
    """

    quantiles: np.ndarray
    steps: frozenset[float]
    whole: bool


def is_deep(pixels: np.ndarray) -> bool:
    return pixels.dtype not in (np.uint8, bool)


def to_8_bits(pixels: np.ndarray, window: Window | None = None) -> np.ndarray:
    """Maps [H, W, C] numbers to uint8, by `window` or else by their own. NaN becomes black."""
    if not is_deep(pixels):
        return pixels if pixels.dtype == np.uint8 else pixels.astype(np.uint8) * np.uint8(255)
    values, whole = _sample(pixels), pixels.dtype.kind != "f"
    black, white = _checked(window, values, whole) if window else _own_window(values, whole)
    result = np.empty(pixels.shape, np.uint8)
    rows = max(1, _SAMPLE_PIXELS // pixels.shape[1])
    # In strips: a large photo as float64 would take gigabytes.
    for top in range(0, len(pixels), rows):
        strip = np.clip(pixels[top : top + rows].astype(np.float64), black, white)
        result[top : top + rows] = np.rint(np.nan_to_num((strip - black) * (255 / (white - black))))
    return result


def summarize(pixels: np.ndarray) -> Summary:
    values, whole = np.sort(_sample(pixels)), pixels.dtype.kind != "f"
    places = np.linspace(_OUTLIERS, 1 - _OUTLIERS, 65) * (len(values) - 1)
    quantiles = values[np.rint(places).astype(int)]
    if quantiles[0] == quantiles[-1]:  # A few spots on an even background are the picture.
        quantiles[[0, -1]] = values[[0, -1]]
    return Summary(quantiles, frozenset(_steps(values, whole) if values.any() else _STEPS), whole)


def shared_window(summaries: Sequence[Summary], beside_8_bits: bool) -> Window:
    """One window for a set's deep images. Beside 8-bit images it is stretched only at need."""
    for step in _STEPS:
        if all(step in summary.steps for summary in summaries):
            return 0.0, 255.0 * step
    quantiles = np.stack([summary.quantiles for summary in summaries])
    quantiles[_are_fills(quantiles, distance=0.5)] = np.nan
    quantiles = quantiles[~np.isnan(quantiles).all(axis=1)]
    lows, highs = np.nanmin(quantiles, axis=1), np.nanmax(quantiles, axis=1)
    # One image in a hundred may be from another instrument, and must not flatten the rest.
    low, high = np.quantile(lows, 0.01, method="lower"), np.quantile(highs, 0.99, method="higher")
    low, high = max(lows.min(), 2 * low - high), min(highs.max(), 2 * high - low)
    contrast = _LEAST_CONTRAST if beside_8_bits else _LEAST_CONTRAST_OF_A_SET
    if scale := _full_scale(low, high, all(summary.whole for summary in summaries), contrast):
        return 0.0, float(scale)
    margin = _MARGIN * (high - low or abs(low))
    return float(max(low - margin, 0) if low >= 0 else low - margin), float(high + margin)


def on_a_grid(pixels: np.ndarray) -> np.ndarray:
    """About `_SAMPLE_PIXELS` of the pixels, evenly spread."""
    stride = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / _SAMPLE_PIXELS))
    return pixels[::stride, ::stride]


def _sample(pixels: np.ndarray) -> np.ndarray:
    for part in (on_a_grid(pixels), pixels):
        if (values := part[np.isfinite(part)]).size:
            return values.astype(np.float64)
    raise Refusal("all its values are NaN or infinite; replace or remove it")


def _own_window(values: np.ndarray, whole: bool) -> Window:
    if not values.any():
        return 0, 255
    if steps := _steps(values, whole):
        return 0, 255 * steps[0]
    # Only the fills that would leave the picture blank. A zero may be a silhouette's background.
    values = values[~_are_fills(values, 1 / _LEAST_CONTRAST) | (values == 0)]
    if steps := _steps(values, whole):
        return 0, 255 * steps[0]
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    if low == high:  # A few spots on an even background are the picture, not outliers.
        low, high = values.min(), values.max()
    if scale := _full_scale(low, high, whole, _LEAST_CONTRAST):
        return 0, scale
    return low, (high if high > low else low + abs(low))


def _checked(window: Window, values: np.ndarray, whole: bool) -> Window:
    """Refuses an image in other units, which would be blank, unless they are plain to see."""
    low, high = window
    data = values[~_could_be_fills(values)]
    far_above = data.size > values.size / 4 and np.median(data) > 16 * max(-low, abs(high))
    fractions = values.min() > -_OVERSHOOT and values.max() < 1 + _OVERSHOOT
    far_below = fractions and low == 0 and high in _FULL_SCALES[1:] and len(np.unique(data)) > 8
    if not (far_above or far_below):
        return window
    if steps := _steps(values, whole):
        return 0, 255 * steps[0]
    raise Refusal(
        f"its values, {data.min():.6g} to {data.max():.6g}, are not in the units of the window, "
        f"{low:.6g} to {high:.6g}; store all images on one scale, or set --window"
    )


def _could_be_fills(values: np.ndarray) -> np.ndarray:
    return (values <= 0) | (values >= _HUGE) | np.isin(values, _MARKS)


def _are_fills(values: np.ndarray, distance: float) -> np.ndarray:
    """Marks of missing data that lie apart from the rest, by `distance` times its range."""
    # However many pixels are missing, a mark is only one of the distinct values.
    distinct = np.unique(values)
    ends = max(2, len(distinct) // 100)
    inner = distinct[ends:-ends]
    if len(inner) < 2:
        inner = distinct[(distinct > -999) & ~(_could_be_fills(distinct) & (distinct > 0))]
    if len(inner) < 2:
        return np.zeros(values.shape, bool)
    reach = distance * (inner[-1] - inner[0])
    return _could_be_fills(values) & ((values < inner[0] - reach) | (values > inner[-1] + reach))


def _full_scale(low: float, high: float, whole: bool, least_contrast: float) -> int | None:
    """The smallest usual scale that holds the values, unless they are signed or faint on it."""
    for scale in _FULL_SCALES:
        if high <= scale * (1 if whole else 1 + _OVERSHOOT):
            signed = low < -_OVERSHOOT * high
            faint = 0 < high - low < least_contrast * scale
            return None if signed or faint else scale
    return None


def _steps(values: np.ndarray, whole: bool) -> list[float]:
    """The steps at which every value is one of 256 levels. Such a picture is restored."""
    least, most = values.min(), values.max()

    def fits(step: float) -> bool:
        if least < 0 or not 0.9 * step < most < 255.1 * step:
            return False
        levels = values / step
        # A fractional step was rounded when the file was saved, at worst to float16.
        tolerance = 0 if isinstance(step, int) else 1 / 16
        return bool(np.abs(levels - np.rint(levels)).max() <= tolerance)

    return list(filter(fits, _STEPS[1:] if whole else _STEPS))
