"""Models that transfer points, and CHMNet (Min and Cho, Convolutional Hough Matching Networks, CVPR 2021)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, UInt8

from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.resnet import ResNet, ResNetSpec
from gmtr_jax.hough.correlation import ScalePyramid, correlate
from gmtr_jax.hough.flow import Transfer, kernel_soft_argmax, soft_sample
from gmtr_jax.hough.voting import ConvolutionalVoting, mutual_filter

Encoding = Float[Array, "batch scales n n c"]


class TransferModel(nn.Module):
    """Transfers points, in pixels of the model's frame, from the first image of each pair to the second."""

    def __call__(
        self,
        images: UInt8[Array, "batch 2 h w 3"],
        points: Float[Array, "batch n 2"],
        mask: Bool[Array, "batch n"],
        train: bool = False,
    ) -> Transfer:
        if self.two_encoders:
            source, target = self.encode(images[:, 0], False, train), self.encode(images[:, 1], True, train)
        else:
            flat = self.encode(images.reshape(-1, *images.shape[2:]), train=train)
            both = jax.tree.map(lambda x: x.reshape(-1, 2, *x.shape[1:]), flat)
            source, target = jax.tree.map(lambda x: x[:, 0], both), jax.tree.map(lambda x: x[:, 1], both)
        return self.transfer(source, target, points, mask)

    @property
    def two_encoders(self) -> bool:
        """Whether an image has another encoding as a target than as a source."""
        return False

    def encode(self, images: UInt8[Array, "batch h w 3"], as_target: bool = False, train: bool = False) -> Any:
        """The part that does not depend on the pair."""
        raise NotImplementedError

    def transfer(
        self, source: Any, target: Any, points: Float[Array, "batch n 2"], mask: Bool[Array, "batch n"]
    ) -> Transfer:
        """The rest. A point's answer does not depend on the other points."""
        raise NotImplementedError


class CHMNet(TransferModel):
    """By default it is the paper's: two ResNet-101 through their third stage, and the psi kernel, at 240 pixels."""

    backbone: nn.Module = ResNet(ResNetSpec(stages=3))
    target_backbone: nn.Module | None = ResNet(ResNetSpec(stages=3))  # None: one backbone serves both images
    voting: nn.Module = ConvolutionalVoting()
    image_size: int = 240
    compute: Compute = Compute()

    def setup(self) -> None:
        self.pyramid = ScalePyramid(self.compute, False)

    @property
    def two_encoders(self) -> bool:
        return self.target_backbone is not None

    def encode(self, images: UInt8[Array, "batch h w 3"], as_target: bool = False, train: bool = False) -> Encoding:
        backbone = self.target_backbone if as_target and self.target_backbone is not None else self.backbone
        return self.pyramid(backbone(images, train).last.cells)

    def scores(self, source: Encoding, target: Encoding) -> Float[Array, "batch cells cells"]:
        votes = self.voting(correlate(source, target))
        cells = votes.shape[-1] ** 2
        return mutual_filter(votes.reshape(-1, cells, cells))

    def transfer(
        self, source: Encoding, target: Encoding, points: Float[Array, "batch n 2"], mask: Bool[Array, "batch n"]
    ) -> Transfer:
        flow, half = kernel_soft_argmax(self.scores(source, target)), self.image_size / 2
        found = soft_sample(flow, jnp.where(mask[..., None], points, 0) / half - 1)
        return found._replace(points=(found.points + 1) * half)
