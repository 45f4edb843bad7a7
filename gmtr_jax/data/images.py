"""Decoding images, and checking that points and boxes fit them."""

import contextlib
import struct
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from gmtr_jax.errors import InputError

MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")  # not EPS, which Pillow hands to Ghostscript


@contextlib.contextmanager
def opened(file: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    """An image whose pixels are not yet decoded. Any failure, then or later, gets a message with its name."""
    try:
        # Given a path, Pillow maps a raw TIFF into memory, and scrambles it if it is to be turned.
        with file.open("rb") if isinstance(file, Path) else file as stream:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(stream, formats=[x for x in _FORMATS if x in Image.registered_extensions().values()])
            check_pixels(image.size, name)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a supported format ({', '.join(_FORMATS)}).") from None
    except (OSError, SyntaxError, ValueError, struct.error) as error:
        raise InputError(f"Cannot read the image {name}: {getattr(error, 'strerror', None) or error}.") from error


def check_pixels(size: Sequence[int], name: str) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise InputError(f"{name} is {size[0]} x {size[1]}; an image needs from 1 to {MAX_PIXELS:,} pixels.")


def shown_size(image: Image.Image) -> tuple[int, int]:
    """Width and height as a viewer shows them, without decoding. Pillow turns TIFF files by itself."""
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def as_shown(image: Image.Image) -> Image.Image:
    """8-bit RGB, turned as its EXIF tag says, and over white where it is transparent."""
    image.load()
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these at 255
        image = Image.fromarray(to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Scales pixels to 8 bits from the narrowest usual range that holds them: 1, 255, 10, 12, 14 or 16 bits."""
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    tops = [top for top in (1, 255, 1023, 4095, 16383, 65535) if low >= -0.1 * top and high <= 1.1 * top]
    if not tops or low < -0.1 * max(high, 1):  # filters overshoot a little; normalised images go far below 0
        raise ValueError(f"its values run from {low:g} to {high:g}, not from 0 to 1, 255 or 65535")
    return (values.astype(np.float32) * (255 / tops[0])).round().clip(0, 255).astype(np.uint8)


def check_geometry(points: np.ndarray, box: Sequence[float], size: Sequence[int], slack: float) -> None:
    """Raises ValueError for a bad box, or a point more than `slack` image sizes outside the image."""
    bounds, shape = np.array(size), f"the {size[0]} x {size[1]} image"
    if len(box):
        corners = np.reshape(box, (2, 2)) if len(box) == 4 else np.zeros((2, 2))
        if not (corners[1] > corners[0]).all():
            raise ValueError(f"the box {np.round(box, 1).tolist()} is not left, top, right, bottom with some area")
        if (corners[1] <= 0).any() or (corners[0] >= bounds).any() or (abs(corners / bounds - 0.5) > 1).any():
            raise ValueError(f"the box {np.round(box, 1).tolist()} lies far outside {shape}")
    if not np.isfinite(points).all():
        raise ValueError(f"point {np.isfinite(points).all(1).argmin() + 1} is not finite")
    if (far := (abs(points / bounds - 0.5) > 0.5 + slack).any(1)).any():
        x, y = points[far.argmax()]
        raise ValueError(
            f"point {far.argmax() + 1}, ({x:g}, {y:g}), lies far outside {shape}. Points must be (x, y) in "
            "pixels of the picture as shown, at this size"
        )


def check_units(points: np.ndarray, box: Sequence[float], size: Sequence[int]) -> None:
    """Raises ValueError if a user's points, taken together, cannot be pixels of this image and its box."""
    if len(points) > 1 and min(size) > 16 and (abs(points) <= 1).all() and (points % 1).any():
        raise ValueError("the points look like fractions of the image, not pixels")
    if len(box) and len(points):
        corner, far_corner = np.reshape(box, (2, 2))
        if (abs((points - corner) / (far_corner - corner) - 0.5) > 0.6).any(1).mean() > 0.5:
            raise ValueError(f"most points lie outside the box {np.round(box, 1).tolist()} (left, top, right, bottom)")
