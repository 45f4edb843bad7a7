"""CHMNet (Min and Cho, Convolutional Hough Matching Networks, CVPR 2021)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, UInt8

from gmtr_jax.backbones.base import Compute
from gmtr_jax.hough.correlation import ScalePyramid, correlate
from gmtr_jax.hough.flow import Transfer, kernel_soft_argmax, soft_sample
from gmtr_jax.hough.voting import mutual_filter

Encoding = Float[Array, "batch scales n n c"]


class CHMNet(nn.Module):
    """Transfers points, in pixels of the model's frame, from the first image of each pair to the second."""

    backbone: nn.Module
    target_backbone: nn.Module | None  # None: one backbone serves both images
    voting: nn.Module
    image_size: int
    compute: Compute = Compute()

    def setup(self) -> None:
        self.pyramid = ScalePyramid(self.compute, False)

    def __call__(
        self,
        images: UInt8[Array, "batch 2 h w 3"],
        points: Float[Array, "batch n 2"],
        mask: Bool[Array, "batch n"],
        train: bool = False,
    ) -> Transfer:
        if self.target_backbone is None:
            both = self.encode(images.reshape(-1, *images.shape[2:]), train=train)
            source, target = both.reshape(-1, 2, *both.shape[1:]).swapaxes(0, 1)
        else:
            source, target = self.encode(images[:, 0], False, train), self.encode(images[:, 1], True, train)
        return self.locate(self.field(source, target), points, mask)

    def encode(self, images: UInt8[Array, "batch h w 3"], as_target: bool = False, train: bool = False) -> Encoding:
        """The part that does not depend on the pair."""
        backbone = self.target_backbone if as_target and self.target_backbone is not None else self.backbone
        return self.pyramid(backbone(images, train).last)

    def scores(self, source: Encoding, target: Encoding) -> Float[Array, "batch cells cells"]:
        votes = self.voting(correlate(source, target))
        cells = votes.shape[-1] ** 2
        return mutual_filter(votes.reshape(-1, cells, cells))

    def field(self, source: Encoding, target: Encoding) -> Transfer:
        """The part that does not depend on the points: the dense flow."""
        return kernel_soft_argmax(self.scores(source, target))

    def locate(self, field: Transfer, points: Float[Array, "batch n 2"], mask: Bool[Array, "batch n"]) -> Transfer:
        half = self.image_size / 2
        found = soft_sample(field, jnp.where(mask[..., None], points, 0) / half - 1)
        return found._replace(points=(found.points + 1) * half)
