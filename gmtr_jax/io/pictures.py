"""An image as a user holds it (a path, bytes, a PIL image or an array), as a PIL image."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageFile

from gmtr_jax.data.images import opened
from gmtr_jax.data.pixels import check_pixels, from_array
from gmtr_jax.errors import InputError

ImageLike = os.PathLike[str] | Image.Image | ArrayLike


@contextlib.contextmanager
def as_pil(image: ImageLike, name: str) -> Iterator[Image.Image]:
    if isinstance(image, ImageFile.ImageFile) and image.fp is not None and _would_lose_depth(image):
        image.fp.seek(0)
        image = image.fp.read()
    if isinstance(image, str | os.PathLike | bytes):
        with opened(io.BytesIO(image) if isinstance(image, bytes) else Path(image).expanduser(), name) as picture:
            yield picture
        return
    try:
        picture = image if isinstance(image, Image.Image) else from_array(np.asarray(image), name)
        check_pixels(picture.size, name)
        picture.load()  # now, or `decode` would shrink the caller's own image
        yield picture
    except InputError:
        raise
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot use {name} as an image: {error}.") from error


def _would_lose_depth(image: ImageFile.ImageFile) -> bool:
    """Whether Pillow has yet to decode a single image of 16-bit colour, of which it keeps only the upper 8 bits."""
    layouts = [str(layout) for *_, layout in image.tile]  # such as "RGB;16B", or ("RGB", 65535) in a PPM
    is_deep = any(";16" in layout or "65535" in layout for layout in layouts)
    return is_deep and image.mode in ("RGB", "RGBA") and not getattr(image, "is_animated", False)
