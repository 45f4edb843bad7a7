"""CeiT: a ViT with a convolutional stem and feed-forward layers (Yuan et al., 2021)."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gmtr_jax.backbones.base import FeatureMap, FeatureMaps
from gmtr_jax.backbones.layers import Layers, attend, gelu, max_pool
from gmtr_jax.backbones.network import Network, Spec
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.backbones.transformer import standard_heads


@dataclasses.dataclass(frozen=True)
class CeiTSpec(Spec):
    """The defaults are CeiT-B."""

    width: int = 768
    depth: int = 12
    heads: int = 12


class Attention(Layers):
    heads: int

    @nn.nowrap
    def attention(self, tokens: Array, queries: slice) -> Array:
        """The new values of the tokens that are queries. All tokens are keys."""
        width = tokens.shape[-1]
        q, k, v = jnp.split(self.dense("attn.qkv", 3 * width, self.layer_norm("norm1", tokens)), 3, -1)
        return tokens[:, queries] + self.dense("attn.proj", width, attend(q[:, queries], k, v, self.heads))


class Block(Attention):
    grid: tuple[int, int]

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        batch, count, width = tokens.shape
        tokens = self.attention(tokens, slice(None))
        normed = self.layer_norm("norm2", tokens)
        x = normed[:, 1:].reshape(batch, *self.grid, width)
        x = gelu(self.batch_norm("leff.bn1", self.conv("leff.conv1", 4 * width, 1, x)))
        x = gelu(self.batch_norm("leff.bn2", self.conv("leff.conv2", 4 * width, 3, x, groups=4 * width)))
        x = self.batch_norm("leff.bn3", self.conv("leff.conv3", width, 1, x))
        return tokens + jnp.concatenate([normed[:, :1], x.reshape(batch, count - 1, width)], 1)


class LayerwiseClassAttention(Attention):
    """The last block's class token attends to those of all blocks."""

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = self.attention(tokens, slice(-1, None))[:, 0]
        return x + self.mlp("feedforward", self.layer_norm("norm2", x))


class Body(Layers):
    spec: CeiTSpec

    @nn.compact
    def __call__(self, pixels: Array) -> FeatureMaps:
        spec, init = self.spec, nn.initializers.normal(0.02)
        x = self.conv_norm("i2t.backbone.conv", "i2t.backbone.bn", 64, 7, pixels, 2)
        x = self.conv("i2t.proj", spec.width, 4, max_pool(x, 3), 4)
        batch, rows, cols, width = x.shape
        class_token = jnp.tile(self.param("cls_token", init, (1, 1, width)), (batch, 1, 1))
        tokens = jnp.concatenate([class_token, x.reshape(batch, rows * cols, width)], 1)
        states = [tokens + self.param("pos_embed", init, (1, 1 + rows * cols, width))]
        for index in range(spec.depth):
            states.append(self.block(Block, f"blocks.{index}", spec.heads, (rows, cols))(states[-1]))

        history = jnp.stack([state[:, 0] for state in states[1:]], 1)
        history += self.param("pos_layer_embed", init, (1, spec.depth, width))
        summary = self.block(LayerwiseClassAttention, "lca", spec.heads)(history)
        earlier, last = (state[:, 1:].reshape(x.shape) for state in states[-2:])
        norm = nn.LayerNorm(1e-6, name="norm")
        return FeatureMaps(FeatureMap(norm(earlier), stride=16), FeatureMap(norm(last), stride=16), norm(summary))


class CeiT(Network):
    """The maps are the grid tokens after the last two blocks."""

    SPEC, BODY = CeiTSpec, Body

    @staticmethod
    def describe(weights: Pretrained) -> dict[str, Any]:
        width = weights.shape("i2t.proj.weight")[0]
        return {"width": width, "depth": weights.count(r"blocks\.\d+\.norm1\.weight"), **standard_heads(width)}
