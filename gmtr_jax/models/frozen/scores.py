"""How well a point's descriptor fits each cell of a map, and how much of such scores lies near an answer."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from gmtr_jax.hough.flow import cell_indices
from gmtr_jax.models.frozen.adapter import SHARPNESS
from gmtr_jax.ops import unit

# The deviation within which a place counts as the same. It is a share of the map's side, and not of the points'
# extent, so that a point's confidence does not depend on which other points are given.
NEAR = 0.06


def dense_logits(
    descriptors: Float[Array, "*batch n c"], target: Float[Array, "*batch side side c"]
) -> Float[Array, "*batch n cells"]:
    cells = target.reshape(*target.shape[:-3], -1, target.shape[-1])
    return SHARPNESS * jnp.matmul(unit(descriptors), cells.mT, precision="highest")


def share_near(
    weights: Float[Array, "*batch cells"], places: Float[Array, "*batch 2"], deviation: float = NEAR
) -> Float[Array, "*batch"]:
    """The share of the cells' weights under a Gaussian around each place, which is in cells."""
    cells = weights.shape[-1]
    squared = jnp.square(cell_indices(cells) + 0.5 - places[..., None, :]).sum(-1)
    near = jnp.exp(-squared / (2 * (deviation * math.isqrt(cells)) ** 2))
    return (weights * near).sum(-1) / (weights.sum(-1) + 1e-37)
