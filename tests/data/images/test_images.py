import io
import os
import pickle
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import jax.numpy as jnp
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image

from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.images.loading import UnreadableImage, load_image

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


def assert_loads_as(source, expected, within=0, **levels):
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    found = load_image(source, SIDE, Levels(**levels))
    np.testing.assert_allclose(found.astype(int), expected, atol=within)


def reason(source, **levels):
    with pytest.raises(UnreadableImage) as caught:
        load_image(source, SIDE, Levels(**levels))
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
    dot = Image.fromarray(alpha // 255).convert("P")
    dot.putpalette([0, 0, 0, 9, 9, 9])
    assert_loads_as(encode(dot, "GIF", transparency=0), np.where(alpha, 9, 255))


def test_transparency_never_blanks_a_picture():
    shape = np.where(GREY > 200, 255, 0).astype(np.uint8)
    white_icon = np.dstack([np.full_like(RGB, 255), shape])
    assert_loads_as(encode(white_icon, "PNG"), np.where(shape, 255, 128))
    assert_loads_as(encode(np.dstack([RGB, 0 * GREY]), "PNG"), RGB)


def test_a_fourth_band_is_not_taken_for_transparency():
    infrared = np.dstack([RGB, GREY // 2 + 40])
    for source in (infrared, tiff(infrared, extrasamples=["unassalpha"])):
        assert "--bands=1,2,3" in reason(source)
        assert_loads_as(source, RGB, bands=(1, 2, 3))
    assert_loads_as(tiff(infrared, photometric="rgb", extrasamples=["unspecified"]), RGB)


def test_bands_are_counted_from_one():
    stack = np.random.default_rng(1).integers(0, 256, (SIDE, SIDE, 13), np.uint8)
    file = tiff(stack * np.uint16(16), photometric="minisblack", planarconfig="contig")
    assert_loads_as(file, stack[..., [3, 2, 1]], bands=(4, 3, 2))
    assert_loads_as(file, stack[..., 12], bands=(13,))
    assert "no band 14" in reason(file, bands=(14,))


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


@pytest.mark.parametrize("fill", [-9999, -32768, np.finfo(np.float32).min, 1e20])
def test_a_fill_value_that_no_tag_names_does_not_flatten_the_picture(fill):
    whole = np.float32(280 + 20 * RAMP)
    found = load_image(np.where(GREY < 5, np.float32(fill), whole), SIDE)[..., 0]
    np.testing.assert_allclose(found[GREY >= 5], 255 * RAMP[GREY >= 5], atol=2)


def test_a_window_is_used_as_given_and_other_units_are_refused():
    assert_loads_as(280 + 20 * RAMP, 255 * (RAMP / 2 + 0.25), within=1, window=(270, 310))
    assert_loads_as(RGB, RGB, window=(270, 310))
    assert "not in the units of the window" in reason(28_000 + 2000 * RAMP, window=(270, 310))


SMOOTH = np.asarray(Image.fromarray(RGB[:3, :3]).resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def test_heic_avif_and_jpeg_2000():
    heic = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(SMOOTH)).save(heic, quality=-1, chroma=444)
    assert_loads_as(heic.getvalue(), SMOOTH, within=3)
    assert_loads_as(encode(SMOOTH, "AVIF", quality=100, subsampling="4:4:4"), SMOOTH, within=3)
    assert_loads_as(encode(RGB, "JPEG2000"), RGB)
    assert_loads_as(imagecodecs.jpeg2k_encode(RGB * np.uint16(16), reversible=True), RGB)


def dicom(pixels, interpretation="MONOCHROME2", bits=12, **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    scan.set_pixel_data(pixels, interpretation, bits)
    scan.update(tags)
    file = io.BytesIO()
    scan.save_as(file, enforce_file_format=True)
    return file.getvalue()


def test_dicom_is_rescaled_and_shown_with_its_own_polarity():
    stored = np.rint(RAMP * 4095).astype(np.uint16)
    assert_loads_as(dicom(stored), 255 * RAMP, within=1)
    assert_loads_as(dicom(4095 - stored, "MONOCHROME1"), 255 * RAMP, within=1)
    rescaled = dicom(stored, RescaleSlope=2, RescaleIntercept=-1000)
    assert_loads_as(rescaled, 255 * RAMP, within=1, window=(-1000, 7190))
    assert_loads_as(dicom(RGB, "RGB", 8), RGB)
    assert "several frames" in reason(dicom(np.stack([stored] * 2)))


def test_an_imagej_colour_composite():
    channels = np.moveaxis(RGB, 2, 0)
    assert_loads_as(tiff(channels, imagej=True, metadata={"axes": "CYX", "mode": "composite"}), RGB)
    assert "multi-page" in reason(tiff(channels, imagej=True, metadata={"axes": "ZYX"}))


def test_whole_pixels_are_read_whatever_the_metadata():
    dpi = encode(RGB, "PNG", dpi=(72, 72))
    at = dpi.index(b"pHYs") + 13
    assert_loads_as(dpi[:at] + bytes(4) + dpi[at + 4 :], RGB)
    assert_loads_as(encode(RGB, "PNG", icc_profile=bytes(3_000_000)), RGB)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
@pytest.mark.parametrize("picture", [RGB, GREY], ids=["rgb", "grey"])
def test_a_jpeg_may_lack_its_end_marker_and_no_pixel(picture, options):
    data = encode(picture, "JPEG", **options)
    assert_loads_as(data[:-2], load_image(data, SIDE), within=2)
    start = data.index(b"\xff\xda")
    for end in range(start, len(data) - 2):
        assert "truncated" in reason(data[:end])


def test_arrays_of_jax_and_with_their_channels_first():
    assert_loads_as(jnp.asarray(RGB), RGB)
    assert_loads_as(np.moveaxis(RGB, 2, 0) / 255, RGB)
    assert_loads_as(GREY[None], GREY)


def test_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(np.moveaxis(RGB, 2, 0) / 255, requires_grad=True)
    assert_loads_as(tensor, RGB)
    assert_loads_as(tensor.bfloat16(), RGB, within=1)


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
    assert "Photoshop" in reason(b"8BPS" + bytes(40))
    assert "empty" in reason(b"")
    assert "not a JPEG" in reason(b"<html>Not found</html>")
    assert "(2, 8, 8, 3)" in reason(np.zeros((2, 8, 8, 3)))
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
