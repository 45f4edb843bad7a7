"""What all backbones share: pixel normalisation, arithmetic settings and their outputs."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from gmtr_jax.arrays import AnyArray
from gmtr_jax.backbones.attention import Form

RGB = tuple[float, float, float]
IMAGENET_MEAN: RGB = (0.485, 0.456, 0.406)
IMAGENET_STD: RGB = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Compute:
    """How the large products run. Parameters, norms, softmax and losses are always float32."""

    dtype: DTypeLike = jnp.float32
    attention: Form = "xla"
    remat: bool = False  # recompute each block in the backward pass, to save memory
    fold_norms: bool = False  # outside training, give cuDNN convolutions with BatchNorm folded in; slower on a CPU


class FeatureMaps(NamedTuple):
    """A network's output: a late map, the last map, and a vector for the whole image."""

    earlier: Float[Array, "batch rows1 cols1 width"]
    last: Float[Array, "batch rows2 cols2 width"]
    summary: Float[Array, "batch width"]


class PointFeatures(NamedTuple):
    """What a matcher needs to know of an image."""

    local: Float[AnyArray, "*batch n channels"]
    summary: Float[AnyArray, "*batch width"]


def normalise(images: UInt8[Array, "*batch h w 3"], mean: RGB, std: RGB) -> Float[Array, "*batch h w 3"]:
    """Scales 0..255 pixels as the backbone's weights expect them."""
    return (images.astype(jnp.float32) / 255 - jnp.array(mean)) / jnp.array(std)
