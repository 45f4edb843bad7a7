"""Keypoint transfer on trained descriptors: Hough votes choose the place, and a windowed soft-argmax refines it."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from gmtr_jax.backbones.adapter import SHARPNESS
from gmtr_jax.hough.fixed import FixedHough
from gmtr_jax.hough.flow import Transfer, cell_indices, distance_to_best
from gmtr_jax.ops import bilinear_sample, unit

_TARGET_WIDTH = 0.6  # of the Gaussian, in cells
_WINDOW = 3  # cells around the best
_VOTE_WEIGHT = 2.0


def dense_logits(
    source: Float[Array, "*batch side side c"],
    target: Float[Array, "*batch side side c"],
    points: Float[Array, "*batch n 2"],
) -> Float[Array, "*batch n cells"]:
    """How well each source point, measured in cells, fits each cell of the target."""
    cells = target.reshape(*target.shape[:-3], -1, target.shape[-1])
    return SHARPNESS * jnp.matmul(unit(bilinear_sample(source, points, 1)), cells.mT, precision="highest")


def gaussian_target_loss(
    logits: Float[Array, "*batch cells"], places: Float[Array, "*batch 2"]
) -> Float[Array, "*batch"]:
    """Cross-entropy with a Gaussian around the true place. All other cells are its negatives."""
    squared = jnp.square(places[..., None, :] - cell_indices(logits.shape[-1]) - 0.5).sum(-1)
    return -(nn.softmax(-squared / (2 * _TARGET_WIDTH**2)) * nn.log_softmax(logits)).sum(-1)


class AdaptedHough(FixedHough):
    def field(self, source: Array, target: Array) -> tuple[Array, Array, Array]:
        return super().field(source, target), source, target

    def locate(
        self, field: tuple[Array, ...], points: Float[Array, "batch n 2"], mask: Bool[Array, "batch n"]
    ) -> Transfer:
        """The confidence is the probability within a cell or two of the answer."""
        votes, source, target = field
        stride, centres = self.image_size / source.shape[1], cell_indices(votes.shape[-1]) + 0.5
        rows = bilinear_sample(votes.reshape(*source.shape[:3], votes.shape[-1]), points, stride)
        logits = dense_logits(source, target, points / stride) + _VOTE_WEIGHT * jnp.log(rows + 1e-20)
        found = jnp.matmul(
            nn.softmax(logits, where=distance_to_best(logits) <= _WINDOW**2), centres, precision="highest"
        )
        near = jnp.exp(-jnp.square(centres - found[..., None, :]).sum(-1) / 2)
        return Transfer(found * stride, (nn.softmax(logits) * near).sum(-1))
