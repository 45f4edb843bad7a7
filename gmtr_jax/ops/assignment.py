"""Linear assignment: the Hungarian method on padded matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Int, Real

from gmtr_jax.ops.masks import matrix_masks
from gmtr_jax.ops.reduction import reduce_costs

SAFE_SIZE = 1e300  # sums of smaller scores do not overflow float64
SAFE_RATIO = 2.0**24  # beside a score this much larger, float64 still keeps more digits than float32 has


def hungarian(
    scores: Real[ArrayLike, "*batch rows cols"],
    row_mask: Bool[ArrayLike, "*batch rows"] | None = None,
    col_mask: Bool[ArrayLike, "*batch cols"] | None = None,
) -> Int[Array | np.ndarray, "*batch rows"]:
    """The one-to-one assignment with the largest total score: each row's column, or -1.

    Masked and surplus rows get -1. Huge scores that forbid or force a match do not drown the others, and NaN and -inf
    are chosen only where nothing else is left. Concrete inputs are solved on the host by SciPy, which is far quicker,
    and give a NumPy array; under a JAX transformation the solver runs on the device. The two may break ties
    differently.
    """
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((scores, row_mask, col_mask)))
    xp = jnp if traced else np
    scores = xp.asarray(scores)
    rows, cols = matrix_masks(xp, scores.shape, row_mask, col_mask)
    if scores.size == 0:
        return xp.full(scores.shape[:-1], -1, np.int32)
    if traced:
        return _on_device(jax.lax.stop_gradient(scores), rows, cols)

    partners = np.full(rows.shape, -1, np.int32)
    for index in np.ndindex(rows.shape[:-1]):
        (valid_rows,), (valid_cols,) = rows[index].nonzero(), cols[index].nonzero()
        if len(valid_rows) and len(valid_cols):
            i, j = _on_host(np.asarray(scores[index][valid_rows][:, valid_cols], float))
            partners[index][valid_rows[i]] = valid_cols[j]
    return partners


@jax.jit  # or each call under an eager vmap or grad would compile the loops again
@functools.partial(jnp.vectorize, signature="(r,c),(r),(c)->(r)")
def _on_device(scores: Array, rows: Array, cols: Array) -> Array:
    chosen = reduce_costs(jnp, scores, rows, cols).chosen
    return jnp.where(chosen.any(1), chosen.argmax(1), -1).astype(jnp.int32)


def _on_host(scores: Float[np.ndarray, "rows cols"]) -> tuple[Int[np.ndarray, " matches"], ...]:
    """The rows and columns of the matches. One call of SciPy does, unless it had to add a huge score to small ones."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    sizes = np.abs(scores)
    if sizes.max() < SAFE_SIZE:
        matches = linear_sum_assignment(scores, maximize=True)
        used = sizes[matches]
        largest = max(used.max(), scores.max())  # a low score that is not used never enters SciPy's sums
        smallest = used.min() or sizes.min(where=sizes > 0, initial=np.inf)
        if largest / SAFE_RATIO <= smallest:
            return matches
    with np.errstate(over="ignore"):  # a cost may grow to infinity once it is out of the running
        return reduce_costs(np, scores, *matrix_masks(np, scores.shape, None, None)).chosen.nonzero()
