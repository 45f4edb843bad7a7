"""The graph transformer that scores the nodes of an association graph (Guo et al., Eqs. 7 to 9)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jax import Array
from jaxtyping import Float

from gmtr_jax.matching.layers import dense, symmetric_uniform
from gmtr_jax.matching.solver import WIDTH, NetworkSolver

_ABSENT = -1e30  # the logit of a missing edge; -inf would give NaN at a node that has no others


def _segment_softmax(logits: Array, segment_ids: Array, num_segments: int) -> Array:
    """`jraph.segment_softmax`, less the costly gradient of the maximum, which cancels anyway."""
    peak = jraph.segment_max(jax.lax.stop_gradient(logits), segment_ids, num_segments)
    weights = jnp.exp(logits - peak[segment_ids])
    return weights / jraph.segment_sum(weights, segment_ids, num_segments)[segment_ids]


class TransformerLayer(nn.Module):
    """Attention over each node's senders. An edge's weight shifts both the key and the value."""

    heads: int
    normalise: bool
    edge_on_key: bool

    @nn.compact
    def __call__(self, graph: jraph.GraphsTuple) -> Float[Array, "nodes 16"]:
        state, weight = graph.nodes, graph.edges[:, None]
        query, key, value = (
            dense(name, self.heads * WIDTH, state, bias=False).reshape(-1, self.heads, WIDTH)
            for name in ("query", "key", "value")
        )
        edge = self.param("edge", symmetric_uniform(1), (self.heads, WIDTH))

        def logits(_: Array, sent: Any, received: Any, __: None) -> Array:
            # The edge term is a scalar times one vector, so its product is taken once a node.
            shift = (received if self.edge_on_key else sent)["shift"]
            products = (received["query"] * sent["key"]).sum(-1) + weight * shift
            return jnp.where(weight > 0, products / WIDTH**0.5, _ABSENT)

        shift = ((query if self.edge_on_key else key) * edge).sum(-1)
        attend = jraph.GraphNetwork(
            update_edge_fn=lambda _, sent, *__: sent["value"] + weight[..., None] * edge,
            attention_logit_fn=logits,
            attention_normalize_fn=_segment_softmax,
            attention_reduce_fn=lambda messages, alpha: (messages * (alpha * (weight > 0))[..., None]).mean(1),
            update_node_fn=lambda _, __, received, ___: received,
        )
        nodes = {"query": query, "key": key, "value": value, "shift": shift}
        hidden = attend(graph._replace(nodes=nodes)).nodes + dense("skip", WIDTH, state, bias=False)
        if self.normalise:
            hidden = nn.relu(nn.LayerNorm(1e-5, use_bias=False, use_scale=False, use_fast_variance=False)(hidden))
        return hidden


class TransformerSolver(NetworkSolver):
    """GMTR's solver: three attention layers, the last with two heads."""

    edge_on_key: bool = True  # the authors' library version added the edge term to the query instead

    @nn.nowrap
    def layer(self, index: int) -> nn.Module:
        last = index == 3
        return TransformerLayer(
            heads=2 if last else 1, normalise=not last, edge_on_key=self.edge_on_key, name=f"layer{index}"
        )
