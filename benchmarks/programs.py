"""A config's training and evaluation steps on shapes alone, so that they lower for hardware that is not here."""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from gmtr_jax.config.experiment import Experiment
from gmtr_jax.config.loading import Flags
from gmtr_jax.hardware import choose_compute, tuned_jit
from gmtr_jax.ops.sinkhorn import _sinkhorn
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.resolve import without_workdir
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import initial_state, make_train_step
from gmtr_jax.training.transfer_task import TransferTask

POINTS = 20
_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(")
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")


def with_random_weights(config: str, flags: Flags) -> Experiment:
    return without_workdir(config, {**flags, "model.backbone.weights": ""})


def make_task(experiment: Experiment, devices: Devices, platform: str | None = None) -> MatchingTask | TransferTask:
    """With the arithmetic that suits `platform`, by default this machine's."""
    task = (MatchingTask if experiment.model.PROBLEM == "matching" else TransferTask)(experiment, devices)
    task.compute = choose_compute(experiment.runtime, devices.count, platform)
    return task


def inference(task: MatchingTask | TransferTask) -> Any:
    """The jitted model. After its variables, it takes its family's `inputs`."""
    if isinstance(task, MatchingTask):
        return tuned_jit(lambda *inputs: task.module.apply(*inputs).solution)
    return tuned_jit(task.module.apply)


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Sinkhorn chooses its form by `jax.default_backend()` as it is traced, and `jit` remembers that trace."""
    sinkhorn: Any = _sinkhorn
    sinkhorn.clear_cache()
    try:
        with mock.patch.object(jax, "default_backend", lambda: "gpu" if platform == "cuda" else platform):
            yield
    finally:
        sinkhorn.clear_cache()


def programs(experiment: Experiment, devices: Devices, platform: str) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """Each jitted function that a run calls, with its arguments as sharded shapes. Lower them within `tracing_for`."""

    def placed(tree: Any, sharding: Any, rows: int = 0) -> Any:
        def leaf(x: Any, own: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *x.shape[1:]) if rows else x.shape, x.dtype, sharding=own)

        return jax.tree.map(leaf, tree, jax.tree.broadcast(sharding, tree))

    def as_batch(one_row: Any) -> Any:
        return placed(one_row, devices.by_example, experiment.train.batch_size)

    task, model, rng = make_task(experiment, devices, platform), experiment.model, np.random.default_rng(0)
    example = model.example(rng, 1, POINTS)
    batch, first_images = as_batch(example), as_batch(jax.tree.map(lambda x: x[:, 0], example))
    training_batch = as_batch(model.training_example(rng, 1, POINTS, experiment.settings))
    rows, slots = as_batch((np.zeros((1, 2), np.int32), np.zeros((1, 2, POINTS), np.int32)))
    state = jax.eval_shape(lambda: initial_state(model, 0, {}))
    state = placed(state, devices.spread(state, experiment.train.shard_parameters))
    encode: Any
    answer: Any
    if isinstance(task, MatchingTask):
        encode, answer = functools.partial(task.encode, False), functools.partial(task.match, False)
        images, pairs = (first_images.images, first_images.graphs), (rows, slots, batch.graphs)
    else:
        encode, answer = task.encode, task.transfer
        images, pairs = first_images.images, (rows, batch.sources, batch.mask)
    table = placed(jax.eval_shape(encode, state.variables, images), devices.replicated)
    return {
        "inference": (inference(task), (state.variables, *model.inputs(batch))),
        "train": (
            tuned_jit(make_train_step(experiment, task.module, devices), donate_argnums=0),
            (state, training_batch),
        ),
        "encode": (devices.jit(encode), (state.variables, images)),
        "answer": (devices.jit(answer), (state.variables, table, pairs)),
    }


def size(shapes: str) -> int:
    """The bytes of the arrays in a piece of HLO text."""
    arrays = _ARRAY.findall(shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for _, bits, dims in arrays)


def collectives(function: Any, arguments: tuple[Any, ...]) -> dict[str, tuple[int, int]]:
    """The count and the bytes of each kind of collective in the compiled program."""
    found: dict[str, list[int]] = collections.defaultdict(list)
    for shapes, kind in _COLLECTIVE.findall(function.lower(*arguments).compile().as_text()):
        found[kind].append(size(shapes))
    return {kind: (len(sizes), sum(sizes)) for kind, sizes in sorted(found.items())}
