"""A small trained network on a frozen backbone, whose maps then need computing only once a run."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from gmtr_jax.backbones.base import FeatureMaps
from gmtr_jax.backbones.network import Network
from gmtr_jax.ops import bilinear_sample, unit

SHARPNESS = 20.0  # turns the cosine of two descriptors into a logit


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
        x = (x if sources is None else bilinear_sample(x, sources, 1)).reshape(-1, rows, cols, self.width)
        for reach in 1, 2, 4:
            taps = self.param(f"taps{reach}", nn.initializers.normal(0.3), (3, 3, self.width))
            wide = jnp.pad(x, [(0, 0), (reach, reach), (reach, reach), (0, 0)], "edge")
            # Shifted sums: on a CPU, the gradient of a depthwise convolution is far slower.
            near = sum(wide[:, i * reach :, j * reach :][:, :rows, :cols] * taps[i, j] for i, j in np.ndindex(3, 3))
            hidden = nn.relu(nn.Dense(self.width, name=f"mix{reach}")(jnp.reshape(near, (-1, self.width))))
            x += nn.Dense(self.width, kernel_init=nn.initializers.zeros, name=f"out{reach}")(hidden).reshape(x.shape)
        return unit(x).reshape(*batch, rows, cols, self.width)


class Ensemble(nn.Module):
    """Adapters that start from different weights. Each has its own contrastive loss, so their errors differ."""

    width: int
    count: int

    @nn.compact
    def __call__(self, maps: Array, sources: Array | None = None) -> list[Array]:
        names = ["adapter", *(f"adapter{number}" for number in range(2, self.count + 1))]
        return [Adapter(self.width, name=name)(maps, sources) for name in names]


def join(members: list[Array]) -> Array:
    """The cosine of two joined cells is the mean of the members' cosines."""
    return jnp.concatenate(members, -1) / len(members) ** 0.5


class Adapted(nn.Module):
    """A network's last map, through an `Ensemble`. The network's variables are in the collection "frozen"."""

    inner: Network
    width: int
    count: int

    BATCH_NORM: ClassVar[bool] = False

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch h w 3"], train: bool = False) -> FeatureMaps:
        network = self.inner.clone(parent=None, name=None)
        frozen = self.variable("frozen", "weights", lambda: network.init(self.make_rng("params"), images))
        maps = FeatureMaps(*network.apply(frozen.value, images))
        ensemble = Ensemble(self.width, self.count)
        nn.share_scope(self, ensemble)
        adapted = join(ensemble(unit(maps.last)))
        return FeatureMaps(adapted, adapted, maps.summary)
