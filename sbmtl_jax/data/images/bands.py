"""Tell an image's colours from its transparency and its other bands."""

import numpy as np
from PIL import Image

from sbmtl_jax.data.images.decoding import Picture
from sbmtl_jax.data.images.depth import on_a_grid, to_8_bits
from sbmtl_jax.data.images.formats import Refusal, check_size

_CLEAR, _OPAQUE = 5, 250
_NEARLY_WHITE = 224
# When more than this share of what is drawn is nearly white, a white background would hide it.
_MOSTLY = 0.9


def split_bands(
    picture: Picture, bands: tuple[int, ...] | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the colours [H, W, 1 or 3] as they are stored, and any opacity as uint8 [H, W]."""
    pixels = _as_bands(picture.pixels)
    count = pixels.shape[2]
    if bands:
        if count == 1 and max(bands) <= 3:  # Grey is RGB with equal channels.
            return pixels, None
        if max(bands) > count:
            raise Refusal(f"it has {count} bands, and so no band {max(bands)}; correct --bands")
        return pixels[..., [band - 1 for band in bands]], None
    if count in (1, 3):
        return pixels, None
    if count == 4 and picture.colours == 3 and not picture.alpha:
        return pixels[..., :3], None
    if count > 4 or not picture.alpha:
        raise Refusal(
            f"it has {count} bands; choose one or three with --bands, such as 1,2,{min(count, 3)}"
        )
    opacity = to_8_bits(pixels[..., -1:])[..., 0]
    # Some programs leave the band at zero throughout.
    if opacity.min() == 255 or opacity.max() <= _CLEAR:
        return pixels[..., :-1], None
    sample = on_a_grid(opacity)
    mask_like = np.mean((sample <= _CLEAR) | (sample >= _OPAQUE)) >= 0.5
    # A TIFF or an array often holds a band that is dark in most places and nowhere at its peak.
    doubtful = isinstance(picture.pixels, np.ndarray) and opacity.max() < _OPAQUE
    if doubtful or not mask_like:
        raise Refusal(
            f"its band {count} is seldom clear or opaque, so it may be data such as infrared and "
            f"not transparency; choose the colours with --bands={'1,2,3' if count == 4 else 1}"
        )
    return pixels[..., :-1], opacity


def on_a_background(image: Image.Image, opacity: np.ndarray) -> Image.Image:
    """Lays the image on white or, if white would hide it, on grey."""
    image = image.convert("RGB")
    weights = on_a_grid(opacity) / 255
    white = on_a_grid(np.asarray(image)).min(axis=2) >= _NEARLY_WHITE
    drawn, visible = weights.sum(), weights[~white].sum()
    hidden = visible < (1 - _MOSTLY) * drawn and visible < weights.size - drawn
    background = Image.new("RGB", image.size, "grey" if hidden else "white")
    background.paste(image, mask=Image.fromarray(opacity))
    return background


def _as_bands(pixels: Image.Image | np.ndarray) -> np.ndarray:
    if isinstance(pixels, Image.Image):
        return np.asarray(pixels.convert("RGBA" if pixels.has_transparency_data else "RGB"))
    if pixels.dtype.kind not in "buif":
        raise Refusal(f"it holds {pixels.dtype} values; give integers or floats")
    if pixels.ndim not in (2, 3):
        raise Refusal(
            f"it has shape {pixels.shape}; give (height, width), with any channels first or last"
        )
    check_size(pixels.shape[1], pixels.shape[0], pixels.size)
    return np.atleast_3d(pixels)
