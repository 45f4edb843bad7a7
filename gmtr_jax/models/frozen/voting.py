"""Keypoint transfer that needs no training: one fixed Hough kernel on the correlation of strong features.

Lengths are in cells of the feature map. The constants were chosen on training photos.
"""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, UInt8

from gmtr_jax.backbones.base import FeatureMap
from gmtr_jax.hough.flow import Transfer, cell_indices, distance_to_best
from gmtr_jax.hough.model import TransferModel
from gmtr_jax.hough.voting import mutual_filter
from gmtr_jax.models.frozen.scores import NEAR, dense_logits, share_near
from gmtr_jax.ops import bilinear_sample, hough_conv

_KERNEL_RADIUS = 5
_OFFSET_VARIANCE = 1.0  # how far a neighbouring match's offset may differ from a match's own, and still vote for it
_DISTANCE_VARIANCE = 8.0  # how far away that neighbour may be
_CORRELATION_POWER = 3  # weak likenesses cast next to no vote
_PEAK_POWER = 5  # an answer is a mean over cells, weighted by this power of their scores,
_PEAK_WIDTH = 3.0  # and by a Gaussian of this deviation around the best
_LEAST_VOTE = 1e-9  # the FFT leaves rounding noise, some of it negative, where there are none

_VOTE_POWER = 3  # the confidence takes the share of this power of a point's scores
_VOTE_NEAR = NEAR / 2  # that lies this near its answer: votes peak more sharply than features


def fixed_kernel() -> Float[np.ndarray, "k k k k"]:
    """A neighbouring match votes the more, the nearer it is and the more its offset agrees."""
    source, target = np.ogrid[-_KERNEL_RADIUS : _KERNEL_RADIUS + 1, -_KERNEL_RADIUS : _KERNEL_RADIUS + 1]
    disagreement = (source - target) ** 2 / (2 * _OFFSET_VARIANCE)
    distance = (source**2 + target**2) / (2 * _DISTANCE_VARIANCE)
    one_axis = np.exp(-disagreement - distance)
    kernel = np.einsum("yv,xu->yxvu", one_axis, one_axis)
    return np.where(kernel > _LEAST_VOTE, kernel, 0).astype(np.float32)  # denormal numbers are slow


def votes(source: FeatureMap, target: FeatureMap) -> Float[Array, "batch cells cells"]:
    """The score of every match of a source cell with a target cell."""
    cosines = jnp.einsum("byxc,bvuc->byxvu", source.cells, target.cells, precision="highest")
    voted = hough_conv(nn.relu(cosines) ** _CORRELATION_POWER, fixed_kernel())
    cells = source.cells.shape[1] ** 2
    return mutual_filter(jnp.maximum(voted, _LEAST_VOTE).reshape(-1, cells, cells))


class VotingTransfer(TransferModel):
    """It has no parameters beyond its backbone's."""

    backbone: Any
    image_size: int

    def encode(self, images: UInt8[Array, "batch h w 3"], as_target: bool = False, train: bool = False) -> FeatureMap:
        return self.backbone(images, train).last.normalised()

    def transfer(
        self, source: FeatureMap, target: FeatureMap, points: Float[Array, "batch n 2"], mask: Bool[Array, "batch n"]
    ) -> Transfer:
        """The confidence asks three things: do the features alone point to the answer, are the votes gathered
        there, and do the answer's own votes lead back to the point?
        """
        scores, start = votes(source, target), points / source.stride
        there = _scores_of(scores, start)
        found = _peak(there, start)

        by_features = share_near(nn.softmax(dense_logits(source.sample(points), target.cells)), found)
        by_votes = share_near(there**_VOTE_POWER, found, _VOTE_NEAR)
        by_return = share_near(_scores_of(scores.mT, found) ** _VOTE_POWER, start, _VOTE_NEAR)
        confidence = (by_features * by_votes) ** 0.4 * by_return**0.2  # a weighted geometric mean
        return Transfer(jnp.clip(found * target.stride, 0, self.image_size), confidence)


def _scores_of(scores: Float[Array, "batch cells cells"], points: Float[Array, "batch n 2"]) -> Array:
    """Each point's score for every cell of the other map, with 1 for the best."""
    cells = scores.shape[-1]
    own = bilinear_sample(scores.reshape(-1, math.isqrt(cells), math.isqrt(cells), cells), points, 1)
    return own / (own.max(-1, keepdims=True) + 1e-37)


def _peak(scores: Float[Array, "batch n cells"], points: Float[Array, "batch n 2"]) -> Float[Array, "batch n 2"]:
    cells = scores.shape[-1]
    weights = scores**_PEAK_POWER * jnp.exp(-distance_to_best(scores) / (2 * _PEAK_WIDTH**2)) + 1e-30
    mean = (weights[..., None] * (cell_indices(cells) + 0.5)).sum(-2) / weights.sum(-1, keepdims=True)
    beyond = points - jnp.clip(points, 0.5, math.isqrt(cells) - 0.5)  # the border cells' centres are not the edge
    return mean + beyond
