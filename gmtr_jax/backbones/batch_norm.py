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

    train: bool

    @nn.compact
    def __call__(self, x: Float[Array, "*batch channels"]) -> Float[Array, "*batch channels"]:
        shape, axes, wide = x.shape[-1:], tuple(range(x.ndim - 1)), x.astype(jnp.float32)
        running = (
            self.variable("batch_stats", "mean", jnp.zeros, shape),
            self.variable("batch_stats", "var", jnp.ones, shape),
        )
        mean, variance = (average.value for average in running)
        if self.train:
            mean = wide.mean(axes)
            variance = jnp.maximum(jnp.square(wide).mean(axes) - jnp.square(mean), 0)
            if not self.is_initializing():
                for average, now in zip(running, (mean, variance), strict=True):
                    average.value = _MOMENTUM * average.value + (1 - _MOMENTUM) * now
        gain = self.param("scale", nn.initializers.ones, shape) * jax.lax.rsqrt(variance + _EPSILON)
        centre = jax.lax.stop_gradient(mean)  # so the mean's gradient comes through the offset, by channel
        offset = self.param("bias", nn.initializers.zeros, shape) + (centre - mean) * gain
        return ((wide - centre) * gain + offset).astype(x.dtype)
