"""Tell image formats apart, including those that can be named but not read."""

import re
from pathlib import Path

HEADER_BYTES = 132  # DICOM's signature comes after a preamble of 128 bytes.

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
    "AVIF": rb".{4}ftypavi[fs]",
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
    "JPEG 2000": ".jp2 .j2k",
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
    try:
        with path.open("rb") as file:
            return format_by_header(file.read(HEADER_BYTES)) is not None
    except OSError:
        return True  # It may be one, and loading it will say what is wrong.
