"""QueryTrans: a ViT with one extra token for each keypoint (Guo et al., Eq. 5)."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, UInt8

from gmtr_jax.backbones.base import Compute, PointFeatures, normalise
from gmtr_jax.backbones.transformer import KeyTokens, Tap, Transformer, ViTSpec, last_two
from gmtr_jax.ops import bilinear_sample, unit


def key_patches(
    images: Float[Array, "batch h w 3"], points: Float[Array, "batch n 2"], size: int
) -> Float[Array, "batch n size size 3"]:
    """The patch around each point, or around the nearest pixel of the image. Beyond the image it is 0."""
    margin = ((size - 1) // 2, size // 2)
    padded = jnp.pad(images, [(0, 0), margin, margin, (0, 0)])
    _, height, width, _ = images.shape
    corners = jnp.clip(points, 0, jnp.array([width - 1, height - 1])).astype(jnp.int32)

    def crop(image: Array, corner: Array) -> Array:
        return jax.lax.dynamic_slice(image, (corner[1], corner[0], jnp.int32(0)), (size, size, 3))

    return jax.vmap(jax.vmap(crop, (None, 0)))(padded, corners)


def filter_cells(
    points: Float[Array, "*batch n 2"], grid: tuple[int, int], size: int, centred: bool
) -> Bool[Array, "*batch n cells"]:
    """The up to four grid cells that a point's key token may attend to.

    Centred, they are the cells that its patch overlaps. Otherwise they lie half a patch down and right.
    """
    position = points / size - (0.5 if centred else 0)

    def neighbours(coordinate: Array, count: int) -> Array:
        return jnp.abs(jnp.clip(coordinate, 0, count - 1)[..., None] - jnp.arange(count)) < 1

    rows, cols = neighbours(position[..., 1], grid[0]), neighbours(position[..., 0], grid[1])
    return (rows[..., :, None] & cols[..., None, :]).reshape(*points.shape[:-1], grid[0] * grid[1])


class QueryTrans(nn.Module):
    """Describes each point by its key token and by a bilinear sample of the grid tokens.

    It has the parameters of the plain ViT and no others. Points do not affect one another.
    """

    spec: ViTSpec = ViTSpec()
    compute: Compute = Compute()
    scale_key_logits: bool = True  # the authors' code leaves out the 1/sqrt(d) for filtered key tokens
    centre_filter: bool = True  # the authors' filter is half a patch off
    bilinear: bool = True  # without, the key token after the block before takes the sample's place
    filtered: bool = True  # without, a key token attends to the whole image and to itself

    def __call__(
        self, images: UInt8[Array, "batch h w 3"], points: Float[Array, "batch n 2"], train: bool = False
    ) -> PointFeatures:
        earlier, last = last_two(self.taps(images, points))
        if self.bilinear:
            first, second = last.keys, bilinear_sample(last.grid, points, self.spec.patch_size)
        else:
            first, second = earlier.keys, last.keys
        return PointFeatures(jnp.concatenate([unit(first), unit(second)], -1), last.summary)

    def look(self, images: UInt8[Array, "batch h w 3"]) -> Array:
        """The part that does not depend on the points. There is none, since key tokens pass through every block."""
        return images

    def describe(self, images: UInt8[Array, "batch h w 3"], points: Float[Array, "batch n 2"]) -> PointFeatures:
        return self(images, points)

    @nn.compact
    def taps(self, images: UInt8[Array, "batch h w 3"], points: Float[Array, "batch n 2"]) -> list[Tap]:
        """The image and key tokens after every block."""
        spec = self.spec
        pixels = normalise(images, spec.mean, spec.std)
        cells = filter_cells(points, spec.grid(*images.shape[1:3]), spec.patch_size, self.centre_filter)
        keys = KeyTokens(
            patches=key_patches(pixels, points, spec.patch_size),
            cells=cells if self.filtered else None,
            gain=math.sqrt(spec.width // spec.heads) if self.filtered and not self.scale_key_logits else 1.0,
        )
        body = Transformer(self.compute, False, spec)
        nn.share_scope(self, body)
        return body(pixels, keys)
