"""Features at three scales, and their correlation."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from gmtr_jax.backbones.base import full_precision
from gmtr_jax.backbones.layers import Layers
from gmtr_jax.ops import unit

SCALES = (0.5, 1.0, 2.0)  # of the area


def resize(x: Array, size: int, axes: tuple[int, ...]) -> Array:
    """Linear interpolation with aligned corners, as one small product an axis."""
    for axis in axes:
        if (old := x.shape[axis]) != size:
            matrix = np.maximum(1 - np.abs(np.arange(old)[:, None] - np.linspace(0, old - 1, size)), 0)
            x = jnp.moveaxis(jnp.tensordot(x, matrix.astype(x.dtype), (axis, 0), precision="highest"), -1, axis)
    return x


class ScalePyramid(Layers):
    """Resizes a map to each scale, projects it to a quarter of the channels, and resizes it back."""

    @nn.compact
    def __call__(self, features: Float[Array, "batch n n c"]) -> Float[Array, "batch 3 n n c//4"]:
        n, channels = features.shape[-2:]
        init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default
        levels = []
        for index, scale in enumerate(SCALES):
            x = resize(features.astype(self.compute.dtype), round(n * math.sqrt(scale)), (1, 2))
            conv = nn.Conv(channels // 4, (3, 3), use_bias=False, dtype=x.dtype, kernel_init=init, name=f"scale{index}")
            with full_precision(x.dtype):
                x = conv(x)
            levels.append(resize(unit(x.astype(jnp.float32)), n, (1, 2)))
        return jnp.stack(levels, 1).astype(self.compute.dtype)


def correlate(
    source: Float[Array, "batch s n n c"], target: Float[Array, "batch t n n c"]
) -> Float[Array, "batch s t n n n n"]:
    """The positive part of the product of every source cell with every target cell, at all pairs of scales."""
    with full_precision(source.dtype):
        return nn.relu(jnp.einsum("bsyxc,btvuc->bstyxvu", source, target, preferred_element_type=jnp.float32))
