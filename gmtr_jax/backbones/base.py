"""What all backbones share: pixel normalisation, arithmetic settings and their outputs."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from gmtr_jax.arrays import AnyArray
from gmtr_jax.backbones.attention import Form
from gmtr_jax.ops import bilinear_sample, unit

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
    direct_hough: bool = False  # compute Hough convolutions directly on a CPU too, where the FFT is far quicker
    cpu_bfloat16: bool = False  # the CPU has bfloat16 instructions, and a frozen ViT may use them
    store_residuals: bool = False  # or XLA's CPU compiler sums all of a ResNet stage's earlier blocks anew in each


def full_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """Makes the float32 products of a block true float32. By default a GPU uses TF32 for them, and a TPU bfloat16."""
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


class FeatureMap(flax.struct.PyTreeNode):
    """A grid of features, with one cell every `stride` pixels from the image's top left corner."""

    cells: Float[Array, "*batch rows cols width"]
    stride: float = flax.struct.field(pytree_node=False)

    def normalised(self) -> "FeatureMap":
        """With cells of unit length."""
        return FeatureMap(unit(self.cells), self.stride)

    def sample(self, points: Float[Array, "*batch n 2"]) -> Float[Array, "*batch n width"]:
        """The features at (x, y) pixel positions."""
        return bilinear_sample(self.cells, points, self.stride)

    def pool(self, points: Float[Array, "*batch n 2"], deviation: float) -> Float[Array, "*batch n width"]:
        """The mean features under a Gaussian around each position. Its deviation is in cells."""
        *batch, rows, cols, width = self.cells.shape
        x, y = jnp.moveaxis(points / self.stride - 0.5, -1, 0)[..., None]
        across = jax.nn.softmax(-jnp.square((x - jnp.arange(cols)) / deviation) / 2)
        down = jax.nn.softmax(-jnp.square((y - jnp.arange(rows)) / deviation) / 2)
        weights = (down[..., None] * across[..., None, :]).reshape(*points.shape[:-1], rows * cols)
        return jnp.matmul(weights, self.cells.reshape(*batch, rows * cols, width), precision="highest")


class FeatureMaps(NamedTuple):
    """A network's output: a late map if it has one, the last map, and a vector for the whole image."""

    earlier: FeatureMap | None
    last: FeatureMap
    summary: Float[Array, "batch width"]


class PointFeatures(NamedTuple):
    """What a matcher needs to know of an image."""

    local: Float[AnyArray, "*batch n channels"]
    summary: Float[AnyArray, "*batch width"]


def normalise(images: UInt8[Array, "*batch h w 3"], mean: RGB, std: RGB) -> Float[Array, "*batch h w 3"]:
    """Scales 0..255 pixels as the backbone's weights expect them."""
    return (images.astype(jnp.float32) / 255 - jnp.array(mean)) / jnp.array(std)
