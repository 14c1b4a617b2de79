import io
import os
import pickle
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from sbmtl_jax.data.images import UnreadableImage, load_image

SIDE = 32
RGB = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
GREY = RGB[..., 0]
RAMP = np.linspace(0, 1, SIDE * SIDE).reshape(SIDE, SIDE)


def encode(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def assert_loads_as(source, expected, within=0):
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    np.testing.assert_allclose(load_image(source, SIDE).astype(int), expected, atol=within)


def reason(source):
    with pytest.raises(UnreadableImage) as caught:
        load_image(source, SIDE)
    return caught.value.reason


def test_resizes_the_whole_frame():
    wide = np.hstack([RGB, RGB[::-1]])
    expected = np.asarray(Image.fromarray(wide).resize((23, 23), Image.Resampling.BICUBIC))
    result = load_image(wide, 23)
    assert result.dtype == np.uint8
    np.testing.assert_array_equal(result, expected)


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    path = tmp_path / "photo.JPG"
    path.write_bytes(encode(np.tile(RGB, (10, 15, 1)), "JPEG"))
    expected = load_image(path, 16)
    with Image.open(path) as image:
        for source in (str(path), path.read_bytes(), image, np.asarray(image)):
            np.testing.assert_array_equal(load_image(source, 16), expected)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM"])
def test_lossless_formats(kind):
    pixels = GREY if kind == "GIF" else RGB
    assert_loads_as(encode(pixels, kind, lossless=True), pixels)


def test_content_counts_and_not_the_extension(tmp_path):
    (tmp_path / "renamed.heic").write_bytes(encode(RGB, "PNG"))
    assert_loads_as(tmp_path / "renamed.heic", RGB)


def test_palette_cmyk_and_bilevel():
    palette = Image.fromarray(RGB).quantize(16)
    for kind in ("PNG", "TIFF"):
        assert_loads_as(encode(palette, kind), np.asarray(palette.convert("RGB")))
        assert_loads_as(encode(GREY > 99, kind), (GREY > 99) * 255)
    cmyk = Image.fromarray(RGB).convert("CMYK")
    assert_loads_as(encode(cmyk, "TIFF"), RGB)
    assert_loads_as(encode(cmyk, "JPEG", quality=100), RGB, within=3)


def test_transparency_is_laid_on_white():
    alpha = np.where(RAMP < 0.5, 0, 255).astype(np.uint8)
    for colour in (RGB, GREY[..., None]):
        layer = np.dstack([colour, alpha])
        expected = np.where(alpha[..., None], colour, np.full(3, 255))
        deep = imagecodecs.png_encode(layer * np.uint16(257))
        for source in (layer, layer / 255, encode(layer, "PNG"), encode(layer, "TIFF"), deep):
            assert_loads_as(source, expected)
    assert_loads_as(encode(Image.new("P", (4, 4)), "GIF", transparency=0), np.full_like(RGB, 255))
    assert_loads_as(np.full((4, 4, 4), [0, 0, 0, 51], np.uint8), np.full_like(RGB, 204))


STORED = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation(orientation):
    stored = STORED[orientation](RGB)
    exif = Image.Exif()
    exif[274] = orientation
    for kind in ("PNG", "TIFF", "WEBP", "JPEG"):
        data = encode(stored, kind, exif=exif, lossless=True, **jpeg_quality(kind))
        for source in (data, Image.open(io.BytesIO(data))):
            assert_loads_as(source, RGB, within=5 if kind == "JPEG" else 0)
    assert_loads_as(tiff(stored * np.uint16(16), extratags=[(274, "H", 1, orientation)]), RGB)


def jpeg_quality(kind):
    return {"quality": 100, "subsampling": 0} if kind == "JPEG" else {}


def test_damaged_exif_does_not_lose_the_picture():
    assert_loads_as(encode(RGB, "PNG", exif=b"Exif\0\0nonsense"), RGB)


def test_a_callers_image_is_shared_by_threads_and_left_alone():
    exif = Image.Exif()
    exif[274] = 6
    data = encode(Image.fromarray(RGB).resize((2000, 1200)), "JPEG", exif=exif)
    image = Image.open(io.BytesIO(data))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: load_image(image, 8), range(4)))
    assert all((result == results[0]).all() for result in results)
    assert (image.size, image.getexif()[274]) == ((2000, 1200), 6)


def test_the_shortcut_for_large_photos_barely_changes_them():
    data = encode(Image.fromarray(RGB).resize((2400, 1600)), "JPEG")
    exact = Image.open(io.BytesIO(data)).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    assert_loads_as(data, np.asarray(exact), within=4)


DEEPENINGS = {
    "16 bits": lambda a: a * np.uint16(257),
    "shifted": lambda a: a * np.uint16(256),
    "12 bits": lambda a: a * np.uint16(16),
    "12 bits rounded": lambda a: np.rint(a * (4095 / 255)).astype(np.uint16),
    "unscaled": lambda a: a.astype(np.uint16),
    "int32": lambda a: a.astype(np.int32),
    "0 to 1": lambda a: (a / 255).astype(np.float32),
    "0 to 1 in half floats": lambda a: (a / 255).astype(np.float16),
    "0 to 255": lambda a: a.astype(np.float64),
}


@pytest.mark.parametrize("deepen", DEEPENINGS.values(), ids=DEEPENINGS)
@pytest.mark.parametrize("picture", [RGB, GREY, RGB // 32 + 20], ids=["rgb", "grey", "dim"])
def test_an_8_bit_picture_saved_deeper_is_restored(picture, deepen):
    deep = deepen(picture)
    photometric = "rgb" if deep.ndim == 3 else "minisblack"
    assert_loads_as(deep, picture)
    assert_loads_as(tiff(deep, photometric=photometric, compression="lzw", byteorder=">"), picture)
    if deep.dtype == np.uint16:
        assert_loads_as(imagecodecs.png_encode(deep), picture)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        *[(0, 2**bits - 1, np.uint16) for bits in (10, 12, 14, 16)],
        (29_000, 31_000, np.uint16),
        (-1000, 3000, np.int16),
        (0, 2**31, np.uint32),
        (-1, 1, np.float32),
        (0, 0.001, np.float32),
        (0, 6, np.float32),
        (0.96, 1, np.float32),
        (280, 300, np.float64),
    ],
)
def test_deep_data_keeps_its_contrast(low, high, dtype):
    assert_loads_as((low + RAMP * (high - low)).astype(dtype), RAMP * 255, within=1)


def test_deep_data_keeps_its_brightness():
    assert_loads_as((RAMP * 2047).astype(np.uint16), RAMP * 127.5, within=1)


def test_a_hot_pixel_does_not_darken_the_picture():
    pixels = (RAMP * 4095).astype(np.uint16)
    pixels[-1, -1] = 65535
    assert_loads_as(pixels, RAMP * 255, within=1)


@pytest.mark.filterwarnings("error")
def test_missing_values_are_black():
    expected = np.where(RAMP < 0.1, 0, GREY)
    assert_loads_as(np.where(RAMP < 0.1, np.nan, GREY / 255), expected)
    raster = np.where(RAMP < 0.1, -9999, GREY.astype(np.int16))
    assert_loads_as(tiff(raster, extratags=[(42113, "s", 0, "-9999")]), expected)
    assert "NaN" in reason(np.full((4, 4), np.nan))


def test_tiff_layouts():
    deep = RGB * np.uint16(16)
    assert_loads_as(tiff(np.moveaxis(deep, 2, 0), photometric="rgb", planarconfig="separate"), RGB)
    assert_loads_as(tiff(RGB, photometric="minisblack", planarconfig="contig"), RGB)
    assert_loads_as(tiff(GREY * np.uint16(257), photometric="miniswhite"), 255 - GREY)
    assert_loads_as(tiff(RGB, bigtiff=True, byteorder=">", compression="webp"), RGB)
    pyramid = io.BytesIO()
    with tifffile.TiffWriter(pyramid) as writer:
        writer.write(deep)
        writer.write(deep[::2, ::2], subfiletype=1)
    assert_loads_as(pyramid.getvalue(), RGB)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF"])
def test_a_truncated_file_is_unreadable(kind):
    data = encode(RGB, kind)
    assert "truncated" in reason(data[: len(data) * 3 // 4])


def test_truncation_is_noticed_outside_pillow_too():
    deep = RGB * np.uint16(16)
    for data in (tiff(deep), tiff(GREY, compression="jpeg"), imagecodecs.png_encode(deep)):
        assert "truncated" in reason(data[: len(data) * 3 // 4])


def test_the_reason_names_what_we_cannot_read(tmp_path):
    bands = np.zeros((8, 8, 13), np.uint16)
    assert "13 bands" in reason(tiff(bands, photometric="minisblack", planarconfig="contig"))
    assert "4 bands" in reason(tiff(bands[..., :4], photometric=1, planarconfig="contig"))
    assert "multi-page" in reason(tiff(np.zeros((5, 8, 8), np.uint8)))
    assert "HEIC" in reason(b"\0\0\0\x18ftypheic" + bytes(40))
    assert "DICOM" in reason(bytes(128) + b"DICM")
    assert "empty" in reason(b"")
    assert "not a JPEG" in reason(b"<html>Not found</html>")
    assert "(3, 8, 8)" in reason(np.zeros((3, 8, 8)))
    assert "no pixels" in reason(np.zeros((0, 8)))
    assert "list" in reason([[1, 2]])
    (tmp_path / "photo.NEF").write_bytes(tiff(RGB))
    assert "camera raw" in reason(tmp_path / "photo.NEF")
    assert "cannot be opened" in reason(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = encode(RGB, "PNG")
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    huge = data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
    assert f"{side} x {side} pixels, over the limit of 80 megapixels" in reason(huge)


def test_the_error_names_the_file_and_survives_pickling(tmp_path):
    with pytest.raises(UnreadableImage) as caught:
        load_image(tmp_path / "gone.png", SIDE)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.reason == "there is no such file; check the path"
    assert str(error) == f"Cannot read {tmp_path / 'gone.png'}: {error.reason}."


@pytest.mark.skipif("SBMTL_DATA" not in os.environ, reason="needs real images")
@pytest.mark.parametrize("name", ["chestx", "cropdisease", "eurosat", "flowers", "isic"])
def test_real_images_match_plain_pillow(name):
    paths = sorted(Path(os.environ["SBMTL_DATA"], name).glob("*/*"))[::100]
    assert paths
    for path in paths:
        with Image.open(path) as image:
            plain = image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        assert_loads_as(path, np.asarray(plain))
