"""A memetic search: tabu chains on the device improve the children of a small population on the host."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter as clock
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from gmtr_jax.graphs.problems import Problem
from gmtr_jax.ops.tabu import QuadraticCost, tabu_search

Starts = Callable[[np.random.Generator], Int[np.ndarray, " size"]]

MOVES = 12  # of a chain, for each unit of the problem's size
POPULATION = 12  # at least
_ALIKE = 0.2  # permutations that differ in a smaller share of their rows compete for one place
_PATIENCE = 4  # the population starts anew after this many failed offers a member


class Solved(NamedTuple):
    permutation: Int[np.ndarray, " n1"]  # each row's column; -1 for surplus rows
    cost: int | float  # exact for integers


def solved(problem: Problem, candidates: list[np.ndarray]) -> Solved:
    """The best of the candidates, by the exact cost."""
    best = min(candidates, key=lambda p: problem.sign * problem.cost(p))
    n1, n2 = problem.shape
    return Solved(np.where(best < n2, best, -1)[:n1], problem.cost(best))


def padded_length(size: int) -> int:
    """Similar sizes share a compiled program."""
    return size + -size % (8 if size <= 128 else 32)


@functools.partial(jax.jit, static_argnums=0)
def _improve(
    square: bool, cost: QuadraticCost, shape: Array, starts: Array, tenures: Array, moves: Array
) -> tuple[Array, Array]:
    index = jnp.arange(starts.shape[1])
    real = None if square else (index[:, None] < shape[0]) & (index < shape[1])

    def chain(arguments: tuple[Array, Array]) -> tuple[Array, Array]:
        start, tenure = arguments
        return tabu_search(cost, start, shape.max(), moves, tenure, real)

    return jax.lax.map(chain, (starts, tenures)) if len(starts) == 1 else jax.vmap(chain)((starts, tenures))


def search(problem: Problem, seconds: float, rng: np.random.Generator, starts: Starts | None = None) -> Solved:
    """The best permutation found in `seconds`, compilation apart, from `starts` or else from random ones."""
    size = max(problem.shape)
    if min(problem.shape) == 0 or size == 1:
        return solved(problem, [np.arange(size)])
    length, draw = padded_length(size), starts or (lambda rng: rng.permutation(size))
    # XLA runs one small loop on one core, so a CPU gets a thread a core; an accelerator, one wide batch.
    on_cpu = jax.default_backend() == "cpu"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, chains = (min(cores, 16), 1) if on_cpu else (1, min(512, 2**22 // length**2))
    square = problem.shape[0] == problem.shape[1]
    arguments = jax.device_put((problem.on_device(length), np.array(problem.shape)))

    def improve(begin: np.ndarray, tenures: np.ndarray, moves: int) -> tuple[np.ndarray, np.ndarray]:
        whole = np.concatenate([begin, np.tile(np.arange(size, length), (chains, 1))], 1)
        found, costs = jax.device_get(_improve(square, *arguments, whole, tenures, moves))
        return found[:, :size], costs

    improve(np.tile(np.arange(size), (chains, 1)), np.zeros(chains, int), 0)  # compiles
    champions, moves = [draw(rng)], min(size, 32)  # a short first round shows the speed
    deadline, population = clock() + seconds, _Population(max(POPULATION, threads * chains // 8), rng)
    with ThreadPoolExecutor(threads) as pool:
        while (began := clock()) < deadline and moves > 0:
            begin = np.array([population.child(draw) for _ in range(threads * chains)]).reshape(threads, chains, size)
            tenures = (size * rng.uniform(0.1, 1, (threads, chains))).astype(int)
            results = list(pool.map(improve, begin, tenures, [moves] * threads))
            found, costs = (np.concatenate(parts) for parts in zip(*results, strict=True))
            for index in np.argsort(costs)[: population.capacity]:
                if population.offer(found[index], float(costs[index])):
                    champions.append(found[index])
            now = clock()
            moves = min(MOVES * max(size, 32), int(moves * (deadline - now) / (now - began)))
    return solved(problem, champions[-8:] + population.members)  # float32 may have misjudged close rivals


class _Population:
    """Good permutations that differ from one another. When they stop improving, it starts anew."""

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self.capacity, self._rng = capacity, rng
        self.members: list[np.ndarray] = []
        self._costs: list[float] = []
        self._record, self._failures, self._newcomers = np.inf, 0, capacity

    def child(self, draw: Starts) -> np.ndarray:
        """Each row follows one of two parents where it can; the rest are placed at random."""
        if self._failures > _PATIENCE * self.capacity:
            self.members, self._costs, self._failures, self._newcomers = [], [], 0, self.capacity
        if self._newcomers > 0 or len(self.members) < 2:
            self._newcomers -= 1
            return draw(self._rng)
        first, second = (self.members[i] for i in self._rng.choice(len(self.members), 2, replace=False))
        child = np.where(self._rng.random(len(first)) < 0.5, first, -1)
        child = np.where((child < 0) & ~np.isin(second, child), second, child)
        child[child < 0] = self._rng.permutation(np.setdiff1d(first, child))
        return child

    def offer(self, permutation: np.ndarray, cost: float) -> bool:
        """It competes with the member that it resembles, or else with the worst. Returns whether it is a record."""
        apart = [(permutation != member).mean() for member in self.members]
        if apart and min(apart) < _ALIKE:
            rival = int(np.argmin(apart))
        elif len(self.members) < self.capacity:
            rival = len(self.members)
            self.members.append(permutation)
            self._costs.append(np.inf)
        else:
            rival = int(np.argmax(self._costs))
        self._failures += 1
        if cost < self._costs[rival] - 1e-6 * abs(cost):
            self.members[rival], self._costs[rival], self._failures = permutation, cost, 0
        record, self._record = cost < self._record, min(cost, self._record)
        return record
