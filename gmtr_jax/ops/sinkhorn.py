"""Masked Sinkhorn normalisation that neither overflows nor underflows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

from gmtr_jax.ops.masks import matrix_masks
from gmtr_jax.ops.sinkhorn_limit import converged
from gmtr_jax.ops.sinkhorn_steps import after_steps


def sinkhorn(
    scores: Float[ArrayLike, "*batch rows cols"],
    row_mask: Bool[ArrayLike, "*batch rows"] | None = None,
    col_mask: Bool[ArrayLike, "*batch cols"] | None = None,
    *,
    tau: float = 0.05,
    steps: int | None = None,
) -> Float[Array, "*batch rows cols"]:
    """Turns scores into soft assignment probabilities. Masked entries are 0.

    Scales the rows and columns of `exp(scores / tau)` until the points of the side with fewer valid points sum to 1.
    Dummy points absorb the surplus of the other side, whose points sum to at most 1. The result maximises the total
    score plus `tau` times the entropy, at any scale of the scores.

    With `steps`, it normalises one axis at a time, that many times in all, and stops there, converged or not. The side
    with fewer valid points (the rows, on a tie) goes first.
    """
    return _call(scores, row_mask, col_mask, tau, steps, log=False)


def log_sinkhorn(
    scores: Float[ArrayLike, "*batch rows cols"],
    row_mask: Bool[ArrayLike, "*batch rows"] | None = None,
    col_mask: Bool[ArrayLike, "*batch cols"] | None = None,
    *,
    tau: float = 0.05,
    steps: int | None = None,
) -> Float[Array, "*batch rows cols"]:
    """The logarithm of `sinkhorn`, computed without underflow. Masked entries are -inf.

    It is the sums that converge, to about 1e-5. Where only smaller probabilities link two groups of points, the
    logarithms of those probabilities are not pinned down.
    """
    return _call(scores, row_mask, col_mask, tau, steps, log=True)


def _call(scores: Any, row_mask: Any, col_mask: Any, tau: float, steps: int | None, log: bool) -> Array:
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, or None to converge, not {steps}")
    if isinstance(tau, int | float) and not tau > 0:
        raise ValueError(f"tau must be positive, not {tau}")
    arrays = (x if isinstance(x, np.ndarray | Array | None) else jnp.asarray(x) for x in (scores, row_mask, col_mask))
    return _sinkhorn(*arrays, tau=tau, steps=steps, log=log)


@functools.partial(jax.jit, static_argnames=("steps", "log"))  # all of it: a small problem costs less than a dispatch
def _sinkhorn(
    scores: Array, row_mask: Array | None, col_mask: Array | None, tau: float, steps: int | None, log: bool
) -> Array:
    rows, cols = matrix_masks(jnp, scores.shape, row_mask, col_mask)
    valid = rows[..., :, None] & cols[..., None, :]
    scores = jnp.where(valid, scores.astype(jnp.promote_types(scores.dtype, jnp.float32)), 0)
    logits = converged(scores, rows, cols, tau) if steps is None else after_steps(scores, rows, cols, tau, steps)
    logits = jnp.where(valid, logits[..., :-1, :-1], -jnp.inf)  # even if a valid score is NaN
    return logits if log else jnp.exp(logits)
