"""VGG16 with BatchNorm (Simonyan and Zisserman, 2015), as torchvision and timm build it."""

import dataclasses
from typing import Any

import flax.linen as nn
from jax import Array

from gmtr_jax.backbones.base import FeatureMap, FeatureMaps
from gmtr_jax.backbones.layers import Layers, global_max_pool, max_pool
from gmtr_jax.backbones.network import Network, Spec
from gmtr_jax.backbones.pretrained import Pretrained


@dataclasses.dataclass(frozen=True)
class VGGSpec(Spec):
    width: int = 64


class Body(Layers):
    spec: VGGSpec

    @nn.compact
    def __call__(self, x: Array) -> FeatureMaps:
        taps, position = {}, 0  # PyTorch numbers every convolution, norm, ReLU and pooling in turn
        for stage, (count, factor) in enumerate([(2, 1), (2, 2), (3, 4), (3, 8), (3, 8)], 1):
            for index in range(1, count + 1):
                x = taps[stage, index] = self.conv(f"features.{position}", factor * self.spec.width, 3, x)
                x = nn.relu(self.batch_norm(f"features.{position + 1}", x))
                position += 3
            x, position = max_pool(x, 2), position + 1
        return FeatureMaps(FeatureMap(taps[4, 3], stride=8), FeatureMap(taps[5, 2], stride=16), global_max_pool(x))


class VGG(Network):
    """The maps are conv4_3 and conv5_2, before their norms."""

    SPEC, BODY, UNUSED = VGGSpec, Body, r"(classifier|pre_logits|head)\."

    @staticmethod
    def describe(weights: Pretrained) -> dict[str, Any]:
        return {"width": weights.shape("features.0.weight")[0]}
