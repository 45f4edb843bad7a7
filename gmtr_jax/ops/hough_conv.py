"""Convolution of a correlation tensor in four or six dimensions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float


def hough_conv(x: Float[ArrayLike, "*batch_and_grid"], kernel: Float[ArrayLike, "*window"]) -> Array:
    """Cross-correlates the last 4 or 6 axes of `x` with a kernel of that rank and odd sizes.

    Zero padding keeps the shape. The axes are (y, x, v, u), after the two scale axes if there are six.
    A CPU uses the FFT, which is 10 to 40 times quicker there; other devices use a folded convolution.
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    if kernel.ndim not in (4, 6) or not all(size % 2 for size in kernel.shape):
        raise ValueError(f"kernel must have 4 or 6 axes of odd size, not shape {kernel.shape}")
    if x.ndim < kernel.ndim:
        raise ValueError(f"x has shape {x.shape}, too few axes for a kernel of shape {kernel.shape}")
    dtype = jnp.result_type(x, kernel, float)
    return _by_platform(x.astype(dtype), kernel.astype(dtype))


@jax.jit
def _by_platform(x: Array, kernel: Array) -> Array:
    return jax.lax.platform_dependent(x, kernel, cpu=fft_form, default=folded_form)


def folded_form(x: Array, kernel: Array) -> Array:
    """A 3-D convolution whose channels are the scale axes and the last axis, with a banded kernel.

    At full rank, `lax.conv_general_dilated` is far slower on a GPU, and its gradient aborts the process.
    """
    shape, (x, kernel) = x.shape, _six_axes(x, kernel)
    batch, s, t, *grid, u = x.shape

    def band(size: int, window: int) -> np.ndarray:
        source, output, tap = np.ogrid[:size, :size, :window]
        return (source == output + tap - window // 2).astype(kernel.dtype)

    bands = band(s, kernel.shape[0]), band(t, kernel.shape[1]), band(u, kernel.shape[5])
    banded = jnp.einsum("abyxvc,sSa,tTb,uUc->yxvstuSTU", kernel, *bands, precision="highest")
    out = jax.lax.conv_general_dilated(
        jnp.moveaxis(x, (1, 2), (4, 5)).reshape(batch, *grid, s * t * u),
        banded.reshape(*kernel.shape[2:5], s * t * u, s * t * u),
        window_strides=(1, 1, 1),
        padding="SAME",
        dimension_numbers=("NYXVC", "YXVIO", "NYXVC"),
        # By default a GPU or TPU would round float32 operands to 10 or 7 bits. Shorter types have asked for speed.
        precision="highest" if jnp.finfo(x.dtype).bits >= 32 else None,
    )
    return jnp.moveaxis(out.reshape(batch, *grid, s, t, u), (4, 5), (1, 2)).reshape(shape)


def fft_form(x: Array, kernel: Array) -> Array:
    """A product of spectra over the four spatial axes, summed directly over the few scales."""
    from scipy.fft import next_fast_len  # slow to import

    shape, dtype, (x, kernel) = x.shape, x.dtype, _six_axes(x, kernel)
    # Half a kernel of zeros is enough: what wraps around lands in the margin that is cut off.
    least = [max(n + k // 2, k) for n, k in zip(x.shape[3:], kernel.shape[2:], strict=True)]
    lengths = [next_fast_len(n, real=True) for n in least]  # no prime factor above 5

    def spectrum(signal: Array) -> Array:  # XLA transforms at most three axes at once
        signal = signal.astype(jnp.promote_types(dtype, jnp.float32))
        return jnp.fft.fft(jnp.fft.rfftn(signal, lengths[1:], (-3, -2, -1)), lengths[0], -4)

    (s, t), (ks, kt) = x.shape[1:3], kernel.shape[:2]
    padded = jnp.pad(spectrum(x), [(0, 0), (ks // 2,) * 2, (kt // 2,) * 2] + [(0, 0)] * 4)
    weights = spectrum(jnp.flip(kernel, (2, 3, 4, 5)))
    product = sum(padded[:, i : i + s, j : j + t] * weights[i, j] for i, j in np.ndindex(ks, kt))

    y, *rest = (slice(k // 2, k // 2 + n) for n, k in zip(x.shape[3:], kernel.shape[2:], strict=True))
    out = jnp.fft.irfftn(jnp.fft.ifft(product, axis=-4)[:, :, :, y], lengths[1:], (-3, -2, -1))
    return out[..., *rest].reshape(shape).astype(dtype)


def _six_axes(x: Array, kernel: Array) -> tuple[Array, Array]:
    """One batch axis, and one scale each way for the 4-D case."""
    scales, rank = (1,) * (6 - kernel.ndim), kernel.ndim
    return x.reshape(math.prod(x.shape[:-rank]), *scales, *x.shape[-rank:]), kernel.reshape(scales + kernel.shape)
