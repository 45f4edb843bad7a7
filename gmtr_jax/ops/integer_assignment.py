"""Assignment with integer costs, on the device and on the host, with the potentials that prove it optimal.

There must be more columns than rows. Both solvers return each column's row, or -1, and the columns' potentials. These
are at most 0, and 0 for a free column. Once they are subtracted from the costs, each row's column is its cheapest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

NOBODY = -1


class _Search(NamedTuple):
    """Dijkstra's search from a new row to the nearest free column."""

    distance: Int[Array, " cols"]
    previous: Int[Array, " cols"]  # the column before each on its shortest path
    visited: Bool[Array, " cols"]
    nearest: Int[Array, ""]  # among those not visited


def solve_on_device(costs: Int[Array, "rows cols"]) -> tuple[Int[Array, " cols"], Int[Array, " cols"]]:
    """Adds one row at a time along a shortest augmenting path (Jonker and Volgenant, 1987)."""
    columns = jnp.arange(costs.shape[1])

    def add_row(row: Array, solution: tuple[Array, Array]) -> tuple[Array, Array]:
        owners, potentials = solution
        search = _search(costs, row, owners, potentials)
        potentials += jnp.minimum(search.distance - search.distance[search.nearest], 0)

        def move_owner_forward(state: tuple[Array, Array]) -> tuple[Array, Array]:
            moved, column = state
            before = search.previous[column]
            return jnp.where(columns == column, owners[before], moved), before

        moved, first = jax.lax.while_loop(
            lambda state: search.previous[state[1]] != NOBODY, move_owner_forward, (owners, search.nearest)
        )
        return jnp.where(columns == first, row, moved), potentials

    return jax.lax.fori_loop(0, costs.shape[0], add_row, (jnp.full_like(columns, NOBODY), jnp.zeros_like(costs[0])))


def _search(costs: Array, row: Array, owners: Array, potentials: Array) -> _Search:
    columns, taken = jnp.arange(costs.shape[1]), owners != NOBODY

    def nearest(distance: Array, visited: Array) -> Array:
        rank = 2 * distance + taken  # a free column wins a tie, which ends the search at once
        return jnp.where(visited, jnp.iinfo(rank.dtype).max, rank).argmin()

    def visit(search: _Search) -> _Search:
        column = search.nearest
        reduced = costs[owners[column]] - potentials
        detour = search.distance[column] + reduced - reduced[column]
        previous = jnp.where(detour < search.distance, column, search.previous)
        distance = jnp.minimum(detour, search.distance)
        visited = search.visited | (columns == column)
        return _Search(distance, previous, visited, nearest(distance, visited))

    distance, visited = costs[row] - potentials, jnp.zeros_like(taken)
    start = _Search(distance, jnp.full_like(columns, NOBODY), visited, nearest(distance, visited))
    return jax.lax.while_loop(lambda search: taken[search.nearest], visit, start)


def solve_on_host(costs: Int[np.ndarray, "rows cols"]) -> tuple[Int[np.ndarray, " cols"], Int[np.ndarray, " cols"]]:
    """SciPy's answer. It keeps its potentials to itself, so Bellman and Ford's method finds them again."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    rows, partners = linear_sum_assignment(costs)
    owners = np.full(costs.shape[1], NOBODY)
    owners[partners] = rows

    detours = costs - costs[rows, partners][:, None]
    potentials = np.zeros_like(costs[0])
    while True:
        lowered = (potentials[partners, None] + detours).min(0, initial=0)
        if (lowered == potentials).all():
            return owners, potentials
        potentials = lowered
