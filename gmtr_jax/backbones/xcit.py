"""XCiT: a transformer that attends across channels rather than tokens (El-Nouby et al., 2021)."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from gmtr_jax.backbones.base import FeatureMap, FeatureMaps
from gmtr_jax.backbones.layers import Layers, attend, gelu
from gmtr_jax.backbones.network import Network, Spec
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.errors import InputError
from gmtr_jax.ops import unit


@dataclasses.dataclass(frozen=True)
class XCiTSpec(Spec):
    """The defaults are XCiT-M24/16."""

    width: int = 512
    depth: int = 24
    heads: int = 8


class Scaled(Layers):
    heads: int

    @nn.nowrap
    def scaled(self, name: str, x: Array) -> Array:
        return x * self.param(name, nn.initializers.constant(1e-5), x.shape[-1:])


class Block(Scaled):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, rows, cols, width = x.shape
        qkv = self.dense("attn.qkv", 3 * width, self.layer_norm("norm1", x)).astype(jnp.float32)
        # Each is [batch, heads, channels, tokens]: here the channels attend to one another.
        q, k, v = qkv.reshape(batch, rows * cols, 3, self.heads, -1).transpose(2, 0, 3, 4, 1)
        temperature = self.param("attn.temperature", nn.initializers.ones, (self.heads, 1, 1))
        mixed = nn.softmax(unit(q) @ unit(k).mT * temperature) @ v
        x += self.scaled("gamma1", self.dense("attn.proj", width, mixed.transpose(0, 3, 1, 2).reshape(x.shape)))

        y = gelu(self.conv("local_mp.conv1", width, 3, self.layer_norm("norm3", x), groups=width))
        x += self.scaled(
            "gamma3", self.conv("local_mp.conv2", width, 3, self.batch_norm("local_mp.bn", y), groups=width)
        )
        return x + self.scaled("gamma2", self.mlp("mlp", self.layer_norm("norm2", x)))


class ClassAttention(Scaled):
    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        width, y = tokens.shape[-1], self.layer_norm("norm1", tokens)
        q, k, v = (self.dense(f"attn.{name}", width, x) for name, x in zip("qkv", (y[:, :1], y, y), strict=True))
        update = y.at[:, :1].set(self.dense("attn.proj", width, attend(q, k, v, self.heads)).astype(y.dtype))
        tokens = self.layer_norm("norm2", tokens + self.scaled("gamma1", update))
        # The published model doubles the grid tokens here, and its weights expect that.
        return tokens + tokens.at[:, :1].set(self.scaled("gamma2", self.mlp("mlp", tokens[:, :1])))


def _position_code(rows: int, cols: int) -> np.ndarray:
    def axis(count: int) -> np.ndarray:
        k = np.arange(32)
        angles = 2 * np.pi * np.arange(1, count + 1)[:, None] / (count + 1e-6) / 10000 ** (k // 2 / 16)
        return np.where(k % 2, np.cos(angles), np.sin(angles))

    return np.concatenate(np.broadcast_arrays(axis(rows)[:, None], axis(cols)), -1)[None]


class Body(Layers):
    spec: XCiTSpec

    @nn.compact
    def __call__(self, x: Array) -> FeatureMaps:
        spec = self.spec
        for index in range(4):
            name, width = f"patch_embed.proj.{2 * index}", spec.width // 2 ** (3 - index)
            x = self.conv_norm(f"{name}.0", f"{name}.1", width, 3, gelu(x) if index else x, 2)
        batch, rows, cols, width = x.shape
        position = self.conv("pos_embed.token_projection", width, 1, jnp.asarray(_position_code(rows, cols)))
        states = [x.astype(jnp.float32) + position]
        for index in range(spec.depth):
            states.append(self.block(Block, f"blocks.{index}", spec.heads)(states[-1]))

        class_token = jnp.tile(self.param("cls_token", nn.initializers.normal(0.02), (1, 1, width)), (batch, 1, 1))
        tokens = jnp.concatenate([class_token, states[-1].reshape(batch, rows * cols, width)], 1)
        for index in range(2):
            tokens = self.block(ClassAttention, f"cls_attn_blocks.{index}", spec.heads)(tokens)
        norm = nn.LayerNorm(1e-6, name="norm")
        earlier, last = (FeatureMap(norm(state), stride=16) for state in states[-2:])
        return FeatureMaps(earlier, last, norm(tokens[:, 0]))


class XCiT(Network):
    """The maps are the outputs of the last two cross-covariance blocks."""

    SPEC, BODY = XCiTSpec, Body

    @staticmethod
    def describe(weights: Pretrained) -> dict[str, Any]:
        # The original release differs from timm in these names.
        weights.rename(r"^pos_embeder\.", "pos_embed.")
        weights.split(r"(cls_attn_blocks\.\d\.attn\.)qkv(\.\w+)", [rf"\g<1>{part}\2" for part in "qkv"])
        width = weights.shape("cls_token")[-1]
        if width == 128:
            raise InputError(f"{weights.source} is XCiT-N, whose class attention differs and is not supported.")
        depth = weights.count(r"blocks\.\d+\.norm1\.weight")
        return {"width": width, "depth": depth, "heads": weights.shape("blocks.0.attn.temperature")[0]}
