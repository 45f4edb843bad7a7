"""From a correlation tensor to match scores on a grid twice as fine: CHM, and its two baselines."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from gmtr_jax.backbones.base import Compute
from gmtr_jax.hough.correlation import resize
from gmtr_jax.hough.kernels import HoughLayer

Correlation = Float[Array, "batch s t n n n n"]
Votes = Float[Array, "batch m m m m"]

_FIRST_GAIN = 30  # turns a baseline's cosines into logits


def _upsample(x: Array) -> Array:
    return resize(x, 2 * x.shape[-1], (-1, -2, -3, -4))


class ConvolutionalVoting(nn.Module):
    """A 6-D Hough convolution, the maximum over scales, upsampling, and a 4-D Hough convolution."""

    kind: str = "psi"
    size: int = 5
    channels: int = 1  # between the two layers
    compute: Compute = Compute()

    @nn.compact
    def __call__(self, correlation: Correlation) -> Votes:
        votes = HoughLayer(self.kind, self.size, 6, self.channels, self.compute, name="layer6d")(correlation[None])
        pooled = _upsample(nn.sigmoid(votes.max((2, 3))))
        return nn.softplus(HoughLayer(self.kind, self.size, 4, 1, self.compute, name="layer4d")(pooled)[0])


class BaselineVoting(nn.Module):
    """The best correlation over scales, alone or weighted by global Hough voting (Cho et al., 2015).

    Either way a learned gain stands in for the kernels, which set the softmax's sharpness in CHM.
    """

    hough: bool
    size: int = 5

    @nn.compact
    def __call__(self, correlation: Correlation) -> Votes:
        scores = correlation.max((1, 2))
        if self.hough:
            votes = global_votes(scores, self._kernel())
            scores *= votes / jnp.maximum(votes.max((1, 2, 3, 4), keepdims=True), 1e-12)
        return _upsample(scores) * jnp.exp(self.param("log_gain", nn.initializers.constant(np.log(_FIRST_GAIN)), ()))

    def _kernel(self) -> Array:
        """Isotropic and positive; at first a Gaussian."""
        offsets = np.arange(self.size) - self.size // 2
        distances, classes = np.unique(offsets[:, None] ** 2 + offsets**2, return_inverse=True)
        return jnp.exp(self.param("log_kernel", lambda _: jnp.asarray(-distances / 2, jnp.float32)))[classes]


def global_votes(scores: Float[Array, "batch n n n n"], kernel: Float[Array, "k k"]) -> Float[Array, "batch n n n n"]:
    """For each match, the votes for its offset, cast by all matches with an offset close to it."""
    n, k = scores.shape[-1], len(kernel)
    offset = np.eye(2 * n - 1, dtype=np.float32)[np.arange(n) - np.arange(n)[:, None] + n - 1]  # [from, to, offset]
    ballot = jnp.einsum("byxvu,yvi,xuj->bij", scores, offset, offset, precision="highest")
    ballot = jnp.pad(ballot, [(0, 0), (k // 2,) * 2, (k // 2,) * 2])
    smooth = sum(kernel[i, j] * ballot[:, i : i + 2 * n - 1, j : j + 2 * n - 1] for i, j in np.ndindex(k, k))
    return jnp.einsum("bij,yvi,xuj->byxvu", smooth, offset, offset, precision="highest")


def mutual_filter(scores: Float[Array, "*batch sources targets"]) -> Float[Array, "*batch sources targets"]:
    """Soft mutual nearest neighbours: damps a score by how far it is from the best of its row and column."""
    rows, cols = (jnp.maximum(scores.max(axis, keepdims=True), 1e-12) for axis in (-1, -2))
    return scores * (scores / rows) * (scores / cols)
