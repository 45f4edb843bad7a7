"""BatchNorm in the form whose gradient reads the activations least often."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

_MOMENTUM, _EPSILON = 0.9, 1e-5


class BatchNorm(nn.Module):
    """It has the values and variables of Flax's, whose gradient takes one more sum over the activations.

    Under `jit` the statistics are those of the whole batch, however it is split over devices.
    """

    channels: int
    train: bool

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.channels,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.channels,))
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, self.channels)
        self.var = self.variable("batch_stats", "var", jnp.ones, self.channels)

    def __call__(self, x: Float[Array, "*batch channels"]) -> Float[Array, "*batch channels"]:
        axes, wide, mean, var = range(x.ndim - 1), x.astype(jnp.float32), self.mean.value, self.var.value
        if self.train:
            mean = wide.mean(axes)
            var = jnp.maximum(jnp.square(wide).mean(axes) - jnp.square(mean), 0)
            if not self.is_initializing():
                for average, now in (self.mean, mean), (self.var, var):
                    average.value = _MOMENTUM * average.value + (1 - _MOMENTUM) * now
        centre = jax.lax.stop_gradient(mean)  # so the mean's gradient comes through the offset, by channel
        gain, offset = self._affine(mean - centre, var)
        return ((wide - centre) * gain + offset).astype(x.dtype)

    def folded(self) -> tuple[Array, Array]:
        """The gain and the offset that it applies outside training."""
        return self._affine(self.mean.value, self.var.value)

    def _affine(self, mean: Array, var: Array) -> tuple[Array, Array]:
        gain = self.scale * jax.lax.rsqrt(var + _EPSILON)
        return gain, self.bias - mean * gain
