"""Masked Sinkhorn normalisation in log space."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

from gmtr_jax.ops.masks import matrix_masks

_LARGEST = 1e30  # differences of two such logits still fit in float32


def sinkhorn(
    scores: Float[ArrayLike, "*batch rows cols"],
    row_mask: Bool[ArrayLike, "*batch rows"] | None = None,
    col_mask: Bool[ArrayLike, "*batch cols"] | None = None,
    *,
    tau: float = 0.05,
    steps: int = 20,
) -> Float[Array, "*batch rows cols"]:
    """Turns scores into soft assignment probabilities. Masked entries are 0.

    Normalises `exp(scores / tau)` along one axis at a time, `steps` times in all. The side with fewer
    valid points (the rows, on a tie) goes first, and its points sum to 1 in the limit. Dummy points
    absorb the surplus of the other side, whose points sum to at most 1.
    """
    return _call(scores, row_mask, col_mask, tau, steps, log=False)


def log_sinkhorn(
    scores: Float[ArrayLike, "*batch rows cols"],
    row_mask: Bool[ArrayLike, "*batch rows"] | None = None,
    col_mask: Bool[ArrayLike, "*batch cols"] | None = None,
    *,
    tau: float = 0.05,
    steps: int = 20,
) -> Float[Array, "*batch rows cols"]:
    """The logarithm of `sinkhorn`, computed without underflow. Masked entries are -inf."""
    return _call(scores, row_mask, col_mask, tau, steps, log=True)


def _call(scores: Any, row_mask: Any, col_mask: Any, tau: float, steps: int, log: bool) -> Array:
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    if isinstance(tau, int | float) and not tau > 0:
        raise ValueError(f"tau must be positive, not {tau}")
    arrays = (x if isinstance(x, np.ndarray | Array | None) else jnp.asarray(x) for x in (scores, row_mask, col_mask))
    return _sinkhorn(*arrays, tau=tau, steps=steps, log=log)


@functools.partial(jax.jit, static_argnames=("steps", "log"))  # all of it: a small problem costs less than a dispatch
def _sinkhorn(scores: Array, rows: Array | None, cols: Array | None, tau: float, steps: int, log: bool) -> Array:
    row_mask, col_mask = matrix_masks(jnp, scores.shape, rows, cols)
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    valid = row_mask[..., :, None] & col_mask[..., None, :]
    logits = jnp.clip(jnp.where(valid, scores, 0) / tau, -_LARGEST, _LARGEST)

    # Dummy points are all alike, so one extra row or column carries the mass of all of them. Their
    # score does not matter: the first step normalises it away.
    surplus = col_mask.sum(-1, keepdims=True) - row_mask.sum(-1, keepdims=True)
    row_mass = jnp.concatenate([row_mask, jnp.maximum(surplus, 0)], -1)[..., :, None].astype(logits.dtype)
    col_mass = jnp.concatenate([col_mask, jnp.maximum(-surplus, 0)], -1)[..., None, :].astype(logits.dtype)
    logits = jnp.pad(logits, [(0, 0)] * (logits.ndim - 2) + [(0, 1), (0, 1)])
    logits = jnp.where(row_mass * col_mass > 0, logits, -jnp.inf)

    # A matrix with more rows than columns runs the same row, column, row... sequence one step late.
    first = (surplus < 0)[..., None]

    def two_steps(logits: Array, step: Array) -> tuple[Array, None]:
        for t, mass, axis in (step, row_mass, -1), (step + 1, col_mass, -2):
            logits = _normalise(logits, mass, axis, enabled=(t >= first) & (t < first + steps))
        return logits, None

    # Unrolling saves an accelerator its loop overhead; on a CPU it only slows the compiler.
    unroll = jax.default_backend() != "cpu"
    logits, _ = jax.lax.scan(two_steps, logits, jnp.arange(0, steps + 1, 2), unroll=unroll)
    return (logits if log else jnp.exp(logits))[..., :-1, :-1]


def _normalise(logits: Array, mass: Array, axis: int, enabled: Array) -> Array:
    """Makes `exp(logits)` sum to `mass` along `axis`. Lines that are all -inf stay as they are."""
    peak = jax.lax.stop_gradient(logits.max(axis, keepdims=True))
    enabled &= peak != -jnp.inf
    shifted = logits - jnp.where(enabled, peak, 0)
    total = jnp.exp(jnp.minimum(shifted, 1)).sum(axis, keepdims=True)  # the bound only acts if disabled
    return shifted - jnp.log(jnp.where(enabled, total, 1) / jnp.where(enabled, mass, 1))
