"""The best assignment and its reduced costs, exact however widely the scores' magnitudes differ.

People forbid or force a match with a score such as -1e30. A solver that adds such a score to its potentials rounds all
the ordinary ones away. So the costs are read like long numbers, a digit at a time from the top (Gabow's scaling, 1985).
Each digit gives an integer problem, and subtracting that problem's potentials is exact. It leaves every entry that is
still in the running near 0, with room for its next digit. Ordinary scores take two digits.

Everything here runs on NumPy's arrays and on JAX's, whichever `xp` is.
"""

import functools
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Real

from gmtr_jax.arrays import AnyArray
from gmtr_jax.ops.integer_assignment import NOBODY, solve_on_device, solve_on_host

EXACT_BITS = 24  # float32 holds every integer of this length
HEADROOM = 2.0**16  # finite scores are kept this far below the largest float, so that infinite ones outweigh them
LOW_HALF = 2**16  # splits a 32-bit integer into two that float32 holds


class Reduced(NamedTuple):
    """`costs` are minus the scores, less a constant for each row and column.

    To within the resolution, they are 0 where `chosen` and at least 0 elsewhere. Their last row and column belong to a
    dummy point, and are the price of leaving a column or a row unmatched.
    """

    chosen: Bool[AnyArray, "rows cols"]
    costs: Float[AnyArray, "rows+1 cols+1"]


class _Progress(NamedTuple):
    read: Float[AnyArray, "rows+1 cols+1"]  # the digits so far, less their potentials
    unread: Float[AnyArray, "terms rows+1 cols+1"]  # the rest of each cost, as a sum
    largest: Float[AnyArray, ""]  # of those sums
    owners: Int[AnyArray, " cols+1"]


def reduce_costs(
    xp: ModuleType,
    scores: Real[AnyArray, "rows cols"],
    rows: Bool[AnyArray, " rows"],
    cols: Bool[AnyArray, " cols"],
    resolution: Float[AnyArray, ""] | float = 0.0,
) -> Reduced:
    """Matches as many valid rows and columns as can be, for the largest total score. NaN counts as -inf.

    Digits are read until what is left of each score is below `resolution`. If all scores are below it from the start,
    nothing is solved and nothing is chosen.
    """
    if scores.shape[0] > scores.shape[1]:
        chosen, costs = reduce_costs(xp, scores.T, cols, rows, resolution)
        return Reduced(chosen.T, costs.T)

    valid = rows[:, None] & cols
    terms, scale = _finite_terms(xp, xp.where(valid, scores, xp.zeros_like(scores)))
    unread = xp.pad(-terms, [(0, 0), (0, 1), (0, 1)])
    tiny = np.finfo(unread.dtype).tiny
    largest = xp.maximum(abs(unread).sum(0).max(), tiny)  # even a matrix of zeros needs one pass
    start = _Progress(
        _padding_costs(xp, rows, cols).astype(unread.dtype), unread, largest, xp.full(unread.shape[-1], NOBODY, int)
    )

    def unfinished(progress: _Progress) -> Bool[AnyArray, ""]:
        return progress.largest >= xp.maximum(resolution * scale, tiny)

    if xp is np:
        end = start
        while unfinished(end):
            end = _read_digit(np, end)
    else:
        end = jax.lax.while_loop(unfinished, functools.partial(_read_digit, xp), start)
    chosen = end.owners[:-1] == xp.arange(scores.shape[0])[:, None]
    return Reduced(chosen & valid, (end.read + end.unread.sum(0)) / scale)


def _finite_terms(xp: ModuleType, scores: AnyArray) -> tuple[Float[AnyArray, "terms rows cols"], Float[AnyArray, ""]]:
    """Finite floats whose sum is exactly the scores times a scale, and that scale."""
    dtype = xp.promote_types(scores.dtype, xp.float32)
    if xp.issubdtype(scores.dtype, xp.integer) and scores.dtype.itemsize >= 4:
        low = scores % LOW_HALF
        terms = xp.stack([scores - low, low]).astype(float)
        return terms, xp.ones((), terms.dtype)

    scores = scores.astype(dtype)
    finite, top = xp.isfinite(scores), np.finfo(dtype).max
    crowded = (finite & (abs(scores) > top / HEADROOM)).any()
    scale = xp.where(crowded, 1 / HEADROOM, 1).astype(dtype)
    infinity = top / 8  # a reduced cost is a sum of several costs
    return xp.where(finite, scores * scale, xp.where(scores > 0, infinity, -infinity))[None], scale


def _padding_costs(xp: ModuleType, rows: AnyArray, cols: AnyArray) -> Float[AnyArray, "rows+1 cols+1"]:
    """Masked points are dummies too. The side with fewer valid points may not take one."""
    real_rows, real_cols = xp.pad(rows, (0, 1))[:, None], xp.pad(cols, (0, 1))
    barred = xp.where(rows.sum() <= cols.sum(), real_rows & ~real_cols, ~real_rows & real_cols)
    return xp.where(barred, np.inf, 0)


def _read_digit(xp: ModuleType, progress: _Progress) -> _Progress:
    # What is unread of an entry is less than a unit, so two assignments differ by less than this many units in it.
    reach = 2 * (progress.read.shape[0] - 1)
    unit = _next_unit(xp, progress.largest, reach)
    digits = xp.trunc(progress.unread / unit)
    unread = progress.unread - digits * unit
    units = progress.read / unit + digits.sum(0)

    # Every dummy row is like the last. With its costs taken off the others', the dummies can be left out.
    integers = xp.minimum(units, 2**EXACT_BITS).astype(np.int32)
    owners, potentials = (solve_on_host if xp is np else solve_on_device)(integers[:-1] - integers[-1])
    col_potentials = integers[-1] + potentials
    row_potentials = (integers - col_potentials).min(1, keepdims=True)
    units = units - (row_potentials + col_potentials).astype(units.dtype)

    # An entry out of reach is in no best assignment. It needs no more care, and must not hold the unit up.
    beaten = units > reach
    read = units * unit + xp.where(beaten, unread.sum(0), 0)
    unread = xp.where(beaten, 0, unread)
    return _Progress(read, unread, abs(unread).sum(0).max(), owners)


def _next_unit(xp: ModuleType, largest: AnyArray, reach: int) -> Float[AnyArray, ""]:
    """The smallest power of two in which `reach` times `largest` is still an exact integer."""
    floats = np.finfo(largest.dtype)
    exponent = xp.frexp(largest)[1] + xp.frexp(xp.asarray(reach + 1, largest.dtype))[1] - EXACT_BITS
    powers = np.ldexp(floats.dtype.type(1), np.arange(floats.minexp, floats.maxexp))  # a device's own may be inexact
    return xp.asarray(powers)[xp.maximum(exponent - floats.minexp, 0)]
