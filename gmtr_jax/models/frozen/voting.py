"""Keypoint transfer that needs no training: one fixed Hough kernel on the correlation of strong features.

Lengths are in cells of the feature map. The constants were chosen on training photos.
"""

import functools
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
from gmtr_jax.ops import bilinear_sample, hough_conv

_KERNEL_RADIUS = 5
_OFFSET_VARIANCE = 1.0  # how far a neighbouring match's offset may differ from a match's own, and still vote for it
_DISTANCE_VARIANCE = 8.0  # how far away that neighbour may be
_CORRELATION_POWER = 3  # weak likenesses cast next to no vote
_PEAK_POWER = 5  # an answer is a mean over cells, weighted by this power of their scores,
_PEAK_WIDTH = 3.0  # and by a Gaussian of this deviation around the best
_LEAST_VOTE = 1e-9  # the FFT leaves rounding noise, some of it negative, where there are none

# The confidence. Its lengths are shares of the map's side, so it does not depend on which other points are given.
NEAR = 0.06  # the deviation within which a place counts as the same
_NEIGHBOURHOOD = 0.18  # the deviation within which other cells' matches are asked whether they agree
_SUPPORT_POWER = 3  # of the scores whose share near the answer is taken
_AGREEMENT_POWER = 0.25  # the neighbours' agreement counts for less than that share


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


def gaussian(offsets: Float[Array, "*batch 2"], deviation: float) -> Float[Array, "*batch"]:
    return jnp.exp(-jnp.square(offsets).sum(-1) / (2 * deviation**2))


class VotingTransfer(TransferModel):
    """It has no parameters beyond its backbone's."""

    backbone: Any
    image_size: int

    def encode(self, images: UInt8[Array, "batch h w 3"], as_target: bool = False, train: bool = False) -> FeatureMap:
        return self.backbone(images, train).last.normalised()

    def transfer(
        self, source: FeatureMap, target: FeatureMap, points: Float[Array, "batch n 2"], mask: Bool[Array, "batch n"]
    ) -> Transfer:
        found, confidence = _locate(votes(source, target), points / source.stride)
        return Transfer(jnp.clip(found * target.stride, 0, self.image_size), confidence)


@functools.partial(jnp.vectorize, signature="(s,t),(n,2)->(n,2),(n)")
def _locate(scores: Array, points: Array) -> tuple[Array, Array]:
    side, centres = math.isqrt(len(scores)), cell_indices(len(scores)) + 0.5
    own = bilinear_sample(scores.reshape(side, side, -1), points, 1)  # each point's score for every target cell
    own /= own.max(-1, keepdims=True) + 1e-37
    weights = own**_PEAK_POWER * jnp.exp(-distance_to_best(own) / (2 * _PEAK_WIDTH**2)) + 1e-30
    beyond = points - jnp.clip(points, 0.5, side - 0.5)  # the border cells' centres are not the image's edge
    found = _weighted_mean(centres, weights[..., None]) + beyond

    support = _weighted_mean(gaussian(centres - found[:, None], NEAR * side), own**_SUPPORT_POWER)
    # Each source cell's best match implies a place for the point, if the two move together.
    offsets = centres - points[:, None]
    implied = jnp.asarray(centres)[scores.argmax(1)] - offsets
    voters = gaussian(offsets, _NEIGHBOURHOOD * side) * scores.max(1)
    agreement = _weighted_mean(gaussian(implied - found[:, None], NEAR * side), voters)
    return found, support * agreement**_AGREEMENT_POWER


def _weighted_mean(values: Array | np.ndarray, weights: Array) -> Array:
    """For each point, over the cells."""
    return (values * weights).sum(1) / (weights.sum(1) + 1e-37)
