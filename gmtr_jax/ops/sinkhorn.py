"""Masked Sinkhorn normalisation that neither overflows nor underflows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

from gmtr_jax.ops.masks import matrix_masks

_LARGEST = 1e30  # differences of two such logits still fit in float32
_FIRST, _ROUND = 4, 6  # steps in log space, then in each round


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

    def alternate(step: Callable[..., Any], state: Any, start: Array | int, count: int) -> Any:
        def two_steps(state: Any, t: Array) -> tuple[Any, None]:
            for now, mass, axis in (t, row_mass, -1), (t + 1, col_mass, -2):
                state = step(state, mass, axis, (now >= first) & (now < first + steps) & (mass > 0))
            return state, None

        return _scan(two_steps, state, start + jnp.arange(0, count, 2))

    # After the first steps every line sums to at least 1 / n, and a step scales it by at most n. So a round
    # needs only factors for the rows and columns, and what its one exponential rounds to 0 stays negligible.
    def one_round(logits: Array, start: Array) -> tuple[Array, None]:
        ones = {-1: jnp.ones_like(row_mass), -2: jnp.ones_like(col_mass)}
        factors = alternate(functools.partial(_rescale, jnp.exp(logits)), ones, start, _ROUND)
        return logits + jnp.log(factors[-1]) + jnp.log(factors[-2]), None

    size = math.prod(scores.shape[-2:])
    small = isinstance(size, int) and size <= 32**2  # an export's sizes may be symbolic
    if small and jax.default_backend() == "cpu":  # rounds would only slow the compiler
        logits = alternate(_normalise, logits, 0, steps + 1)
    else:
        logits = _scan(one_round, alternate(_normalise, logits, 0, _FIRST), jnp.arange(_FIRST, steps + 1, _ROUND))
        # The last step again, in log space. It clears the rounding residue of a certain match, which a loss on
        # log(1 - p) would magnify.
        for parity, (mass, axis) in enumerate([(row_mass, -1), (col_mass, -2)]):
            logits = _normalise(logits, mass, axis, ((first + steps - 1) % 2 == parity) & (mass > 0))
    logits = jnp.where(valid, logits[..., :-1, :-1], -jnp.inf)  # even if a valid score is NaN
    return logits if log else jnp.exp(logits)


def _scan(step: Callable[[Any, Array], tuple[Any, None]], state: Any, numbers: Array) -> Any:
    """Unrolling saves an accelerator its loop overhead; on a CPU it only slows the compiler."""
    return jax.lax.scan(step, state, numbers, unroll=jax.default_backend() != "cpu")[0]


def _normalise(logits: Array, mass: Array, axis: int, enabled: Array) -> Array:
    """Makes the enabled lines of `exp(logits)` sum to `mass` along `axis`."""
    top = jax.lax.stop_gradient(jnp.nan_to_num(logits.max(axis, keepdims=True)))  # a masked line has only -inf
    total = jnp.exp(logits - top).sum(axis, keepdims=True)
    return logits - jnp.where(enabled, top, 0) - jnp.log(jnp.where(enabled, total, 1) / jnp.where(enabled, mass, 1))


def _rescale(matrix: Array, factors: dict[int, Array], mass: Array, axis: int, enabled: Array) -> dict[int, Array]:
    """The same for `matrix` times both its factors, by changing those of the lines along `axis`."""
    product = (matrix, factors[-2].mT) if axis == -1 else (factors[-1].mT, matrix)
    total = jnp.matmul(*product, precision="highest")
    return factors | {axis: jnp.where(enabled, mass / jnp.where(enabled, total, 1), factors[axis])}
