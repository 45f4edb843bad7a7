"""A frozen backbone's maps of the training images and of augmented copies, computed once and kept in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from gmtr_jax.backbones.base import FeatureMap
from gmtr_jax.data.augment import augmented, random_pose
from gmtr_jax.data.split import Split
from gmtr_jax.errors import InputError
from gmtr_jax.hardware import images_at_once
from gmtr_jax.training.hosts import progress_bar, say
from gmtr_jax.training.sharding import Devices

CACHE_BYTES = 8 * 2**30


class Views(NamedTuple):
    """View 0 of each image is the image itself."""

    maps: FeatureMap  # [images, views, side, side, channels]
    points: Float[np.ndarray, "images views n 2"]


def encode_views(split: Split, copies: int, seed: int, encode: Callable[[Any], Any], devices: Devices) -> Views:
    """Up to `copies` copies of each image, as fit in `CACHE_BYTES`. Every host keeps all the maps."""
    cells = jax.eval_shape(encode, split.images([0] * devices.count)).cells
    if (size := len(split) * cells.size // devices.count * cells.dtype.itemsize) > CACHE_BYTES:
        raise InputError(
            f"The training images' features would take {size / 2**30:.1f} GiB, and the limit is "
            f"{CACHE_BYTES >> 30}. Lower model.image_size."
        )
    shape = len(split), min(1 + copies, CACHE_BYTES // size)
    say(f"Encoding {len(split):,} images, with {shape[1] - 1} augmented copies of each")

    def rng(image: int, view: int, use: int) -> np.random.Generator:
        return np.random.default_rng([seed, image, view, use])

    poses = np.tile(np.eye(3), (*shape, 1, 1))
    for image, view in np.ndindex(shape):
        if view:
            real = split.points[image][split.landmarks[image] >= 0]
            poses[image, view] = random_pose(real, split.preprocessing.size, rng(image, view, 1))

    def pixels(image: int, view: int) -> np.ndarray:
        plain = split.picture(image, split.preprocessing.size)
        return augmented(plain, poses[image, view], rng(image, view, 2)) if view else plain

    def make_batch(own: np.ndarray) -> np.ndarray:
        return np.stack([pixels(image, view) for image, view in own])

    items = np.array([*np.ndindex(shape)])
    with progress_bar("Encoding", len(items), "image") as progress:
        maps = devices.map(encode, make_batch, items, images_at_once(), progress)
    points = split.points[:, None] @ poses[..., :2, :2] + poses[..., 2:, :2]
    return Views(FeatureMap(maps.cells.reshape(*shape, *maps.cells.shape[1:]), maps.stride), points)
