"""An image as a user holds it (a path, bytes, a PIL image or an array), as a PIL image."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from gmtr_jax.data.images import (
    check_pixels,
    opened,
    to_bytes,
)
from gmtr_jax.errors import InputError

ImageLike = os.PathLike[str] | Image.Image | ArrayLike


@contextlib.contextmanager
def as_pil(image: ImageLike, name: str) -> Iterator[Image.Image]:
    if isinstance(image, str | os.PathLike | bytes):
        with opened(io.BytesIO(image) if isinstance(image, bytes) else Path(image).expanduser(), name) as picture:
            yield picture
        return
    try:
        picture = image if isinstance(image, Image.Image) else _from_array(np.asarray(image), name)
        check_pixels(picture.size, name)
        picture.load()  # now, or `decode` would shrink the caller's own image
        yield picture
    except InputError:
        raise
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot use {name} as an image: {error}.") from error


def _from_array(array: np.ndarray, name: str) -> Image.Image:
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3) or array.shape[2:] > (4,):
        raise ValueError(f"it is {array.dtype}{list(array.shape)}, not numbers of shape [height, width(, channels)]")
    check_pixels(array.shape[1::-1], name)
    return Image.fromarray(to_bytes(array[..., 0] if array.shape[2:] == (1,) else array))
