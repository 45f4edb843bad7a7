"""The losses of graph matching."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from gmtr_jax.matching.affinity import both

_LOG_FLOOR = -100.0  # as in PyTorch's binary cross-entropy


def permutation_loss(
    log_probs: Float[Array, "batch n1 n2"],
    target: Bool[Array, "batch n1 n2"],
    row_mask: Bool[Array, "batch n1"],
    col_mask: Bool[Array, "batch n2"],
    entropy_weight: Array | float = 0.0,
) -> Float[Array, ""]:
    """Binary cross-entropy with the true matching, less `entropy_weight` times the entropy, a point."""
    log_p = jnp.maximum(log_probs, _LOG_FLOOR)
    below_one = log_p < -1e-12  # log(1 - p) has no finite slope at 1
    log_not_p = jnp.where(below_one, jnp.log(-jnp.expm1(jnp.where(below_one, log_p, -1))), _LOG_FLOOR)
    terms = entropy_weight * jnp.exp(log_p) * log_p - jnp.where(target, log_p, log_not_p)
    return terms.sum(where=both(row_mask, col_mask)) / jnp.maximum(row_mask.sum(), 1)


def hamming_loss(assignment: Float[Array, "batch n1 n2"], target: Bool[Array, "batch n1 n2"]) -> Float[Array, ""]:
    """The number of wrong entries in a pair's 0/1 matrix, averaged over the batch."""
    return jnp.where(target, 1 - assignment, assignment).sum() / len(target)


def entropy_schedule(step: Array | int) -> Array:
    """The entropy-permutation loss's weight at a training step, counted from 1."""
    return 0.5 * 0.95 ** jnp.asarray(step // 100)
