"""Tell a JPEG that lacks only its end marker from one that lacks pixels, which libjpeg invents."""

import re

import numpy as np

from sbmtl_jax.data.images.formats import check_size

_FRAME = re.compile(rb"\xff[\xc0-\xc3]\x00[\x0b\x11\x14][\x08\x0c\x10](..)(..)(.)", re.DOTALL)
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_END = b"\xff\xd9"
# A decoder that still wants pixels makes them of this, whichever restart marker it expects.
_NOISE = bytes(range(170, 255))
_FILLERS = [b"".join(_NOISE + bytes([0xFF, 0xD0 + i % 8]) for i in range(n, n + 9)) for n in (0, 4)]


def whole_jpeg(data: bytes) -> np.ndarray:
    """The pixels, if every scan is there and the file's ending changes none of them."""
    import imagecodecs

    *_, main = frames = list(_FRAME.finditer(data))  # A thumbnail's frame comes first.
    for frame in frames:
        check_size(int.from_bytes(frame[2]), int.from_bytes(frame[1]))
    data, components = data.rstrip(b"\xff"), ord(main[3])
    pixels, *others = (imagecodecs.jpeg8_decode(data + x + _END) for x in (b"", *_FILLERS))
    scanned = _finished_coefficients(data[main.end() :]) >= 64 * components
    if components == 4 or not scanned or any((pixels != other).any() for other in others):
        raise OSError("truncated")
    return pixels


def _finished_coefficients(data: bytes) -> int:
    """A progressive file sends a block's 64 coefficients a band and a bit at a time."""
    total = 0
    for scan in _SCAN.finditer(data):
        components = data[scan.end()]
        first, last, bits = data[scan.end() + 1 + 2 * components :][:3]
        if bits % 16 == 0:
            total += components * (last - first + 1)
    return total
