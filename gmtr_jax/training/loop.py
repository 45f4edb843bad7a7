"""The training loop."""

import math
import time
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from gmtr_jax.errors import InputError
from gmtr_jax.training.checkpoints import Checkpoints
from gmtr_jax.training.logs import Log
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import State, make_train_step
from gmtr_jax.training.task import Task


def train(
    task: Task, state: State, settings: ConfigDict, devices: Devices, checkpoints: Checkpoints, log: Log
) -> State:
    """Takes the steps that remain, logging, validating and saving on the way."""
    start, last = int(state.step), settings.steps
    train_step = jax.jit(make_train_step(task, settings), donate_argnums=0, out_shardings=devices.replicated)
    validating = settings.validate_every and "validation" in task.splits()
    steps = range(start + 1, last + 1)
    window: list[dict[str, Any]] = []
    since = time.perf_counter()

    with tqdm(total=last, initial=start, unit="step", desc="Training", dynamic_ncols=True) as progress:
        for step, batch in zip(steps, devices.stream(task.batch, steps), strict=True):
            state, metrics = train_step(state, batch)
            window.append(metrics)
            jax.block_until_ready(window[-2:-1])  # one step behind, so the devices always have work queued
            progress.update()

            save = step % settings.checkpoint_every == 0 or step == last
            validate = validating and (step % settings.validate_every == 0 or step == last)
            if not (save or validate or step % settings.log_every == 0):
                continue
            fetched = jax.device_get(window)
            figures = {name: float(np.mean([row[name] for row in fetched])) for name in metrics}
            figures["steps_per_second"] = len(window) / (time.perf_counter() - since)
            if not math.isfinite(figures["loss"]):
                raise InputError(f"The loss is {figures['loss']} at step {step}. Try lower rates.")
            if validate:
                figures["validation"] = task.evaluate(state.variables, "validation").value
                checkpoints.offer_best(step, state.variables, figures["validation"])
            log.write(step, figures)
            progress.set_postfix(loss=f"{figures['loss']:.3f}", refresh=False)
            if save:
                checkpoints.save(step, state)
            window, since = [], time.perf_counter()
    return state
