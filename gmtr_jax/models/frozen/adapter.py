"""A small trained network on a frozen backbone, whose maps then need computing only once a run."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from gmtr_jax.backbones.base import FeatureMap, FeatureMaps, full_precision
from gmtr_jax.ops import bilinear_sample, unit

SHARPNESS = 20.0  # turns the cosine of two descriptors into a logit
_DILATIONS = (1, 2, 4)


class Adapter(nn.Module):
    """Projects each cell, then lets it see its surroundings through three dilated, separable convolutions."""

    width: int

    @nn.compact
    def __call__(
        self, maps: Float[Array, "*batch rows cols channels"], sources: Float[Array, "*batch cells 2"] | None = None
    ) -> Float[Array, "*batch rows cols width"]:
        """The cells of both the input and the output have unit length.

        `sources` warps the maps: it says where each cell is read. That is cheaper after the projection, and equal.
        """
        *batch, rows, cols, channels = maps.shape
        project = nn.Dense(self.width, kernel_init=nn.initializers.orthogonal(), name="project")
        x = project(maps.reshape(-1, channels) * channels**0.5).reshape(*batch, rows, cols, self.width)
        if sources is not None:
            x = bilinear_sample(x, sources, 1)
        x = x.reshape(-1, rows, cols, self.width)
        for reach in _DILATIONS:
            taps = self.param(f"taps{reach}", nn.initializers.normal(0.3), (3, 3, self.width))
            near = _depthwise(x, taps, reach).reshape(-1, self.width)
            hidden = nn.relu(nn.Dense(self.width, name=f"mix{reach}")(near))
            x += nn.Dense(self.width, kernel_init=nn.initializers.zeros, name=f"out{reach}")(hidden).reshape(x.shape)
        return unit(x).reshape(*batch, rows, cols, self.width)


def _depthwise(x: Float[Array, "batch rows cols c"], taps: Float[Array, "3 3 c"], dilation: int) -> Array:
    """A sum of shifted copies: on a CPU, the gradient of a depthwise convolution is far slower."""
    _, rows, cols, _ = x.shape
    padded = jnp.pad(x, [(0, 0), (dilation, dilation), (dilation, dilation), (0, 0)], "edge")
    total = jnp.zeros_like(x)
    for i, j in np.ndindex(3, 3):
        top, left = i * dilation, j * dilation
        total += padded[:, top : top + rows, left : left + cols] * taps[i, j]
    return total


class Adapted(nn.Module):
    """A network's last map, through an ensemble of `count` adapters.

    The adapters start from different weights and each has its own loss, so their errors differ. The network's
    variables are in the collection "frozen". Training stores the result of `frozen_map`, and goes on from there.
    """

    inner: Any
    width: int
    count: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        for name in self._names():
            setattr(self, name, Adapter(self.width))

    def __call__(self, images: UInt8[Array, "batch h w 3"], train: bool = False) -> FeatureMaps:
        frozen = self.frozen_map(images)
        cells = join(self.members(frozen.cells))
        return FeatureMaps(None, FeatureMap(cells, frozen.stride), cells.mean((1, 2)))

    @nn.compact
    def frozen_map(self, images: UInt8[Array, "batch h w 3"]) -> FeatureMap:
        network = self.inner.clone(parent=None, name=None, _deep_clone=True)
        frozen = self.variable("frozen", "weights", lambda: network.init(self.make_rng("params"), images))
        return network.apply(frozen.value, images).last.normalised()

    def members(self, cells: Array, sources: Array | None = None) -> list[Array]:
        """Each adapter's map."""
        with full_precision(self.dtype):
            return [getattr(self, name)(cells, sources) for name in self._names()]

    @nn.nowrap
    def _names(self) -> list[str]:
        return ["adapter", *(f"adapter{number}" for number in range(2, self.count + 1))]


def join(members: list[Array]) -> Array:
    """The cosine of two joined cells is the mean of the members' cosines."""
    return jnp.concatenate(members, -1) / len(members) ** 0.5
