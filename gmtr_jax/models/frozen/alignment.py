"""A solver that needs no training: it alternates soft matching with fitting one point set onto the other.

Where a match (i, a) lands depends on all other matches, so this solves a graph matching problem whose
pairwise terms say "keep the shape, up to rotation, scale, reflection and a smooth bend". Fitting the map
instead of listing those terms keeps memory at n1 x n2. Points are complex numbers here.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gmtr_jax.matching.affinity import Affinities
from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.normalise import log_sinkhorn
from gmtr_jax.matching.solver import Solution

GEOMETRY_WEIGHT = 0.45  # by default, against the cosine of the features
_REACH = 0.65  # how far a point may land from its partner, in root-mean-square radii of the point set
_TURNS = np.exp(1j * np.radians([0, -60, 60]))  # starts for the fit, each tried plain and mirrored
_MIRROR_COST = 0.05  # a mirrored fit must be this much better, in mean score
_FIT_ROUNDS, _BEND_ROUNDS = 4, 3
_SPACING = 2.0  # over the root of their number, about how far apart points lie, in the same radii


class _Match(NamedTuple):
    scores: Array
    log_probs: Array
    weights: Array  # how much each match counts in the next fit: it must be likely, and near


def _squared(z: Array) -> Array:
    return z.real**2 + z.imag**2


def _standardised(graph: Graph) -> Array:
    """Zero mean and unit radius, with the model's stretch to a square undone."""
    count = jnp.maximum(graph.mask.sum(), 1)
    z = jnp.where(graph.mask, graph.points[:, 0] * graph.aspect + 1j * graph.points[:, 1], 0)
    z = jnp.where(graph.mask, z - z.sum() / count, 0)
    return z / jnp.sqrt(_squared(z).sum() / count + 1e-6)


def _fit_similarity(x: Array, y: Array, weights: Array) -> Array:
    """`x`, moved onto `y` as the weighted matches suggest."""
    rows, cols, total = weights.sum(1), weights.sum(0), weights.sum() + 1e-9
    centre = (cols * y).sum() / total
    x, y = x - (rows * x).sum() / total, y - centre
    turn = (x.conj()[:, None] * weights * y).sum()
    scale = jnp.sqrt(((cols * _squared(y)).sum() + 1e-6) / ((rows * _squared(x)).sum() + 1e-6))
    return centre + x * scale * turn / jnp.sqrt(_squared(turn) + 1e-18)


def _mean_score(scores: Array, log_probs: Array) -> Array:
    return (jnp.exp(log_probs) * scores).sum() / (jnp.exp(log_probs).sum() + 1e-9)


class AlignmentSolver(nn.Module):
    """Scores a match by its affinity, plus `weight` times how near the fitted map takes the point."""

    weight: float = GEOMETRY_WEIGHT

    def __call__(self, affinities: Affinities, graph_a: Graph, graph_b: Graph) -> Solution:
        x, y = _standardised(graph_a), _standardised(graph_b)
        # Two points fit any others exactly, so their geometry says nothing.
        count = jnp.minimum(graph_a.mask.sum(), graph_b.mask.sum())

        def match(moved: Array, reach: Array | float) -> _Match:
            near = jnp.where(count > 2, jnp.exp(-_squared(moved[:, None] - y) / (2 * reach**2)), 1)
            scores = affinities.nodes + self.weight * near
            log_probs = log_sinkhorn(scores, graph_a.mask, graph_b.mask)
            return _Match(scores, log_probs, jnp.exp(log_probs) * near)

        def align(start: Array) -> tuple[Array, Array]:
            def refit(_: int, moved: Array) -> Array:
                return _fit_similarity(start, y, match(moved, _REACH).weights)

            moved = jax.lax.fori_loop(0, _FIT_ROUNDS, refit, start)
            scores, log_probs, _ = match(moved, _REACH)
            return moved, _mean_score(scores, log_probs)

        starts = jnp.concatenate([jnp.outer(_TURNS, x), jnp.outer(_TURNS, -x.conj())])
        mirrored = np.arange(len(starts)) >= len(_TURNS)
        fits, quality = jax.vmap(align)(starts)
        rigid = fits[(quality - _MIRROR_COST * mirrored).argmax()]

        # Then each point follows what its neighbours still lack, at the scale of the points' spacing.
        reach = jnp.minimum(_REACH, _SPACING / jnp.sqrt(count.clip(1)))
        neighbours = jnp.exp(-_squared(x[:, None] - x) / (2 * reach**2)) * (1 - jnp.eye(len(x)))

        def bend(_: int, moved: Array) -> Array:
            weights = match(moved, reach).weights
            lack = (weights * (y - rigid[:, None])).sum(1)
            return rigid + (neighbours * lack).sum(1) / ((neighbours * weights.sum(1)).sum(1) + 1)

        scores, log_probs, weights = match(jax.lax.fori_loop(0, _BEND_ROUNDS, bend, rigid), reach)
        overall = jnp.clip(_mean_score(scores, log_probs) / (1 + self.weight), 0, 1)
        return Solution(log_probs, scores=scores, confidence=jnp.sqrt(weights) * overall)
