"""Spline convolutions (Fey et al., 2018), which mix the graph's geometry into the point features."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.layers import symmetric_uniform

KNOTS = 5


def spline_basis(graph: Graph, image_size: int) -> Float[Array, "*batch edges 25"]:
    """Each edge's weights on the 5 x 5 knots: B-splines of degree 1 over its offset in the image."""
    sender, receiver = (jnp.take_along_axis(graph.points, graph.edges[..., [end]], -2) for end in (0, 1))
    pseudo = jnp.clip(0.5 + (sender - receiver) / (2 * image_size), 0, 1)
    hats = jnp.maximum(1 - jnp.abs(pseudo[..., None] * (KNOTS - 1) - jnp.arange(KNOTS)), 0)
    return (hats[..., 1, :, None] * hats[..., 0, None, :]).reshape(*pseudo.shape[:-1], KNOTS**2)


class SplineConv(nn.Module):
    """Adds to a linear map of each point the channel-wise maximum of its neighbours' messages."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "*batch n c"], graph: Graph, basis: Float[Array, "*batch edges 25"]
    ) -> Float[Array, "*batch n c"]:
        *batch, n, channels = x.shape
        matrices = KNOTS**2 + 1  # one a knot, then the point's own
        kernel = self.param("kernel", symmetric_uniform(KNOTS**2 * channels), (channels, matrices * channels))
        bias = self.param("bias", nn.initializers.zeros, (channels,))

        # One product of the points with all matrices, then a small one with the basis, is far quicker
        # than blending a matrix for every edge.
        mapped = x.reshape(-1, channels).astype(self.dtype) @ kernel.astype(self.dtype)
        mapped = mapped.reshape(*batch, n, matrices, channels)
        weights = jax.nn.one_hot(graph.edges[..., 0], n)[..., None] * basis[..., None, :]
        weights = jnp.pad(weights.astype(self.dtype), [(0, 0)] * (weights.ndim - 1) + [(0, 1)])
        messages = jnp.einsum("...enk,...nkc->...ec", weights, mapped, preferred_element_type=jnp.float32)

        messages = jnp.where(graph.edge_mask[..., None], messages, -jnp.inf)
        gather = jnp.vectorize(lambda m, to: jraph.segment_max(m, to, n), signature="(e,c),(e)->(n,c)")
        strongest = gather(messages, graph.edges[..., 1])
        return jnp.where(strongest == -jnp.inf, 0, strongest) + mapped[..., -1, :] + bias


class SplineRefinement(nn.Module):
    """The residual block `x + 0.1 conv2(relu(conv1(x)))`."""

    image_size: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch n c"], graph: Graph) -> Float[Array, "*batch n c"]:
        basis = spline_basis(graph, self.image_size)
        hidden = nn.relu(SplineConv(self.dtype, name="conv1")(x, graph, basis))
        return x + 0.1 * SplineConv(self.dtype, name="conv2")(hidden, graph, basis)
