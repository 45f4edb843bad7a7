"""Images as people have them all reach the model as the same pixels."""

import io
import struct
import subprocess
import sys
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from gmtr_jax import InputError
from gmtr_jax.data.framing import Preprocessing
from gmtr_jax.io.photos import read_photo
from gmtr_jax.io.points import as_points

GREY = np.add.outer(np.arange(48) * 3, np.arange(64)).astype(np.uint8)
PICTURE = Image.fromarray(GREY).convert("RGB")
COLOUR = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
HEIC = Path(__file__).parent / "fixtures/photos"  # PICTURE, as pillow-heif encodes it


def read(image, box=None, points=None):
    photo, (view,) = read_photo(image, "image_a", Preprocessing(16), box, points and as_points(points, "points_a"))
    return types.SimpleNamespace(size=photo.size, pixels=view.pixels)


def assert_same(photo, expected=PICTURE):
    assert photo.size == expected.size
    assert np.abs(photo.pixels - np.asarray(expected.resize((16, 16)), int)).max() <= 3  # lossy formats


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *(("RGB", name) for name in ("a.JPG", "a.webp", "a.tif", "a.bmp")),
        *((mode, "a.png") for mode in ("L", "LA", "P", "RGBA", "I;16")),
        *((mode, "a.tiff") for mode in ("CMYK", "I;16", "F")),
        ("CMYK", "a.jpeg"),
    ],
)
def test_formats_and_modes(mode, name, tmp_path):
    special = {"I;16": GREY.astype(np.uint16) * 257, "F": GREY / np.float32(255)}
    image = Image.fromarray(special[mode]) if mode in special else Image.fromarray(GREY).convert(mode)
    image.save(tmp_path / name, **({"quality": 98} if name.lower().endswith(("jpg", "jpeg", "webp")) else {}))
    for form in tmp_path / name, str(tmp_path / name), image:
        assert_same(read(form))


@pytest.mark.parametrize(
    "array", [GREY, GREY[..., None], GREY / 255, GREY.astype(int).tolist(), np.asarray(PICTURE.convert("RGBA"))]
)
def test_arrays(array):
    assert_same(read(array))


def test_transparent_is_white():
    assert (read(np.zeros((5, 5, 4), np.uint8)).pixels == 255).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "grey.tif"])
@pytest.mark.parametrize(
    ("tag", "stored"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")]
)
def test_points_refer_to_the_picture_as_shown(name, tag, stored, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = tag
    PICTURE.convert("L" if "grey" in name else "RGB").transpose(Image.Transpose[stored]).save(
        tmp_path / name, exif=exif, **({} if "tif" in name else {"quality": 98})
    )
    assert_same(read(tmp_path / name, points=[[63, 1]]))
    assert_same(read(Image.open(io.BytesIO((tmp_path / name).read_bytes()))))


def test_a_large_jpeg_is_shrunk_as_it_is_decoded_and_its_box_follows(tmp_path):
    large = PICTURE.resize((5001, 3499))
    large.save(tmp_path / "a.jpg", quality=98)
    box = (1900, 200, 3700, 2000)
    assert np.abs(read(tmp_path / "a.jpg", box).pixels - np.asarray(large.resize((16, 16), box=box), int)).max() <= 3
    with Image.open(tmp_path / "a.jpg") as image:
        assert read(image).size == image.size == (5001, 3499)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((3, 48, 64)),), "image_a.*height, width"),
        ((GREY - 128.0,), "values run from -128"),
        ((np.full((4, 4), np.nan),), "values run from nan"),
        ((np.zeros((0, 4)),), "needs from 1 to"),
        ((np.broadcast_to(np.uint8(0), (20_000, 20_000)),), "150,000,000 pixels"),
        ((None,), "Cannot use image_a"),
        ((GREY, (30, 30, 10, 10)), "left, top, right, bottom"),
        ((GREY, None, [[1, 1], [np.inf, 1]]), "points_a: point 2 is not finite"),
        ((GREY, None, [[1, 1], [128, 1]]), "point 2, .* far outside the 64 x 48 image"),
        ((GREY, None, [[0.1, 0.2], [0.9, 0.5]]), "fractions"),
        ((GREY, None, [[0.1, 0.2], [np.nan, np.nan], [0.9, 0.5]]), "fractions"),
        ((GREY, None, [[np.nan, 1], [128, 1]]), "point 2, .* far outside"),
        ((GREY, None, [[1.5, 1.2], [np.nan, np.nan], [2.1, 0.5]]), "within a few pixels of the corner"),
        ((GREY, (20, 20, 25, 25), [[40, 40], [30, 44]]), "most points lie outside the box"),
        ((GREY, None, [[1, 2, 3]]), r"shape \[n, 2\]"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        read(*arguments)


def test_unreadable_files_are_named(tmp_path):
    PICTURE.save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:-60])
    (tmp_path / "text.jpg").write_text("not a photo")
    for name, message in ("cut.png", "truncated"), ("text.jpg", "not an image"), ("absent.png", "No such file"):
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            read(tmp_path / name)


def test_hidden_points_and_a_boxed_object_in_the_corner_pass():
    read(GREY, (20, 20, 25, 25), [[22, 22], [np.nan, np.nan], [np.nan, np.nan]])
    read(GREY, None, [[np.nan, np.nan]] * 2)
    read(GREY, (0, 0, 3, 2), [[1.5, 1.2], [2.1, 0.5]])


def deep_png(values):
    """Written from the specification, since Pillow cannot."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("scale", [1, 16, 257])
def test_16_bit_colour_reads_as_its_array_does(scale, tmp_path):
    values = COLOUR.astype(np.uint16) * scale
    opaque = np.dstack([values, np.full(GREY.shape, 65535, np.uint16)])
    (tmp_path / "a.png").write_bytes(deep_png(values))
    (tmp_path / "alpha.png").write_bytes(deep_png(opaque))
    (tmp_path / "a.ppm").write_bytes(b"P6 64 48 65535\n" + values.astype(">u2").tobytes())
    tifffile.imwrite(tmp_path / "a.tif", values)
    tifffile.imwrite(tmp_path / "alpha.tif", opaque, extrasamples=["unassalpha"])
    tifffile.imwrite(tmp_path / "lzw.tif", values, compression="lzw", byteorder=">", bigtiff=True)
    tifffile.imwrite(tmp_path / "planar.tif", values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    tifffile.imwrite(tmp_path / "turned.tif", np.rot90(values), extratags=[(0x0112, "H", 1, 6)])
    assert_same(read(values), Image.fromarray(COLOUR))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read(path).pixels, read(values).pixels, err_msg=path.name)
    for name in "a.png", "a.tif":
        with Image.open(tmp_path / name) as image:
            np.testing.assert_array_equal(read(image).pixels, read(values).pixels)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("picture", [GREY, COLOUR], ids=["grey", "colour"])
def test_float_tiffs(picture, dtype, tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", (picture / 255).astype(dtype), photometric="rgb" if picture.ndim == 3 else None
    )
    assert_same(read(tmp_path / "a.tif"), Image.fromarray(picture).convert("RGB"))


def test_stacks_and_animations_are_refused(tmp_path):
    for name in "a.tif", "a.gif", "a.png", "a.webp":
        PICTURE.save(tmp_path / name, save_all=True, append_images=[PICTURE.rotate(180)])
    PICTURE.save(tmp_path / "sizes.tif", save_all=True, append_images=[PICTURE.resize((20, 40))])
    stack = np.stack([GREY] * 5).astype(np.float32)
    tifffile.imwrite(tmp_path / "float.tif", stack)
    tifffile.imwrite(tmp_path / "imagej.tif", stack, imagej=True, truncate=True)
    tifffile.imwrite(tmp_path / "bands.tif", stack, photometric="minisblack", planarconfig="separate")
    for path in [*tmp_path.iterdir(), HEIC / "burst.heic"]:
        with pytest.raises(InputError, match=f"{path.name} is a stack"):
            read(path)


def test_previews_do_not_make_a_stack(tmp_path):
    PICTURE.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[PICTURE.rotate(180)], quality=98)
    PICTURE.save(tmp_path / "pyramid.tif", save_all=True, append_images=[PICTURE.reduce(2), PICTURE.reduce(5)])
    for name, values in ("thumbnail.tif", GREY), ("deep.tif", GREY.astype(np.uint16)):
        with tifffile.TiffWriter(tmp_path / name) as tiff:
            tiff.write(values[:8, :8], subfiletype=1)
            tiff.write(values)
    for path in tmp_path.iterdir():
        assert_same(read(path))


@pytest.mark.parametrize("name", ["upright.heic", "turned.heic"])
def test_heic_opens_as_shown(name):
    assert_same(read(HEIC / name, points=[[63, 1]]))


def test_files_cut_anywhere_are_refused_by_name():
    tiff = io.BytesIO()
    tifffile.imwrite(tiff, COLOUR.astype(np.uint16), compression="lzw")
    for content in tiff.getvalue(), deep_png(COLOUR), (HEIC / "turned.heic").read_bytes():
        for length in 6, 30, 100, len(content) // 2, len(content) - 40:
            with pytest.raises(InputError, match="image_a"):
                read(content[:length])


def test_a_jpeg_loads_no_other_decoder(tmp_path):
    PICTURE.save(tmp_path / "a.jpg")
    code = f"""
import sys
from gmtr_jax.io.pictures import as_pil
with as_pil({str(tmp_path / "a.jpg")!r}, "a") as image:
    image.load()
assert not {{"tifffile", "imagecodecs", "pi_heif"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("values", "hot"), [(GREY / np.float32(255), 1.3), (GREY.astype(np.uint16), 65535)])
def test_a_hot_pixel_does_not_blacken_the_others(values, hot):
    values, expected = values.copy(), GREY.copy()
    values[0, 0], expected[0, 0] = hot, 255
    assert_same(read(values), Image.fromarray(expected).convert("RGB"))


def test_unusual_tiffs_and_deep_files_that_pillow_has_opened(tmp_path):
    deep = np.dstack([GREY.astype(np.uint16)] * 3)
    tifffile.imwrite(tmp_path / "white.tif", 65535 - GREY.astype(np.uint16) * 257, photometric="miniswhite")
    tifffile.imwrite(tmp_path / "bands.tif", np.dstack([GREY] * 3), photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "deep.tif", deep, photometric="rgb")
    ppm = b"P6 64 48 65535\n" + deep.astype(">u2").tobytes()
    opened = (Image.open(io.BytesIO(content)) for content in ((tmp_path / "deep.tif").read_bytes(), ppm))
    for image in tmp_path / "white.tif", tmp_path / "bands.tif", *opened:
        assert_same(read(image))
