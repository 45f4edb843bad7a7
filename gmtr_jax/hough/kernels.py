"""Hough kernels whose entries share parameters."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from gmtr_jax.backbones.base import Compute
from gmtr_jax.ops.hough_conv import folded_form, hough_conv

KINDS = ("psi", "iso", "full")

# The class of each pair of scale offsets, numbered as in the authors' checkpoints.
_SCALE_CLASSES = {
    "psi": [[1, 3, 2], [3, 0, 3], [2, 3, 1]],
    "iso": [[0, 2, 1], [2, 0, 2], [1, 2, 0]],
    "full": [[0, 1, 2], [3, 4, 5], [6, 7, 8]],
}


@functools.cache
def kernel_classes(kind: str, size: int, rank: int) -> Int[np.ndarray, "*window"]:
    """The number of the parameter behind each entry of a kernel, in order of first appearance.

    An entry is a pair of offsets (z, z'). "iso" sees only |z - z'|. "psi" also sees |z| and |z'|, though
    not which is which. "full" shares nothing.
    """
    numbers: dict[tuple[int, ...], int] = {}
    classes = []
    for y, x, v, u in itertools.product(range(-(size // 2), size // 2 + 1), repeat=4):
        apart = (y - v) ** 2 + (x - u) ** 2
        keys = {"iso": (apart,), "psi": (apart, *sorted([y**2 + x**2, v**2 + u**2])), "full": (y, x, v, u)}
        classes.append(numbers.setdefault(keys[kind], len(numbers)))
    spatial = np.reshape(classes, (size,) * 4)
    return spatial if rank == 4 else np.add.outer(np.multiply(_SCALE_CLASSES[kind], len(numbers)), spatial)


def expand_kernel(weights: Float[Array, "*channels classes"], classes: Int[np.ndarray, "*window"]) -> Array:
    """Each entry is its class's parameter divided by the size of the class."""
    return (weights / np.bincount(classes.ravel()))[..., classes]


class HoughLayer(nn.Module):
    """One CHM layer: `hough_conv` between every input and output channel, plus a bias."""

    kind: str
    size: int
    rank: int
    channels: int = 1
    compute: Compute = Compute()

    @nn.compact
    def __call__(self, x: Float[Array, "inputs batch *grid"]) -> Float[Array, "channels batch *grid"]:
        classes = kernel_classes(self.kind, self.size, self.rank)
        sizes, bound = np.bincount(classes.ravel()), classes.size**-0.5
        full, six = self.kind == "full", self.rank == 6

        def initial_weights(key: Array, shape: tuple[int, ...]) -> Array:
            if full:
                return jax.random.uniform(key, shape) * bound / (1000 if six else 1)
            return jnp.abs(jax.random.normal(key, shape)) / 1000 * (sizes if six else 1)

        def initial_bias(key: Array, shape: tuple[int, ...]) -> Array:
            if full and not six:
                return jnp.zeros(shape)
            return jax.random.uniform(key, shape, minval=-bound, maxval=bound)

        weights = self.param("weights", initial_weights, (self.channels, len(x), len(sizes)))
        bias = self.param("bias", initial_bias, (self.channels,))
        kernels, x = expand_kernel(weights, classes).astype(self.compute.dtype), x.astype(self.compute.dtype)
        convolve = folded_form if self.compute.direct_hough else hough_conv
        outputs = [sum(map(convolve, x, by_input), start=bias[channel]) for channel, by_input in enumerate(kernels)]
        return jnp.stack(outputs)
