"""Matching in which a point may have no partner: each match competes with staying alone.

It is less accurate than `landmarks`, but not tied to the keypoints that it was trained on.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.matching.affinity import Affinities, CosineAffinity, both
from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.solver import Solution
from gmtr_jax.models.frozen.adapter import SHARPNESS
from gmtr_jax.ops import unit


class PartialAffinity(nn.Module):
    """The cosine, plus what each point has learned of its chance of any partner. Staying alone is worth 0."""

    @nn.compact
    def __call__(self, a: PointFeatures, b: PointFeatures, graph_a: Graph, graph_b: Graph) -> Affinities:
        eagerness = nn.Dense(1, kernel_init=nn.initializers.zeros, precision="highest", name="eagerness")
        cosine = CosineAffinity()(a, b, graph_a, graph_b)
        return cosine._replace(nodes=cosine.nodes + (eagerness(unit(a.local)) + eagerness(unit(b.local)).mT - 1) / 2)


class PartialSolver(nn.Module):
    """Each point chooses among the other image's points and none. A match's probability is that both choose it."""

    def __call__(self, affinities: Affinities, graph_a: Graph, graph_b: Graph) -> Solution:
        valid = both(graph_a.mask, graph_b.mask)
        logits = jnp.where(valid, SHARPNESS * affinities.nodes, -jnp.inf)

        def choice(logits: Array) -> Array:
            with_none = jnp.pad(logits, [(0, 0), (0, 1)])  # a last column of zeros
            return nn.log_softmax(with_none)[:, :-1]

        gain = nn.relu(affinities.nodes)
        return Solution(choice(logits) + choice(logits.T).T, scores=gain, worthwhile=gain > 0)
