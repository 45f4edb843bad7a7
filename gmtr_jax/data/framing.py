"""Taking an image and its points into a model's square frame."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from gmtr_jax.data.images import as_shown, shown_size

_HUGE = 16_000_000  # pixels; up to here, a file gives exactly what its decoded array would
_OVERSAMPLING = 3  # a quick, rough shrinking to this many times the final size does not show


@dataclasses.dataclass(frozen=True)
class Frame:
    """The part of an image that a model sees, stretched to `size` x `size` pixels."""

    box: tuple[float, float, float, float]
    size: int

    @property
    def aspect(self) -> float:
        return (self.box[2] - self.box[0]) / (self.box[3] - self.box[1])

    def to_model(self, points: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
        corner, far_corner = np.reshape(self.box, (2, 2))
        return ((points - corner) * self.size / (far_corner - corner)).astype(np.float32)

    def to_image(self, points: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
        corner, far_corner = np.reshape(self.box, (2, 2))
        return points * (far_corner - corner) / self.size + corner


def decode(image: Image.Image, frame: Frame) -> tuple[Image.Image, Frame]:
    """The image as shown, and the frame in it. A huge JPEG is shrunk as it is decoded."""
    size, (left, top, right, bottom) = shown_size(image), frame.box
    shrink = min(right - left, bottom - top) / (_OVERSAMPLING * frame.size)
    if shrink >= 2 and math.prod(size) > _HUGE:
        image.draft(None, (math.ceil(image.width / shrink), math.ceil(image.height / shrink)))
    image = as_shown(image)
    x, y = image.width / size[0], image.height / size[1]
    return image, Frame((left * x, top * y, right * x, bottom * y), frame.size)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a model wants its images."""

    size: int
    crop_to_box: bool = True  # in a data set; a box that a user passes is always used
    resample: str = "bicubic"

    def frame(self, image_size: Sequence[int], box: Sequence[float] = ()) -> Frame:
        left, top, right, bottom = box if len(box) else (0, 0, *image_size)
        return Frame((float(left), float(top), float(right), float(bottom)), self.size)

    def pixels(self, image: Image.Image, frame: Frame) -> UInt8[np.ndarray, "size size 3"]:
        """Crops and resizes in one step. Where the frame reaches beyond the image, it is black."""
        left, top, right, bottom = frame.box
        if left < 0 or top < 0 or right > image.width or bottom > image.height:
            x, y = math.floor(left), math.floor(top)
            image = image.crop((x, y, math.ceil(right), math.ceil(bottom)))
            left, top, right, bottom = left - x, top - y, right - x, bottom - y
        resample, box = Image.Resampling[self.resample.upper()], (left, top, right, bottom)
        return np.asarray(image.resize((frame.size, frame.size), resample, box, reducing_gap=_OVERSAMPLING))
