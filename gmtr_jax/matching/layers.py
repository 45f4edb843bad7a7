"""The matcher's small dense layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


def symmetric_uniform(fan_in: int) -> nn.initializers.Initializer:
    """U(-1/sqrt(fan_in), 1/sqrt(fan_in)): PyTorch's default, with which the paper's rates were chosen."""
    bound = fan_in**-0.5
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -bound, bound)


def dense(name: str, width: int, x: Array, *, bias: bool = True) -> Array:
    """Applies a new dense layer in true float32: Sinkhorn's temperature magnifies any rounding error."""
    init = symmetric_uniform(x.shape[-1])
    return nn.Dense(width, bias, kernel_init=init, bias_init=init, precision="highest", name=name)(x)
