"""Tell image formats apart, and refuse by name what cannot be read."""

import re
from pathlib import Path

HEADER_BYTES = 132  # DICOM's signature comes after a preamble of 128 bytes.
MAX_PIXELS = 80_000_000
READABLE = (
    "JPEG",
    "PNG",
    "TIFF",
    "BMP",
    "WebP",
    "GIF",
    "Netpbm",
    "HEIC",
    "AVIF",
    "JPEG 2000",
    "DICOM",
)

_SIGNATURES = {
    # First, because its preamble may imitate a TIFF.
    "DICOM": rb".{128}DICM",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{12}[\x0c-\x7c]\x00{3}",
    "WebP": rb"RIFF.{4}WEBP",
    "GIF": rb"GIF8[79]a",
    "Netpbm": rb"P[4-6]\s+(#|\d+\s+\d)",
    "AVIF": rb".{4}ftyp(avi[fs]|m[is]f1(.{4}){1,4}avi[fs])",
    "HEIC": rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "JPEG 2000": rb"\x00{3}\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\x00{3}\x0cJXL ",
    "Photoshop": rb"8BPS",
}

_SUFFIXES = {
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "PNG": ".png",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp",
    "WebP": ".webp",
    "GIF": ".gif",
    "Netpbm": ".pbm .pgm .ppm .pnm",
    "AVIF": ".avif",
    "camera raw": ".arw .cr2 .cr3 .dng .nef .orf .pef .raf .raw .rw2 .srw",
    "DICOM": ".dcm .dicom",
    "FITS": ".fits",
    "HEIC": ".heic .heif .hif",
    "JPEG 2000": ".jp2 .j2k .j2c .jpf .jpx",
    "JPEG XL": ".jxl",
    "microscope": ".czi .lif .lsm .nd2",
    "NIfTI": ".nii",
    "OpenEXR": ".exr",
    "Photoshop": ".psd",
    "SVG": ".svg",
    "Targa": ".tga",
    "whole-slide": ".svs .ndpi .mrxs",
}
_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


class Refusal(Exception):
    """Why an image cannot be used and what to do about it, without its name."""


def check_size(width: int, height: int, values: int = 0) -> None:
    """`values` counts those of all bands."""
    if width * height == 0:
        raise Refusal("it has no pixels; replace or remove it")
    if width * height > MAX_PIXELS:
        raise Refusal(
            f"it has {width} x {height} pixels, over the limit of {MAX_PIXELS // 10**6} "
            "megapixels; shrink it or cut it into tiles"
        )
    if values > 4 * MAX_PIXELS:
        raise Refusal(
            f"its bands hold {values:,} values, over the limit of {4 * MAX_PIXELS:,}; "
            "cut it into tiles"
        )


def readable_format(header: bytes, name: str) -> str:
    if not header:
        raise Refusal("the file is empty; replace or remove it")
    kind, claimed = format_by_header(header), format_by_name(name)
    # Raw photos and slides are TIFFs inside, whose first page may be only a preview.
    if kind in (None, "TIFF") and claimed and claimed not in READABLE:
        kind = claimed
    if kind is None and claimed == "DICOM" and header[:2] in (b"\2\0", b"\x08\0"):
        return claimed  # Older files start at their first tag, with no signature.
    if kind is None:
        raise Refusal("it is not a JPEG, PNG, TIFF or other known image; replace or remove it")
    if kind not in READABLE:
        raise Refusal(f"{kind} files are not supported; convert it to PNG or JPEG")
    return kind


def format_by_name(name: str) -> str | None:
    """The image format that a file name's extension claims."""
    stem = name.lower().removesuffix(".gz")
    return _BY_SUFFIX.get(stem[stem.rfind(".") :])


def format_by_header(header: bytes) -> str | None:
    """The image format that a file's first `HEADER_BYTES` show."""
    for name, signature in _SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return name
    return None


def looks_like_image(path: Path) -> bool:
    """Whether a file is meant as an image, readable or not. Many have no useful extension."""
    if format_by_name(path.name):
        return True
    if path.name == "DICOMDIR":  # An index of scans, with their signature.
        return False
    try:
        with path.open("rb") as file:
            return format_by_header(file.read(HEADER_BYTES)) is not None
    except OSError:
        return True  # It may be one, and loading it will say what is wrong.
