"""Turn image files and arrays into upright Pillow images of 8 bits a channel."""

import itertools
from typing import IO, Any

import numpy as np
from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from sbmtl_jax.data.depth import to_8_bits
from sbmtl_jax.data.formats import HEADER_BYTES, format_by_header, format_by_name

MAX_PIXELS = 80_000_000
# Shortcuts start here, so that anything smaller gives the same bytes from a file or an array.
LARGE_PIXELS = 2_000_000

# Not `Image.open`, which prints a warning about a huge image before we can refuse it.
_READERS: dict[str, type[ImageFile.ImageFile]] = {
    "BMP": BmpImagePlugin.BmpImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "Netpbm": PpmImagePlugin.PpmImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GDAL_NODATA = 42113


class Refusal(Exception):
    """Why an image cannot be used and what to do about it, without its name."""


def check_size(width: int, height: int) -> None:
    if width * height == 0:
        raise Refusal("it has no pixels; replace or remove it")
    if width * height > MAX_PIXELS:
        raise Refusal(
            f"it has {width} x {height} pixels, over the limit of {MAX_PIXELS // 10**6} "
            "megapixels; shrink it or cut it into tiles"
        )


def from_file(file: IO[bytes], name: str, least_side: int) -> Image.Image:
    """Decodes a file; a large JPEG at a lower resolution, of `least_side` or more."""
    header = file.read(HEADER_BYTES)
    file.seek(0)
    kind = _readable_format(header, name)
    if kind == "TIFF" and (decoded := _from_tiff(file)):
        return decoded
    file.seek(0)
    image = _READERS[kind](file)
    check_size(*image.size)
    if image.width * image.height > LARGE_PIXELS:
        image.draft(None, (least_side, least_side))
    image.load()
    if kind == "PNG" and header[24] == 16 and image.mode in ("RGB", "RGBA"):
        import imagecodecs  # Pillow keeps only the high byte of 16-bit colour.

        file.seek(0)
        return _upright(from_array(imagecodecs.png_decode(file.read())), _orientation(image))
    return from_pillow(image)


def from_pillow(image: Image.Image) -> Image.Image:
    """Leaves a loaded image as it is, and may return the same object."""
    deep = image.mode.startswith(("I", "F"))
    return _upright(from_array(np.asarray(image)) if deep else image, _orientation(image))


def from_array(pixels: np.ndarray) -> Image.Image:
    """Takes [H, W] or [H, W, C], where the channels are grey or RGB, and then perhaps alpha."""
    if pixels.dtype.kind not in "buif":
        raise Refusal(f"it holds {pixels.dtype} values; give integers or floats")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise Refusal(
            f"it has shape {pixels.shape}; give (height, width) or (height, width, channels) "
            "with 1 to 4 channels"
        )
    height, width, channels = pixels.shape
    check_size(width, height)
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).any():
        raise Refusal("all its values are NaN or infinite; replace or remove it")
    if channels in (2, 4):  # An opaque alpha channel must not set the colours' scale.
        pixels = np.dstack([to_8_bits(pixels[..., :-1]), to_8_bits(pixels[..., -1:])])
    pixels = to_8_bits(pixels)
    return Image.fromarray(pixels[..., 0] if channels == 1 else pixels)


def _readable_format(header: bytes, name: str) -> str:
    if not header:
        raise Refusal("the file is empty; replace or remove it")
    kind, claimed = format_by_header(header), format_by_name(name)
    # Raw photos and slides are TIFFs inside, whose first page may be only a preview.
    if kind in (None, "TIFF") and claimed and claimed not in _READERS:
        kind = claimed
    if kind is None:
        raise Refusal("it is not a JPEG, PNG, TIFF, BMP, WebP or GIF image; replace or remove it")
    if kind not in _READERS:
        raise Refusal(f"{kind} files are not supported; convert it to PNG or JPEG")
    return kind


def _from_tiff(file: IO[bytes]) -> Image.Image | None:
    """Decodes grey and RGB TIFFs, many of which Pillow would misread or reject.

    Returns None for those that Pillow knows better: bilevel, palette, CMYK and 8-bit alpha.
    """
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength)
        _check_one_picture(tiff)
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > tiff.filehandle.size:  # Some codecs would fill the rest with grey.
            raise Refusal("it is truncated; replace or remove it")
        grey = page.photometric in (
            tifffile.PHOTOMETRIC.MINISBLACK,
            tifffile.PHOTOMETRIC.MINISWHITE,
        )
        rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        bands = page.samplesperpixel
        alpha = any(page.extrasamples[-1:])
        if bands > 4 or (grey and bands in (2, 4) and not alpha):
            raise Refusal(f"it is a TIFF with {bands} bands; export one or three of them")
        if page.bitspersample > 8 and not (grey or rgb):
            raise Refusal("it is a deep TIFF in neither grey nor RGB; export it as RGB")
        if page.bitspersample < 8 or (page.bitspersample == 8 and alpha) or not (grey or rgb):
            return None
        pixels = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):
            pixels = np.moveaxis(pixels, 0, -1)
        if bands == 4 and not alpha:
            pixels = pixels[..., :3]
        if _GDAL_NODATA in page.tags and page.nodata != 0:
            pixels = np.where(pixels == page.nodata, np.float32("nan"), pixels)
        image = from_array(pixels)
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and bands == 1:
            image = image.point(lambda level: 255 - level)
        return _upright(image, page.tags.valueof("Orientation", 1))


def _check_one_picture(tiff: Any) -> None:
    """Refuses a stack. Thumbnails, masks and a pyramid's smaller levels are not further pages."""
    first = tiff.pages.first
    others = itertools.islice(tiff.pages, 1, None)
    if first.imagedepth > 1 or any(not (page.is_reduced or page.is_mask) for page in others):
        raise Refusal("it is a multi-page TIFF stack; save each page as a file of its own")


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):
        return 1  # Viewers too show a picture as stored if its EXIF block is damaged.


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
