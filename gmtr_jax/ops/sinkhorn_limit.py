"""The limit of Sinkhorn's steps, and its derivative.

The steps themselves get there ever more slowly as the scores grow against the temperature. So there are three stages,
each of which is skipped when it has nothing to do:

1. Large scores give way to the reduced costs of the best assignment. That is the answer at temperature 0, and it
   changes only the rows' and columns' constants, which the limit does not depend on.
2. A few of Sinkhorn's steps settle an easy problem.
3. Newton's method on the rows' potentials settles the rest (Brauer et al., 2017).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Bool, Float, Int

from gmtr_jax.ops.reduction import reduce_costs
from gmtr_jax.ops.sinkhorn_steps import COLS, LARGEST_LOGIT, ROWS, masses, normalise

EASY_LOGIT = 24.0  # smaller logits need no assignment to start from
FINE_LOGIT = 0.25  # otherwise it must be this exact, since errors add up along a chain of allowed matches
SINKHORN_ROUNDS = 8  # at most, each over the rows and the columns
NEWTON_STEPS = 200  # at most; hard problems take a few dozen
DAMPING_FALL, DAMPING_RISE = 4.0, 8.0  # after a step that is taken, and after one that is refused
LEAST_DAMPING = 1e-4  # a step moves no potential by more than the inverse of its damping


class _Newton(NamedTuple):
    logits: Float[Array, "rows+1 cols+1"]  # their columns are normalised
    missing: Float[Array, " rows"]  # from each row's sum
    damping: Float[Array, ""]
    steps: Int[Array, ""]


def converged(
    scores: Float[Array, "*batch rows cols"],
    rows: Bool[Array, "*batch rows"],
    cols: Bool[Array, "*batch cols"],
    tau: float,
) -> Float[Array, "*batch rows+1 cols+1"]:
    """The log-probabilities of the entropic optimum, with a dummy row and column. One NaN makes them all NaN."""
    if scores.size == 0:
        return jnp.zeros((*scores.shape[:-2], scores.shape[-2] + 1, scores.shape[-1] + 1), scores.dtype)
    if scores.shape[-2] > scores.shape[-1]:  # Newton's equations are one a row
        return converged(scores.mT, cols, rows, tau).mT
    temperature = jnp.maximum(jnp.asarray(tau, scores.dtype), jnp.finfo(scores.dtype).tiny)
    return jnp.vectorize(_optimum, signature="(r,c),(r),(c),()->(s,d)")(scores, rows, cols, temperature)


@jax.custom_jvp
def _optimum(scores: Array, rows: Array, cols: Array, tau: Array) -> Array:
    row_mass, col_mass = masses(rows, cols, scores.dtype)
    easy = abs(scores).max() < EASY_LOGIT * tau
    costs = reduce_costs(jnp, scores, rows, cols, resolution=jnp.where(easy, jnp.inf, FINE_LOGIT * tau)).costs
    logits = jnp.clip(-costs / tau, -LARGEST_LOGIT, LARGEST_LOGIT)
    logits = _balance(jnp.where(row_mass * col_mass > 0, logits, -jnp.inf), row_mass, col_mass)
    return jnp.where(jnp.isnan(scores).any(), jnp.nan, logits)


@_optimum.defjvp
def _optimum_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The potentials move so that no sum does. This needs the answer alone, and nothing of the way to it."""
    (scores, rows, cols, tau), (d_scores, _, _, d_tau) = primals, tangents
    logits = _optimum(scores, rows, cols, tau)
    probs, (_, col_mass) = jnp.exp(logits), masses(rows, cols, scores.dtype)

    def keep_column_sums(change: Array) -> Array:
        return change - (probs * change).sum(COLS, keepdims=True) / jnp.maximum(col_mass, 1)

    # The logits stand in for scores / tau: they differ only by potentials, and are not huge where it matters.
    d_logits = (jnp.pad(d_scores, (0, 1)) - jnp.where(logits > -LARGEST_LOGIT, logits, 0) * d_tau) / tau
    d_logits = keep_column_sums(d_logits)
    gained = (probs * d_logits).sum(ROWS)[:-1]

    # Groups of points that exchange no mass make the equations singular, hence the ridge. Solving twice squares the
    # small bias that it brings.
    ridge = _tolerance(scores)
    factor = _factorise(probs, col_mass, ridge)
    d_potentials = cho_solve(factor, gained + ridge * cho_solve(factor, gained))
    return logits, d_logits - keep_column_sums(jnp.pad(d_potentials, (0, 1))[:, None])


def _balance(logits: Array, row_mass: Array, col_mass: Array) -> Float[Array, "rows+1 cols+1"]:
    """Adds potentials to the logits until every line has its mass. The dummy row gets what the others leave."""
    tolerance = _tolerance(logits)

    def with_columns_normalised(logits: Array) -> tuple[Array, Array]:
        logits = normalise(logits, col_mass, COLS, col_mass > 0)
        return logits, (row_mass[:, 0] - jnp.exp(logits).sum(ROWS))[:-1]

    def unfinished(limit: int, state: _Newton) -> Array:
        return (abs(state.missing).max() > tolerance) & (state.steps < limit)

    def sinkhorn_round(state: _Newton) -> _Newton:
        logits, missing = with_columns_normalised(normalise(state.logits, row_mass, ROWS, row_mass > 0))
        return _Newton(logits, missing, state.damping, state.steps + 1)

    def newton_step(state: _Newton) -> _Newton:
        ridge = state.damping * abs(state.missing).max() + tolerance / 100
        step = cho_solve(_factorise(jnp.exp(state.logits), col_mass, ridge), state.missing)
        logits, missing = with_columns_normalised(state.logits + jnp.pad(step, (0, 1))[:, None])

        # The dual objective is too coarse in float32 to judge a step by, but it is concave: it has risen if its slope
        # still points the same way. A step that overshoots must at least halve the error.
        good = ((missing * step).sum() >= 0) | (abs(missing).sum() <= abs(state.missing).sum() / 2)
        taken = _Newton(logits, missing, jnp.maximum(state.damping / DAMPING_FALL, LEAST_DAMPING), state.steps + 1)
        refused = state._replace(damping=state.damping * DAMPING_RISE, steps=state.steps + 1)
        return jax.tree.map(functools.partial(jnp.where, good), taken, refused)

    unknown = jnp.ones_like(row_mass[:-1, 0])
    state = _Newton(logits, unknown, damping=jnp.ones((), logits.dtype), steps=jnp.zeros((), int))
    state = jax.lax.while_loop(functools.partial(unfinished, SINKHORN_ROUNDS), sinkhorn_round, state)
    state = jax.lax.while_loop(functools.partial(unfinished, SINKHORN_ROUNDS + NEWTON_STEPS), newton_step, state)
    return state.logits


def _factorise(probs: Float[Array, "rows+1 cols+1"], col_mass: Array, ridge: Array | float) -> tuple[Array, bool]:
    """Cholesky's factor of the derivative of the rows' sums by their potentials, while the columns stay normalised.

    It is the Laplacian of the mass that two rows share. The dummy row's potential is held at 0.
    """
    shared = jnp.matmul(probs[:-1] / jnp.maximum(col_mass, 1), probs.T, precision="highest")
    shared = jnp.where(jnp.eye(shared.shape[0], shared.shape[1], dtype=bool), 0, shared)  # so that no sum cancels
    return cho_factor(jnp.diag(shared.sum(1) + ridge) - shared[:, :-1])


def _tolerance(like: Array) -> float:
    """The error in a sum that is left alone: well above rounding, and 1.2e-5 in float32."""
    return max(100 * float(jnp.finfo(like.dtype).eps), 1e-10)
