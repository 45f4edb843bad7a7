"""Linear assignment: the Hungarian method on padded matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Int

from gmtr_jax.ops.masks import matrix_masks


def hungarian(
    scores: Float[ArrayLike, "*batch rows cols"],
    row_mask: Bool[ArrayLike, "*batch rows"] | None = None,
    col_mask: Bool[ArrayLike, "*batch cols"] | None = None,
) -> Int[Array | np.ndarray, "*batch rows"]:
    """The one-to-one assignment with the largest total score: each row's column, or -1.

    Masked and surplus rows get -1. NaN and -inf are chosen only where nothing else is left. Concrete
    inputs are solved on the host by SciPy, which is far quicker, and give a NumPy array; under a JAX
    transformation the solver is optax's, on the device. The two may break ties differently.
    """
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((scores, row_mask, col_mask)))
    xp = jnp if traced else np
    scores = xp.asarray(scores)
    rows, cols = matrix_masks(xp, scores.shape, row_mask, col_mask)
    if scores.size == 0:
        return xp.full(scores.shape[:-1], -1, np.int32)
    if not traced and np.isfinite(scores).all():
        return _solve_on_host(np.negative(scores, dtype=float), rows, cols)

    scores = jax.lax.stop_gradient(scores).astype(jnp.result_type(float)) if traced else scores.astype(float)
    valid = rows[..., :, None] & cols[..., None, :]
    finite = valid & xp.isfinite(scores)
    # Costs in [0, 1] keep the stand-ins below small: a huge one would swamp the solver's potentials.
    best = xp.max(scores, (-2, -1), keepdims=True, where=finite, initial=-np.inf)
    costs = xp.where(finite, xp.where(finite, best, 0) / 2 - xp.where(finite, scores, 0) / 2, 0)
    spread = costs.max((-2, -1), keepdims=True)
    costs = costs / xp.where(spread > 0, spread, 1)
    beyond = min(scores.shape[-2:]) + 1  # outweighs all the finite costs of an assignment
    costs = xp.where(valid & ~finite, xp.where(scores > 0, -beyond, beyond), costs)
    return (_solve_on_device if traced else _solve_on_host)(costs, rows, cols)


def _solve_on_host(costs: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment  # slow to import

    partners = np.full(rows.shape, -1, np.int32)
    for index in np.ndindex(rows.shape[:-1]):
        (r,), (c,) = rows[index].nonzero(), cols[index].nonzero()
        i, j = linear_sum_assignment(costs[index][r][:, c])
        partners[index][r[i]] = c[j]
    return partners


@functools.partial(jnp.vectorize, signature="(r,c),(r),(c)->(r)")
def _solve_on_device(costs: Array, rows: Array, cols: Array) -> Array:
    from optax.assignment import hungarian_algorithm  # slow to import

    # Padding costs more than any real entry, so as many real entries are used as can be.
    valid = rows[:, None] & cols
    i, j = hungarian_algorithm(jnp.where(valid, costs, costs.max() + 1))
    return jnp.full(len(rows), -1, jnp.int32).at[i].set(jnp.where(valid[i, j], j, -1).astype(jnp.int32))
