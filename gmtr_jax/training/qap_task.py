"""Quadratic assignment as a task: learning without labels on generated problems, and the gap on QAPLIB."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from gmtr_jax.errors import InputError
from gmtr_jax.graphs.generated import random_problem
from gmtr_jax.graphs.network import Association, association, network_starts, relaxed_cost
from gmtr_jax.graphs.problems import FactoredCost, KoopmansBeckmann
from gmtr_jax.graphs.qaplib import Instance, benchmark_instances
from gmtr_jax.graphs.search import search
from gmtr_jax.models import Variables, build_model
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.task import Loss, Result

Batch = tuple[Association, FactoredCost]


class QAPTask:
    def __init__(self, config: ConfigDict, devices: Devices) -> None:
        self.config = config

    @functools.cached_property
    def instances(self) -> dict[str, Instance]:
        return benchmark_instances(Path(self.config.data.root), self.config.eval.largest)

    def require(self, split: str, held_out: bool) -> None:
        if split != ("test" if held_out else "train") or (held_out and not self.instances):
            raise InputError(f"There is no '{split}' split: generated problems are 'train', and QAPLIB is 'test'.")

    def identity(self) -> str:
        return "generated"

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        examples, largest = [], self.config.data.largest
        for row in rows:
            rng = np.random.default_rng([self.config.seed, step, row])
            problem = random_problem(rng.integers(largest // 2, largest + 1), rng)
            examples.append((association(problem, largest), problem.on_device(largest)))
        return jax.tree.map(lambda *x: np.stack(x), *examples)

    def loss(self, variables: Variables, batch: Batch, step: Array) -> Loss:
        graphs, costs = batch
        probs = jnp.exp(jax.vmap(functools.partial(build_model(self.config.model).apply, variables))(graphs))
        values = jax.vmap(relaxed_cost)(probs, costs) / graphs.rows.sum(-1) ** 1.5  # the scale of a good answer
        return Loss(values.mean(), len(values), {}, {})

    def evaluate(self, variables: Variables, split: str, held_out: bool) -> Result:
        gaps, weights, seconds = {}, jax.device_get(variables), self.config.eval.seconds
        families: dict[str, list[float]] = {}
        for name, instance in self.instances.items():
            problem = KoopmansBeckmann(instance.a, instance.b)
            gaps[name] = instance.gap(
                search(problem, seconds, np.random.default_rng(0), network_starts(problem, weights)).cost
            )
            families.setdefault(re.split(r"\d", name)[0], []).append(gaps[name])
        protocol = f"(cost - best known) / best known, after {seconds:g} s of search; mean over instances"
        per_class = {family: float(np.mean(values)) for family, values in families.items()}
        return Result("gap", float(np.mean([*gaps.values()])), per_class, len(gaps), protocol, {"gaps": gaps}, True)

    def plots(self, variables: Variables, split: str) -> dict[str, Figure]:
        return {}
