"""Arrays of any depth as 8-bit images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from gmtr_jax.errors import InputError

MAX_PIXELS = 150_000_000


def check_pixels(size: Sequence[int], name: str) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise InputError(f"{name} is {size[0]} x {size[1]}; an image needs from 1 to {MAX_PIXELS:,} pixels.")


def from_array(array: np.ndarray, name: str) -> Image.Image:
    """Grey or RGB, either perhaps with alpha. Raises ValueError for anything else."""
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3) or array.shape[2:] > (4,):
        raise ValueError(f"it is {array.dtype}{list(array.shape)}, not numbers of shape [height, width(, channels)]")
    height, width = array.shape[:2]
    check_pixels((width, height), name)
    channels = array.shape[2] if array.ndim == 3 else 1
    if channels == 1:
        return Image.fromarray(to_bytes(array.reshape(height, width)))
    if channels in (2, 4):  # an opaque alpha of 65535 says nothing of the colours' range
        colours, alpha = array[..., :-1], array[..., -1]
        return Image.fromarray(np.dstack([to_bytes(colours), to_bytes(alpha)]))
    return Image.fromarray(to_bytes(array))


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Scales pixels to 8 bits from the narrowest usual range that holds them: 1, 255, 10, 12, 14 or 16 bits."""
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    tops = [top for top in (1, 255, 1023, 4095, 16383, 65535) if low >= -0.1 * top and high <= 1.1 * top]
    if not tops or low < -0.1 * max(high, 1):  # filters overshoot a little; normalised images go far below 0
        raise ValueError(f"its values run from {low:g} to {high:g}, not from 0 to 1, 255 or 65535")
    return (values.astype(np.float32) * (255 / tops[0])).round().clip(0, 255).astype(np.uint8)
