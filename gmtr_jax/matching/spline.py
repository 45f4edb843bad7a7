"""Spline convolutions (Fey et al., 2018), which mix the graph's geometry into the point features."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import jraph
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from gmtr_jax.backbones.base import full_precision
from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.layers import symmetric_uniform

KNOTS = 5


class Basis(NamedTuple):
    """The four knots around each edge's offset, and their weights."""

    knots: Int[Array, "*batch edges 4"]
    weights: Float[Array, "*batch edges 4"]


def spline_basis(graph: Graph, image_size: int | None) -> Basis:
    """B-splines of degree 1 on 5 x 5 knots, over each edge's offset in the image, or else in the points' extent."""
    size = _extent(graph)[..., None, None] if image_size is None else image_size
    sender, receiver = (jnp.take_along_axis(graph.points, graph.edges[..., [end]], -2) for end in (0, 1))
    position = jnp.clip(0.5 + (sender - receiver) / (2 * size), 0, 1)[..., None, :] * (KNOTS - 1)
    corners = jnp.minimum(position.astype(int), KNOTS - 2) + jnp.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    return Basis(corners[..., 0] + KNOTS * corners[..., 1], (1 - jnp.abs(position - corners)).prod(-1))


def _extent(graph: Graph) -> Float[Array, "*batch"]:
    """The longer side of the box around the points; 1 if it has none."""
    real = graph.mask[..., None]
    high = jnp.max(graph.points, -2, where=real, initial=-jnp.inf)
    low = jnp.min(graph.points, -2, where=real, initial=jnp.inf)
    extent = (high - low).max(-1)
    return jnp.where(extent > 0, extent, 1)


@functools.partial(jnp.vectorize, signature="(n,k,c),(e,2),(e),(e,4),(e,4)->(n,c)")
def _strongest_message(mapped: Array, edges: Array, edge_mask: Array, knots: Array, weights: Array) -> Array:
    messages = (mapped[edges[:, :1], knots] * weights[..., None]).sum(1)
    strongest = jraph.segment_max(jnp.where(edge_mask[:, None], messages, -jnp.inf), edges[:, 1], len(mapped))
    return jnp.where(strongest == -jnp.inf, 0, strongest)


class SplineConv(nn.Module):
    """Adds to a linear map of each point the channel-wise maximum of its neighbours' messages."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch n c"], graph: Graph, basis: Basis) -> Float[Array, "*batch n c"]:
        *batch, n, channels = x.shape
        matrices = KNOTS**2 + 1  # one a knot, then the point's own
        kernel = self.param("kernel", symmetric_uniform(KNOTS**2 * channels), (channels, matrices * channels))
        bias = self.param("bias", nn.initializers.zeros, (channels,))

        # One product of the points with all matrices, then a blend of four results, is far quicker
        # than blending a matrix for every edge.
        with full_precision(self.dtype):
            mapped = x.reshape(-1, channels).astype(self.dtype) @ kernel.astype(self.dtype)
        mapped = mapped.reshape(*batch, n, matrices, channels)
        return _strongest_message(mapped, graph.edges, graph.edge_mask, *basis) + mapped[..., -1, :] + bias


class SplineRefinement(nn.Module):
    """The residual block `x + 0.1 conv2(relu(conv1(x)))`."""

    image_size: int | None = None  # None: offsets are relative to each graph's own extent
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch n c"], graph: Graph) -> Float[Array, "*batch n c"]:
        basis = spline_basis(graph, self.image_size)
        hidden = nn.relu(SplineConv(self.dtype, name="conv1")(x, graph, basis))
        return x + 0.1 * SplineConv(self.dtype, name="conv2")(hidden, graph, basis)
