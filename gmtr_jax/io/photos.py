"""An image as a user holds it (a path, a PIL image or an array), taken into a model's frame."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from gmtr_jax.data.framing import Frame, Preprocessing, decode
from gmtr_jax.data.images import check_geometry, check_units, shown_size
from gmtr_jax.errors import InputError
from gmtr_jax.io.pictures import ImageLike, as_pil
from gmtr_jax.io.points import Points

Box = Sequence[float] | np.ndarray | None

_PREVIEW = 640  # the longer side of the copy that a result keeps for its plot


class Photo(NamedTuple):
    name: str
    size: tuple[int, int]  # width and height as shown
    preview: UInt8[np.ndarray, "h w 3"]


class View(NamedTuple):
    """What a model sees of a photo."""

    frame: Frame
    pixels: UInt8[np.ndarray, "side side 3"]


def file_name(image: object) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def read_photo(
    image: ImageLike, argument: str, preprocessing: Preprocessing, box: Box = None, points: Points | None = None
) -> tuple[Photo, list[View]]:
    """The photo, and a view for each of `choose_frames`. Nothing is decoded if the box or the points do not fit."""
    name = file_name(image) or argument
    with as_pil(image, name) as picture:
        size = shown_size(picture)
        frames = choose_frames(name, size, preprocessing, box, points)
        shown, in_shown = decode(picture, frames)
        views = [View(frame, preprocessing.pixels(shown, seen)) for frame, seen in zip(frames, in_shown, strict=True)]
        width, height = (max(1, round(side * min(1, _PREVIEW / max(size)))) for side in size)
        preview = shown.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1)
        return Photo(name, size, np.asarray(preview)), views


def choose_frames(
    name: str, size: tuple[int, int], preprocessing: Preprocessing, box: Box, points: Points | None
) -> list[Frame]:
    """The model's frame, followed by the windows of a panorama. Refuses a box or points that do not fit."""
    xy = np.zeros((0, 2)) if points is None else points.xy
    try:
        corners = [] if box is None else np.asarray(box, float).ravel().tolist()
        check_geometry(xy, corners, size, slack=0.1)
        check_units(xy, corners, size)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name if points is None else f'{points.source}, for {name}'}: {error}.") from None
    windows = [] if corners else preprocessing.windows(size)
    return [preprocessing.frame(size, corners, xy), *windows]
