"""Affinities between the points and between the edges of two graphs, and their association graph."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import jraph
from jax import Array
from jaxtyping import Float

from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.layers import dense
from gmtr_jax.ops import unit


class Affinities(NamedTuple):
    """The non-zero entries of the matrix K of Lawler's problem. Padded ones are 0."""

    nodes: Float[Array, "*batch n1 n2"]
    edges: Float[Array, "*batch m1 m2"]


class GatedAffinity(nn.Module):
    """Inner products of features, with channels weighted by what the two images show as a whole."""

    @nn.compact
    def __call__(self, a: PointFeatures, b: PointFeatures, graph_a: Graph, graph_b: Graph) -> Affinities:
        context = unit(jnp.concatenate([a.summary, b.summary], -1))

        def gram(gate: str) -> Array:
            weights = jnp.tanh(dense(gate, a.local.shape[-1], context))
            return jnp.einsum("...ic,...jc->...ij", a.local * weights[..., None, :], b.local, precision="highest")

        def edge_differences(x: Array, graph: Graph) -> Array:
            """From [points, others] to [others, edges], so a second call does the other graph."""
            sender, receiver = (jnp.take_along_axis(x, graph.edges[..., [end]], -2) for end in (0, 1))
            return (sender - receiver).mT

        # An edge's feature is the difference of its ends', so edge products follow from point products.
        edges = edge_differences(edge_differences(gram("edge_gate"), graph_a), graph_b)
        return Affinities(
            jnp.where(both(graph_a.mask, graph_b.mask), nn.softplus(gram("node_gate")) - 0.5, 0),
            jnp.where(both(graph_a.edge_mask, graph_b.edge_mask), 0.5 * (nn.softplus(edges) - 0.5), 0),
        )


class CosineAffinity(nn.Module):
    """The cosine of the point features, for a solver that looks at the geometry itself."""

    def __call__(self, a: PointFeatures, b: PointFeatures, graph_a: Graph, graph_b: Graph) -> Affinities:
        cosine = jnp.einsum("...ic,...jc->...ij", unit(a.local), unit(b.local), precision="highest")
        return without_edges(jnp.where(both(graph_a.mask, graph_b.mask), cosine, 0))


def without_edges(nodes: Float[Array, "*batch n1 n2"]) -> Affinities:
    return Affinities(nodes, edges=jnp.zeros((*nodes.shape[:-2], 0, 0), nodes.dtype))


def both(rows: Array, cols: Array) -> Array:
    """The mask of a matrix, from those of its rows and columns."""
    return rows[..., :, None] & cols[..., None, :]


def association_graph(affinities: Affinities, graph_a: Graph, graph_b: Graph) -> jraph.GraphsTuple:
    """One pair's sparse K. Node `i * n2 + a` is the match of i with a; an edge is a pair of edges.

    Each node also has a loop that carries its own affinity. Only edges with a positive weight count.
    """
    n2, count = affinities.nodes.shape[1], affinities.nodes.size
    ends = (graph_a.edges[:, None] * n2 + graph_b.edges).reshape(-1, 2)
    senders, receivers = (jnp.concatenate([ends[:, end], jnp.arange(count)]) for end in (0, 1))
    return jraph.GraphsTuple(
        nodes=affinities.nodes.reshape(count, 1),
        edges=jnp.concatenate([affinities.edges.ravel(), affinities.nodes.ravel()]),
        senders=senders,
        receivers=receivers,
        globals=None,
        n_node=jnp.array([count]),
        n_edge=jnp.array([len(senders)]),
    )
