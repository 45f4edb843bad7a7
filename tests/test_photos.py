"""Images as people have them all reach the model as the same pixels."""

import io

import numpy as np
import pytest
from PIL import Image

from gmtr_jax import InputError
from gmtr_jax.data.framing import Preprocessing
from gmtr_jax.io.photos import read_photo
from gmtr_jax.io.points import as_points

GREY = np.add.outer(np.arange(48) * 3, np.arange(64)).astype(np.uint8)
PICTURE = Image.fromarray(GREY).convert("RGB")


def read(image, box=None, points=None):
    return read_photo(image, "image_a", Preprocessing(16), box, points and as_points(points, "points_a"))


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
        ((GREY, None, [[1, 1], [np.inf, 1]]), "points_a, for image_a: point 2 is not finite"),
        ((GREY, None, [[1, 1], [128, 1]]), "point 2, .* far outside the 64 x 48 image"),
        ((GREY, None, [[0.1, 0.2], [0.9, 0.5]]), "fractions"),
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
