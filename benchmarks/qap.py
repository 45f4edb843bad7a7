"""The mean gap to the best known cost on QAPLIB's instances up to size 100, at equal time.

python -m benchmarks.qap search faq --seconds 5
python -m benchmarks.qap network --model runs/qaplib --seconds 0.5 --every 3
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from scipy.optimize import quadratic_assignment

import gmtr_jax
from benchmarks.timing import heading, row
from gmtr_jax.graphs.network import network_starts
from gmtr_jax.graphs.problems import KoopmansBeckmann
from gmtr_jax.graphs.qaplib import benchmark_instances
from gmtr_jax.graphs.search import search
from gmtr_jax.models.family import Variables
from gmtr_jax.training.resolve import without_workdir

Method = Callable[[KoopmansBeckmann, float], float]


def best_of(draw: Callable[[np.random.Generator], np.ndarray], problem: KoopmansBeckmann, seconds: float) -> float:
    rng, deadline = np.random.default_rng(0), time.perf_counter() + seconds
    best = problem.cost(draw(rng))
    while time.perf_counter() < deadline:
        best = min(best, problem.cost(draw(rng)))
    return best


def faq(problem: KoopmansBeckmann, seconds: float) -> float:
    a, b = problem.a.astype(float), problem.b.astype(float)
    return best_of(
        lambda rng: quadratic_assignment(a, b, options={"P0": "randomized", "rng": rng}).col_ind, problem, seconds
    )


def started(variables: Variables | None, searching: bool, problem: KoopmansBeckmann, seconds: float) -> float:
    """The network's own time counts; its compilation does not."""
    starts = network_starts(problem, variables) if variables else None
    start = time.perf_counter()
    starts = network_starts(problem, variables) if variables else None
    seconds -= time.perf_counter() - start
    if searching:
        return search(problem, seconds, np.random.default_rng(0), starts).cost
    return best_of(starts or (lambda rng: rng.permutation(len(problem.a))), problem, seconds)


def main(args: argparse.Namespace) -> None:
    defaults = without_workdir("qaplib", {})
    instances = [*benchmark_instances(Path(defaults.data.root), 100).items()][:: args.every]
    methods: dict[str, Method] = {}
    if "search" in args.methods:
        methods["solve_qap"] = lambda problem, seconds: gmtr_jax.solve_qap(problem.a, problem.b, seconds).cost
    if "faq" in args.methods:
        methods["SciPy's FAQ, restarted"] = faq
    if "network" in args.methods:
        untrained = jax.jit(defaults.model.init)(jax.random.key(0))
        sources = {
            "trained network": gmtr_jax.load(args.model).variables,
            "untrained network": untrained,
            "random": None,
        }
        for searching in False, True:
            for name, variables in sources.items():
                methods[f"{name} starts, {'with' if searching else 'no'} search"] = functools.partial(
                    started, variables, searching
                )

    heading(
        f"{len(instances)} instances, {args.seconds:g} s each", "Method", "Mean gap, %", "At the best known", "Worst"
    )
    for name, method in methods.items():
        gaps = {key: x.gap(method(KoopmansBeckmann(x.a, x.b), args.seconds)) for key, x in instances}
        worst = ", ".join(f"{key} {gaps[key]:.1f}" for key in sorted(gaps, key=gaps.__getitem__)[:-4:-1])
        row(name, float(np.mean([*gaps.values()])), sum(gap <= 0 for gap in gaps.values()), worst)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+", choices=["search", "faq", "network"])
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--every", type=int, default=1, help="take only every so many instances, by name")
    parser.add_argument("--model", default="runs/qaplib")
    main(parser.parse_args())
