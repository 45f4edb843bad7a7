"""ResNet (He et al., 2016), as torchvision and timm build it."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from gmtr_jax.backbones.base import FeatureMap, FeatureMaps
from gmtr_jax.backbones.layers import Layers, global_max_pool, max_pool
from gmtr_jax.backbones.network import Network, Spec
from gmtr_jax.backbones.pretrained import Pretrained

_STEM_STRIDE = 4  # every stage after the first doubles it


@dataclasses.dataclass(frozen=True)
class ResNetSpec(Spec):
    """The defaults are ResNet-101."""

    width: int = 64
    blocks: tuple[int, ...] = (3, 4, 23, 3)
    bottleneck: bool = True
    stages: int = 4  # CHMNet stops after three


class Residual(Layers):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, stride = self.width, self.stride
        convs = [(width, 3, stride), (width, 3, 1)]  # channels, kernel size and stride
        if self.bottleneck:
            convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for i, (channels, size, step) in enumerate(convs, 1):
            y = self.conv_norm(f"conv{i}", f"bn{i}", channels, size, nn.relu(y) if i > 1 else y, step)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = self.conv_norm("downsample.0", "downsample.1", y.shape[-1], 1, x, stride)
        out = nn.relu(x + y)
        return jax.lax.optimization_barrier(out) if self.compute.store_residuals else out


class Body(Layers):
    spec: ResNetSpec

    @nn.compact
    def __call__(self, pixels: Array) -> FeatureMaps:
        spec = self.spec
        x = max_pool(nn.relu(self.conv_norm("conv1", "bn1", spec.width, 7, pixels, 2)), 3)
        for stage, count in enumerate(spec.blocks[: spec.stages]):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                x = self.block(Residual, f"layer{stage + 1}.{index}", spec.width * 2**stage, stride, spec.bottleneck)(x)
                if index == 0:
                    first = x
        total_stride = _STEM_STRIDE * 2**stage
        return FeatureMaps(FeatureMap(first, total_stride), FeatureMap(x, total_stride), global_max_pool(x))


class ResNet(Network):
    """The maps are the outputs of the last stage's first and last blocks."""

    SPEC, BODY = ResNetSpec, Body

    @property
    def UNUSED(self) -> str:  # type: ignore[override]
        return rf"fc\.|layer[{self.spec.stages + 1}-9]\."

    @staticmethod
    def describe(weights: Pretrained) -> dict[str, Any]:
        return {
            "width": weights.shape("conv1.weight")[0],
            "blocks": tuple(weights.count(rf"layer{stage}\.\d+\.conv1\.weight") for stage in (1, 2, 3, 4)),
            "bottleneck": "layer1.0.conv3.weight" in weights,
        }
