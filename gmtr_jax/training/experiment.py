"""Runs what a config describes: train, evaluate, write the results and export the model."""

import contextlib
import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from gmtr_jax.compilation import keep_compiled_programs
from gmtr_jax.errors import InputError, choose
from gmtr_jax.io.export import model_section, read_export, write_export
from gmtr_jax.io.plots import save_figure
from gmtr_jax.models import RUNTIME_SETTINGS, Variables, load_backbone
from gmtr_jax.training import checkpoints
from gmtr_jax.training.adapter_task import AdapterTask
from gmtr_jax.training.hosts import all_agree, is_chief, say
from gmtr_jax.training.logs import report, results
from gmtr_jax.training.loop import train
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.qap_task import QAPTask
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import State, initial_state
from gmtr_jax.training.task import Task
from gmtr_jax.training.transfer_task import TransferTask
from gmtr_jax.training.workdir import check_config, exclusive, save_config, saved_config

TASKS: dict[str, Callable[[ConfigDict, Devices], Any]] = {
    "matcher": MatchingTask,
    "chm": TransferTask,
    "fixed_hough": TransferTask,
    "qap": QAPTask,
}


def run(
    config: ConfigDict, workdir: str | os.PathLike[str], mode: str = "train", step: int | None = None
) -> dict[str, Any] | None:
    """Trains from the newest checkpoint on, or evaluates or exports the reported one or that of `step`.

    Returns the content of `results.json`; or None after an export, or when a signal stopped the training.
    """
    training = choose("mode", mode, {"train": True, "eval": False, "export": False})
    if training and step is not None:
        raise InputError("--step chooses a checkpoint to evaluate or export; training resumes from the newest.")
    if "://" in config.data.cache:
        raise InputError("data.cache must be a local folder. For prepared data in a bucket, set data.shared.")
    # Only the first host fills the cache, and GPU hosts that compile wait for those that do not.
    if jax.process_count() == 1 or jax.default_backend() != "gpu":
        keep_compiled_programs(config.data.cache)
    folder = epath.Path(workdir if "://" in str(workdir) else Path(workdir).expanduser().absolute())
    config, devices = copy.deepcopy(config), Devices()
    resuming = bool(checkpoints.saved_steps(folder / "checkpoints"))
    if not (resuming or training or config.train.steps == 0):
        raise InputError(f"{folder} holds no checkpoint. Train first, or set --workdir.")
    if mode == "export" and resuming:  # the workdir knows its model, and no data is needed
        model = model_section(saved_config(folder)["model"])
        write_export(folder / "export", model, _reported(folder, step)[1])
        say(f"Exported to {folder / 'export'}")
        return None

    start = _adopt_export(config, folder if resuming else None, training and config.train.steps > 0)
    task = choose("model.name", config.model.name, TASKS)(config, devices)
    task = AdapterTask(task) if config.model.get("adapter") else task
    if mode != "export":
        task.require(config.eval.split, held_out=True)
    training = training and (config.train.steps > 0 or resuming)
    with exclusive(folder) if is_chief() else contextlib.nullcontext():
        all_agree("locked")
        if resuming or checkpoints.saved_steps(folder / "best"):
            check_config(folder, config, task.identity() if training else None)
        if training:
            state = _train(task, config, folder, devices, start)
            if int(state.step) < config.train.steps:
                say(f"Stopped and saved at step {int(state.step)}. The same command goes on from there.")
                return None
            last = int(state.step), jax.device_get(devices.gather(state.variables)), "last"
            del state
            step, variables, selected = _best(folder) or last
        elif resuming:
            step, variables, selected = _reported(folder, step)
        else:
            step, variables, selected = (
                0,
                jax.device_get(_fresh_state(config, devices, start, False).variables),
                "none",
            )

        content = None
        if mode != "export":
            placed = devices.place(variables)
            result = task.evaluate(placed, config.eval.split, held_out=True)
            content = results(result, step=step, checkpoint=selected, split=config.eval.split)
            figures = task.plots(placed, config.eval.split)
            if is_chief():
                report(folder, content)
                for name, figure in figures.items():
                    save_figure(figure, folder / name)
        if mode != "eval" and is_chief():
            write_export(folder / "export", config.model, variables)
    return content


def _adopt_export(config: ConfigDict, resumed: epath.Path | None, training: bool) -> Variables | None:
    """Takes the model settings from `model.start_from`, and returns its variables if they are needed."""
    model, variables = config.model, None
    if not model.start_from:
        return None
    if resumed:  # the export may have moved or changed since
        source = model_section(saved_config(resumed)["model"])
    else:
        source, variables = read_export(model.start_from)
    if TASKS[source.name] is not TASKS[model.name]:
        raise InputError(f"{model.start_from} holds a '{source.name}' model, but this config is for '{model.name}'.")
    if training and not resumed and _recipe(source) != _recipe(model):
        raise InputError(
            f"{model.start_from} holds {_recipe(source)}, but this config's rates and data are for {_recipe(model)}. "
            "Use a config of the kind that trained the export."
        )
    source.update({key: model[key] for key in ("start_from", *RUNTIME_SETTINGS)})
    with config.unlocked():
        config.model = source
    return variables


def _recipe(model: ConfigDict) -> str:
    solver = f" with the {model.solver} solver" if "solver" in model else ""
    return f"an adapter{solver}" if model.get("adapter") else "a model without an adapter"


def _train(task: Task, config: ConfigDict, folder: epath.Path, devices: Devices, start: Variables | None) -> State:
    settings = config.train
    if settings.batch_size % (devices.count * settings.microbatches):
        raise InputError(
            f"train.batch_size is {settings.batch_size}, which does not divide into {settings.microbatches} "
            f"microbatches on each of {devices.count} devices."
        )
    task.require(config.data.train_split, held_out=False)
    if not all_agree(task.identity()):
        raise InputError("The hosts have different data.")
    validating = settings.validate_every > 0
    try:
        if validating:
            task.require("validation", held_out=False)
    except InputError as error:
        validating = False
        say(f"{error} The last step will be reported instead of the best.")

    if (saved := checkpoints.newest_state(folder, tidy=True)) is None:
        state = _fresh_state(config, devices, start, settings.shard_parameters)
    elif saved.step > settings.steps:
        raise InputError(
            f"{folder} is at step {saved.step}, beyond train.steps. Use --mode=eval, or another --workdir."
        )
    else:
        say(f"Resuming from step {saved.step} in {folder}")
        state = devices.place(saved, settings.shard_parameters)
    del saved
    if is_chief():
        save_config(folder, config, task.identity())
    if isinstance(task, AdapterTask) and state.step < settings.steps:
        task.cache_maps(state.variables)
    return train(task, state, settings, devices, folder, validating)


def _fresh_state(config: ConfigDict, devices: Devices, start: Variables | None, split: bool) -> State:
    def initialise(seed: int, pretrained: Variables) -> State:
        state = initial_state(config.model, seed, pretrained)
        return jax.lax.with_sharding_constraint(state, devices.spread(state, split))

    return jax.jit(initialise)(config.seed, start or load_backbone(config.model))


def _best(folder: epath.Path) -> tuple[int, Variables, str] | None:
    best = checkpoints.best_variables(folder)
    return best and (*best, "best on validation")


def _reported(folder: epath.Path, step: int | None) -> tuple[int, Variables, str]:
    """The checkpoint of that step; by default the best on validation, or else the newest."""
    if step is not None:
        found = {
            n: folder / name / str(n)
            for name in ("checkpoints", "best")
            for n in checkpoints.saved_steps(folder / name)
        }
        if step not in found:
            raise InputError(f"{folder} has no checkpoint of step {step}, only of {sorted(found)}.")
        return step, checkpoints.read(found[step])["variables"], "chosen"
    if best := _best(folder):
        return best
    state = checkpoints.newest_state(folder, tidy=False)
    assert state is not None
    return int(state.step), state.variables, "last"
