"""Read image files through the libraries that know their formats."""

import importlib
import itertools
import re
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from sbmtl_jax.data.images.formats import HEADER_BYTES, Refusal, check_size, readable_format
from sbmtl_jax.data.images.jpeg import whole_jpeg

# Shortcuts start here, so that anything smaller gives the same bytes from a file or an array.
LARGE_PIXELS = 2_000_000

_PLUGINS = {"AVIF": "Avif", "JPEG": "Jpeg", "JPEG 2000": "Jpeg2K", "Netpbm": "Ppm", "WebP": "WebP"}
_GDAL_NODATA = 42113


class Picture(NamedTuple):
    """Pixels as they are stored: a Pillow image of 8 bits, or an array [H, W] or [H, W, bands].

    Attributes:
        orientation: as EXIF numbers it.
        inverted: whether zero is white.
        colours: how many bands the file says are its colours, if it says so.
        alpha: whether the last band may be transparency.
    """

    pixels: Image.Image | np.ndarray
    orientation: int = 1
    inverted: bool = False
    colours: int | None = None
    alpha: bool = True


def from_file(file: IO[bytes], name: str, least_side: int) -> Picture:
    """Decodes a file; a large JPEG at a lower resolution, of `least_side` or more."""
    header = file.read(HEADER_BYTES)
    kind = readable_format(header, name)
    file.seek(0)
    if kind == "DICOM":
        return _from_dicom(file)
    if kind == "TIFF" and (picture := _from_tiff(file)):
        return picture
    try:
        file.seek(0)
        image = _pillow_reader(kind)(file)
        check_size(*image.size)
        if kind == "JPEG" and image.width * image.height > LARGE_PIXELS:
            image.draft(None, (least_side, least_side))
        image.load()
    except (IndexError, OSError, SyntaxError, ValueError):
        if kind not in ("PNG", "JPEG"):
            raise
        return _from_codec(file, kind)
    # Pillow keeps only 8 bits of deep colour.
    deep = (kind == "PNG" and header[24] == 16) or kind == "JPEG 2000"
    if deep and image.mode in ("RGB", "RGBA"):
        return _from_codec(file, kind)._replace(orientation=_orientation(image))
    return from_pillow(image)


def from_pillow(image: Image.Image) -> Picture:
    deep = image.mode.startswith(("I", "F"))
    return Picture(np.asarray(image) if deep else image, _orientation(image))


def _pillow_reader(kind: str) -> type[ImageFile.ImageFile]:
    """Not `Image.open`, which prints a warning about a huge image before we can refuse it."""
    if kind == "HEIC":
        return importlib.import_module("pillow_heif").HeifImageFile
    stem = _PLUGINS.get(kind, kind.title())
    plugin = importlib.import_module(f"PIL.{stem}ImagePlugin")
    return getattr(plugin, f"{stem}ImageFile")


def _from_codec(file: IO[bytes], kind: str) -> Picture:
    """libpng and libjpeg pass over faults in the metadata, where Pillow stops."""
    import imagecodecs

    file.seek(0)
    data, size = file.read(), int.from_bytes
    if kind == "JPEG 2000":
        return Picture(imagecodecs.jpeg2k_decode(data))
    if kind == "PNG":
        check_size(size(data[16:20]), size(data[20:24]))
        pixels = imagecodecs.png_decode(data)
    else:
        pixels = whole_jpeg(data)
    holder = Image.new("1", (0, 0))
    if exif := re.search(rb"(?:eXIf|Exif\0\0)(II|MM)", data):
        holder.info["exif"] = data[exif.start(1) :][: 2**16]
    return Picture(pixels, _orientation(holder))


def _from_tiff(file: IO[bytes]) -> Picture | None:
    """Returns None for those that Pillow knows better: bilevel, palette and CMYK."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        page, kinds = tiff.pages.first, tifffile.PHOTOMETRIC
        # ImageJ and OME keep each channel on a page of its own.
        channels = (tiff.is_imagej or tiff.is_ome) and tiff.series[0].axes == "CYX"
        source: Any = tiff.series[0] if channels else page
        check_size(page.imagewidth, page.imagelength, source.size)
        # Thumbnails, masks and a pyramid's smaller levels are not further pages.
        others: Any = itertools.islice(tiff.pages, len(source.pages) if channels else 1, None)
        if page.imagedepth > 1 or any(not (other.is_reduced or other.is_mask) for other in others):
            raise Refusal("it is a multi-page TIFF stack; save each page as a file of its own")
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > tiff.filehandle.size:  # Some codecs would fill the rest with grey.
            raise OSError("truncated")
        plain = page.photometric in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB)
        if page.bitspersample > 8 and not plain:
            raise Refusal("it is a deep TIFF in neither grey nor RGB; export it as RGB")
        associated = page.bitspersample == 8 and page.extrasamples == (1,)
        if page.bitspersample < 8 or associated or not plain:
            return None
        pixels = source.asarray(maxworkers=1)
        if source.axes[0] in "SC":
            pixels = np.moveaxis(pixels, 0, -1)
        if _GDAL_NODATA in page.tags and page.nodata != 0:
            missing = np.uint8(0) if pixels.dtype == np.uint8 else np.float32("nan")
            pixels = np.where(pixels == page.nodata, missing, pixels)
        orientation, alpha = page.tags.valueof("Orientation", 1), any(page.extrasamples[-1:])
        inverted = page.photometric == kinds.MINISWHITE and pixels.ndim == 2
        colours = 3 if page.photometric == kinds.RGB else None
        return Picture(pixels, orientation, inverted, colours, alpha)


def _from_dicom(file: IO[bytes]) -> Picture:
    """In the modality's units, such as Hounsfield's, and with the largest value brightest."""
    import imagecodecs
    import pydicom
    from pydicom import encaps, pixels, uid

    scan = pydicom.dcmread(file, force=True)
    if "Rows" not in scan or int(scan.get("NumberOfFrames") or 1) > 1:
        raise Refusal("it is a DICOM file of several frames or none; export one frame a file")
    check_size(scan.Columns, scan.Rows, scan.Columns * scan.Rows * scan.SamplesPerPixel)
    syntax = scan.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    # pydicom has no decoder of its own for lossless JPEG, in which many archives keep scans.
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes):
        frame = encaps.get_frame(scan.PixelData, 0, number_of_frames=1)
        found = imagecodecs.imread(frame, codec=["jpegls", "jpeg8"])
        scan.PixelData = found.astype(f"<u{scan.BitsAllocated // 8}").tobytes()
        scan.file_meta.TransferSyntaxUID, scan.PlanarConfiguration = uid.ExplicitVRLittleEndian, 0
    values = scan.pixel_array
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return Picture(pixels.apply_color_lut(values, scan))
    if scan.PhotometricInterpretation == "MONOCHROME1":
        values = (-1 if scan.PixelRepresentation else 2**scan.BitsStored - 1) - values
    rescaled = pixels.apply_modality_lut(values, scan)
    return Picture(values if np.array_equal(rescaled, values) else rescaled)


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):
        return 1  # Viewers too show a picture as stored if its EXIF block is damaged.
