"""Decoding images, and taking them and their points into a model's square frame."""

import dataclasses
import io
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from gmtr_jax.errors import InputError


def decode(data: bytes, name: str) -> Image.Image:
    """An encoded image as RGB."""
    try:
        return Image.open(io.BytesIO(data)).convert("RGB")
    except OSError as error:
        raise InputError(f"{name} is not a readable image: {error}") from error


@dataclasses.dataclass(frozen=True)
class Frame:
    """The part of an image that a model sees, stretched to `size` x `size` pixels."""

    box: tuple[float, float, float, float]
    size: int

    def to_model(self, points: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
        corner, far_corner = np.reshape(self.box, (2, 2))
        return ((points - corner) * self.size / (far_corner - corner)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a model wants its images."""

    size: int
    crop_to_box: bool = True
    resample: str = "bicubic"

    def frame(self, image_size: Sequence[int], box: Sequence[float] = ()) -> Frame:
        left, top, right, bottom = box if self.crop_to_box and len(box) else (0, 0, *image_size)
        return Frame((float(left), float(top), float(right), float(bottom)), self.size)

    def pixels(self, image: Image.Image, frame: Frame) -> UInt8[np.ndarray, "size size 3"]:
        """Crops and resizes in one step. Where the frame reaches beyond the image, it is black."""
        left, top, right, bottom = frame.box
        if left < 0 or top < 0 or right > image.width or bottom > image.height:
            x, y = math.floor(left), math.floor(top)
            image = image.crop((x, y, math.ceil(right), math.ceil(bottom)))
            left, top, right, bottom = left - x, top - y, right - x, bottom - y
        resample = Image.Resampling[self.resample.upper()]
        return np.asarray(image.resize((self.size, self.size), resample, (left, top, right, bottom)))
