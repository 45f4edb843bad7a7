"""Matching through learned landmarks: two points are partners if the same landmark chooses both.

An image's points compete for each landmark, so an outlier beside a true point does not get a partner too.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.matching.affinity import Affinities, without_edges
from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.solver import Solution
from gmtr_jax.models.frozen.adapter import SHARPNESS
from gmtr_jax.ops import unit

_LEAST_CHANCE = 0.25  # of a match that is worth making
_DOUBT = 3.0  # added to the log-odds, since new images fit the landmarks less well than those trained on


class LandmarkAffinity(nn.Module):
    """The chance that two points are the same one of `count` landmarks, each a descriptor of this `width`."""

    count: int
    width: int

    def setup(self) -> None:
        self.descriptors = self.param("descriptors", nn.initializers.normal(0.1), (self.count, self.width))
        self.bias = self.param("bias", nn.initializers.constant(-1), ())

    def __call__(self, a: PointFeatures, b: PointFeatures, graph_a: Graph, graph_b: Graph) -> Affinities:
        first, second = (
            one_to_one(jnp.exp(self.log_odds(x.local, graph.mask) + _DOUBT))
            for x, graph in ((a, graph_a), (b, graph_b))
        )
        return without_edges(jnp.matmul(first.mT, second, precision="highest"))

    def log_odds(
        self, local: Float[Array, "*batch n width"], mask: Bool[Array, "*batch n"]
    ) -> Float[Array, "*batch count n"]:
        """Of a landmark's being each point, against its being none of them."""
        cosine = jnp.einsum("kc,...nc->...kn", unit(self.descriptors), unit(local), precision="highest")
        return jnp.where(mask[..., None, :], SHARPNESS * (cosine + self.bias / 2), -jnp.inf)


def one_to_one(odds: Float[Array, "*batch rows cols"]) -> Float[Array, "*batch rows cols"]:
    """Each entry's probability, by belief propagation, if a row or column may hold one match or none."""

    def rivals(x: Array, axis: int) -> Array:
        return 1 + nn.relu(x.sum(axis, keepdims=True) - x)

    claims = odds / rivals(odds, -1)
    for _ in range(2):
        claims = odds / rivals(odds / rivals(claims, -2), -1)
    return claims / (1 + claims.sum(-2, keepdims=True))


class LandmarkSolver(nn.Module):
    """Takes the affinities as probabilities, and leaves out the unlikely matches."""

    def __call__(self, affinities: Affinities, graph_a: Graph, graph_b: Graph) -> Solution:
        gain = nn.relu(affinities.nodes - _LEAST_CHANCE)
        return Solution(jnp.log(affinities.nodes), scores=gain, worthwhile=gain > 0)
