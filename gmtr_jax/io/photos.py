"""An image as a user holds it (a path, a PIL image or an array), taken into a model's frame."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from gmtr_jax.data.framing import Frame, Preprocessing, decode
from gmtr_jax.data.images import (
    check_geometry,
    check_units,
    shown_size,
)
from gmtr_jax.errors import InputError
from gmtr_jax.io.pictures import ImageLike, as_pil
from gmtr_jax.io.points import Points

Box = Sequence[float] | np.ndarray | None

_PREVIEW = 640  # the longer side of the copy that a result keeps for its plot


class Photo(NamedTuple):
    name: str
    size: tuple[int, int]  # width and height as shown
    frame: Frame
    pixels: UInt8[np.ndarray, "side side 3"]
    preview: UInt8[np.ndarray, "h w 3"]


def read_photo(
    image: ImageLike, argument: str, preprocessing: Preprocessing, box: Box = None, points: Points | None = None
) -> Photo:
    """Refuses a box or points that do not fit the image, before it decodes any pixel."""
    name = os.fspath(image) if isinstance(image, str | os.PathLike) else argument
    with as_pil(image, name) as picture:
        size = shown_size(picture)
        frame = preprocessing.frame(size, _checked_box(box, points, size, name))
        shown, seen = decode(picture, frame)
        preview = [max(1, round(side * min(1, _PREVIEW / max(size)))) for side in size]
        small = shown.resize((preview[0], preview[1]), Image.Resampling.BILINEAR, reducing_gap=1)
        return Photo(name, size, frame, preprocessing.pixels(shown, seen), np.asarray(small))


def _checked_box(box: Box, points: Points | None, size: tuple[int, int], name: str) -> list[float]:
    xy = np.zeros((0, 2)) if points is None else points.xy
    try:
        corners = [] if box is None else np.asarray(box, float).ravel().tolist()
        check_geometry(xy, corners, size, slack=0.1)
        check_units(xy, corners, size)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name if points is None else f'{points.source}, for {name}'}: {error}.") from None
    return corners
