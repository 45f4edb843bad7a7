"""GMTR's graph transformer on a bare problem: it proposes the permutations that the search starts from."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from gmtr_jax.arrays import AnyArray
from gmtr_jax.graphs.problems import NEIGHBOURS, FactoredCost, Problem
from gmtr_jax.graphs.search import Starts, padded_length
from gmtr_jax.matching.normalise import log_sinkhorn
from gmtr_jax.matching.transformer import TransformerSolver
from gmtr_jax.ops import hungarian

MAX_NETWORK_SIZE = 128  # above it, the search runs alone


class Association(NamedTuple):
    """A padded association graph, in which every node receives from the same number of senders."""

    nodes: Float[AnyArray, "n n"]
    senders: Int[AnyArray, "n n neighbours"]
    weights: Float[AnyArray, "n n neighbours"]
    rows: Bool[AnyArray, " n"]
    cols: Bool[AnyArray, " n"]


def association(problem: Problem, length: int) -> Association:
    (n1, n2), (nodes, allies, weights) = problem.shape, problem.association()

    def padded(x: np.ndarray, dtype: type) -> np.ndarray:
        return np.pad(x, [(0, length - n1), (0, length - n2), *[(0, 0)] * (x.ndim - 2)]).astype(dtype)

    nodes, weights = (padded(x / (np.sqrt(np.mean(x**2)) + 1e-9), np.float32) for x in (nodes, weights))
    senders = padded(allies[..., 0] * length + allies[..., 1], np.int32)
    return Association(nodes, senders, weights, np.arange(length) < n1, np.arange(length) < n2)


class QAPNetwork(nn.Module):
    @nn.compact
    def __call__(self, x: Association) -> Float[Array, "n n"]:
        """The log-probability of each assignment."""
        count = x.nodes.size
        graph = jraph.GraphsTuple(
            nodes=x.nodes.reshape(count, 1),
            edges=x.weights.ravel(),
            senders=x.senders.ravel(),
            receivers=jnp.repeat(jnp.arange(count), NEIGHBOURS),
            globals=None,
            n_node=jnp.array([count]),
            n_edge=jnp.array([count * NEIGHBOURS]),
        )
        return log_sinkhorn(TransformerSolver(name="solver").scores(graph, x.rows, x.cols), x.rows, x.cols)


def relaxed_cost(probs: Float[Array, "n n"], cost: FactoredCost) -> Float[Array, ""]:
    """vec(S)^T K vec(S), without forming K. It needs no labels. A random permutation scores 0 on average."""
    moved = jnp.einsum("ia,ab,jb->ij", probs, cost.b, probs, precision="highest")
    return (cost.linear * probs).sum() + (cost.a * moved).sum()


_apply = jax.jit(QAPNetwork().apply)


def network_starts(problem: Problem, variables: dict[str, Any]) -> Starts | None:
    """Draws permutations by rounding the network's answer with Gumbel noise. None for too large a problem."""
    (n1, n2), size = problem.shape, max(problem.shape)
    if not 1 < size <= MAX_NETWORK_SIZE or min(n1, n2) == 0:
        return None
    scores = np.zeros((size, size))  # dummies are all alike
    scores[:n1, :n2] = np.asarray(_apply(variables, association(problem, padded_length(size))))[:n1, :n2]
    return lambda rng: np.asarray(hungarian(scores + rng.gumbel(size=scores.shape)))
