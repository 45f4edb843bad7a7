"""Full-size training and inference with random weights: `python -m benchmarks.steps gmtr` or `chm`."""

import json
import sys
import tempfile
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from benchmarks.programs import random_batch, random_task
from benchmarks.timing import heading, milliseconds, row
from gmtr_jax.compilation import keep_compiled_programs
from gmtr_jax.config.loading import load_config
from gmtr_jax.matching.model import decide
from gmtr_jax.training.loop import train
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import State, initial_state, make_train_step

# On an H100: the authors' PyTorch code, and the floor that arithmetic and memory traffic set.
BASELINES = {
    "gmtr": {"step": (468, 4.8), "memory": (13.2, ""), 8: (271, 0.9)},
    "chm": {"step": (396, 3.3), "memory": (8.1, ""), 20: (168, 1.1), 1: (31, "")},
}


def bare_step(task: Any, config: ConfigDict, state: State, batch: Any) -> tuple[float, float, State]:
    """Milliseconds a step on a batch that is already on the device, and the compiled program's GiB."""
    batch, states = task.devices.assemble(batch), [state]
    step = jax.jit(make_train_step(task, config.train, task.devices), donate_argnums=0).lower(state, batch).compile()
    queued = 1 if task.on_cpu else 10

    def advance() -> State:
        for _ in range(queued):
            states[0] = step(states[0], batch)[0]
        return states[0]

    memory: Any = step.memory_analysis()
    return (
        milliseconds(advance) / queued,
        (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30,
        states[0],
    )


def inference(task: Any, state: State, pairs: int) -> float:
    """From images on the device to answers on the host, the assignment included."""
    batch: Any = random_batch(task.config.model, pairs)
    if task.config.model.name == "matcher":
        solve, inputs = jax.jit(lambda *x: task.model.apply(*x).solution), jax.device_put(batch[:2])
        return milliseconds(lambda: decide(jax.device_get(solve(state.variables, *inputs)), batch.graphs.mask))
    transfer, inputs = (
        jax.jit(task.model.apply),
        jax.device_put((batch.images, batch.points.sources, batch.points.mask)),
    )
    return milliseconds(lambda: jax.device_get(transfer(state.variables, *inputs)))


def real_loop(task: Any, config: ConfigDict, state: State) -> float:
    """Milliseconds a step of the trainer on the generated data, once it has warmed up."""
    every = 1 if task.on_cpu else 100
    config.train.update(steps=int(state.step) + 4 * every, log_every=every, checkpoint_every=10**6)
    with tempfile.TemporaryDirectory() as folder:
        train(task, state, config.train, task.devices, epath.Path(folder), validating=False)
        rows = [json.loads(line) for line in epath.Path(folder, "metrics.jsonl").read_text().splitlines()]
    return 1000 / float(np.median([x["steps_per_second"] for x in rows[1:]]))


def main(name: str) -> None:
    _, config = load_config({"gmtr": "spair", "chm": "chm_spair"}[name], {"data.name": "generated"})
    keep_compiled_programs(config.data.cache)
    devices, baselines, size = Devices(), BASELINES[name], config.train.batch_size
    task = random_task(config, devices)
    state = jax.jit(lambda: initial_state(config.model, 0, {}), out_shardings=devices.replicated)()

    heading(f"{name} at full size", "Work", "Here", "Authors, H100", "Floor, H100")
    time, memory, state = bare_step(task, config, state, random_batch(config.model, size))
    row(f"training step, {size} pairs, ms", time, *baselines["step"])
    row("its memory, GiB", memory, *baselines["memory"])
    for pairs in (key for key in baselines if isinstance(key, int)):
        row(f"inference, {pairs} pairs, ms", inference(task, state, pairs), *baselines[pairs])
    task.training = task.training[0], 24  # padded as the bare step is
    row("step of the real loop, ms", real_loop(task, config, state), "", "")


if __name__ == "__main__":
    main(sys.argv[1])
