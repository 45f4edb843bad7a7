"""Arrays of any depth as 8-bit images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from gmtr_jax.errors import InputError

MAX_PIXELS = 150_000_000
_RANGES = (1, 255, 1023, 4095, 16383, 65535)
_ALL_BUT_A_FEW = 0.999
_BLACK = 2  # of 255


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
    top = _narrowest_range(low, high)
    if top is None or low < -0.1 * max(high, 1):  # filters overshoot a little; normalised images go far below 0
        cause = "some of its pixels are NaN, so " if np.isnan(high) else ""
        raise ValueError(f"{cause}its values run from {low:g} to {high:g}, not from 0 to 1, 255 or 65535")
    if top > 1 and 0 < (usual := float(np.quantile(values, _ALL_BUT_A_FEW))) * 255 / top < _BLACK:
        top = _narrowest_range(0, usual) or top  # a few hot pixels must not blacken all the others
    return (values.astype(np.float32) * (255 / top)).round().clip(0, 255).astype(np.uint8)


def _narrowest_range(low: float, high: float) -> int | None:
    return next((top for top in _RANGES if low >= -0.1 * top and high <= 1.1 * top), None)
