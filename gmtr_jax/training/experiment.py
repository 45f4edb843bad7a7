"""Runs what a config describes: train, then evaluate and write the results."""

import copy
import functools
import os
import sys
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from gmtr_jax.compilation import keep_compiled_programs
from gmtr_jax.errors import InputError, choose
from gmtr_jax.models import load_backbone
from gmtr_jax.training.checkpoints import Checkpoints
from gmtr_jax.training.logs import Log, report
from gmtr_jax.training.loop import train
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import State, initial_state
from gmtr_jax.training.task import Task
from gmtr_jax.training.workdir import check_config, save_config


def run(config: ConfigDict, workdir: str | os.PathLike[str], mode: str = "train") -> dict[str, Any]:
    """Trains from the workdir's newest checkpoint on, unless `mode` is "eval". Returns `results.json`."""
    training = choose("mode", mode, {"train": True, "eval": False})
    keep_compiled_programs(config.data.cache)
    config, devices = copy.deepcopy(config), Devices()
    folder = epath.Path(workdir if "://" in str(workdir) else os.path.abspath(workdir))  # noqa: PTH100
    if training and config.train.batch_size % devices.count:
        raise InputError(
            f"train.batch_size is {config.train.batch_size}, which {devices.count} devices cannot share."
        )
    if not training and not (folder / "checkpoints").exists():
        raise InputError(f"{folder} holds no checkpoint to evaluate. Train first, or set --workdir.")

    task = choose("model.name", config.model.name, {"matcher": MatchingTask})(config, devices)
    for split in ["train"] * training + [config.eval.split]:
        if split not in task.splits():
            raise InputError(
                f"{config.data.name} has no '{split}' split here, only: {', '.join(task.splits())}."
            )
    if training and config.train.validate_every and "validation" not in task.splits():
        print(
            f"{config.data.name} has no validation split here: the last step will be reported.",
            file=sys.stderr,
        )

    folder.mkdir(parents=True, exist_ok=True)
    with Checkpoints(folder) as checkpoints:
        state = _starting_state(task, config, folder, devices, checkpoints, training)
        if training:
            save_config(folder, config)
            with Log(folder, int(state.step)) as log:
                state = train(task, state, config.train, devices, checkpoints, log)
        best = checkpoints.restore_best(state.variables)
        step, variables = best or (int(state.step), state.variables)
        result = task.evaluate(variables, config.eval.split)
        task.plot(variables, config.eval.split, folder)
    selected = "best on validation" if best else "last"
    return report(
        folder, result, step=step, checkpoint=selected, data=config.data.name, split=config.eval.split
    )


def _starting_state(
    task: Task,
    config: ConfigDict,
    folder: epath.Path,
    devices: Devices,
    checkpoints: Checkpoints,
    training: bool,
) -> State:
    initialise = jax.jit(functools.partial(initial_state, task), out_shardings=devices.replicated)
    if checkpoints.latest_step() is not None:
        check_config(folder, config, only="" if training else "model.")
        return checkpoints.restore(initialise.eval_shape(config.seed, {}))
    if not training:
        raise InputError(f"{folder} holds no checkpoint to evaluate. Train first, or set --workdir.")
    return initialise(config.seed, load_backbone(config.model))
