"""Runs what a config describes: train, evaluate, write the results and export the model."""

import contextlib
import dataclasses
import os
from typing import Any, NamedTuple

import jax
from etils import epath

from gmtr_jax.compilation import keep_compiled_programs, require_devices
from gmtr_jax.config.experiment import Experiment
from gmtr_jax.config.loading import Flags
from gmtr_jax.errors import InputError, choose
from gmtr_jax.io.export import Export, write_export
from gmtr_jax.io.outputs import RESULT_FILES
from gmtr_jax.models.family import Variables
from gmtr_jax.training import checkpoints, choice
from gmtr_jax.training.choice import Chosen
from gmtr_jax.training.datasets import Datasets
from gmtr_jax.training.hosts import all_agree, is_chief, say
from gmtr_jax.training.locks import exclusive
from gmtr_jax.training.loop import train
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.qap_task import QAPTask
from gmtr_jax.training.report import announce, results, write_report
from gmtr_jax.training.resolve import ConfigLike, Resolved, read_request, resolve, with_weights
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import State, placed_initial_state
from gmtr_jax.training.task import Task
from gmtr_jax.training.transfer_task import TransferTask
from gmtr_jax.training.workdir import Workdir

TASKS: dict[str, type[Task]] = {"matching": MatchingTask, "transfer": TransferTask, "qap": QAPTask}


class Outcome(NamedTuple):
    workdir: epath.Path
    results: dict[str, Any] | None  # the content of `results.json`, if anything was evaluated
    export: Export | None  # the model that was evaluated or exported; None if a signal stopped the training


def run(
    config: ConfigLike,
    workdir: str | os.PathLike[str] | None = None,
    mode: str = "train",
    step: int | None = None,
    flags: Flags | None = None,
) -> Outcome:
    """Trains from the newest checkpoint on, or evaluates or exports the reported one or that of `step`."""
    choose("mode", mode, dict.fromkeys(["train", "eval", "export"]))
    if mode == "train" and step is not None:
        raise InputError("--step chooses a checkpoint to evaluate or export; training resumes from the newest.")
    require_devices()
    request = read_request(config, workdir, flags or {})
    folder, resolved = request.workdir, resolve(request, mode)
    _refuse_early(folder, resolved.experiment, mode, step)
    # Only the first host fills the cache, and GPU hosts that compile wait for those that do not.
    if jax.process_count() == 1 or jax.default_backend() != "gpu":
        keep_compiled_programs(resolved.experiment.data.cache)

    task, start = _make_task(folder, resolved, mode)
    experiment, setup = task.experiment, announce(task.experiment.model, task.compute)
    evaluating = mode != "export" and _can_evaluate(task, mode)
    all_agree("read")  # every host has seen the workdir as it was
    with exclusive(folder.path) if is_chief() else contextlib.nullcontext():
        if is_chief():
            folder.refuse_if_changed()
        all_agree("locked")
        if (chosen := _weights(task, folder, start, mode, step)) is None:
            return Outcome(folder.path, None, None)
        copied = experiment.train.steps == 0 and bool(experiment.start_from)
        export = Export(experiment.model, choice.checked(chosen.variables, experiment, folder), chosen.step, copied)
        content = _evaluate(task, folder, chosen, setup) if evaluating else None
        if mode != "eval" and is_chief():
            write_export(folder.export, export)
            say(f"Exported to {folder.export}")
        if mode == "train" and not evaluating and is_chief() and folder.steps[:1] != [experiment.train.steps]:
            for name in RESULT_FILES:  # any are of earlier weights
                (folder.path / name).unlink(missing_ok=True)
    return Outcome(folder.path, content, export)


def _weights(task: Task, folder: Workdir, start: Variables, mode: str, step: int | None) -> Chosen | None:
    """Those to report, after any training. None if a signal stopped that."""
    experiment = task.experiment
    if experiment.train.steps == 0:
        return choice.untrained(task, folder, start, exporting=mode != "eval")
    if mode == "train":
        chosen = _train(task, folder, start)
        if chosen is None or experiment.train.steps not in folder.steps:  # new training may replace the export
            return chosen
    else:
        folder.refuse_other(experiment, None)
        if mode == "eval" and task.datasets.opened(held_out=False) and experiment.eval.split != "train":
            folder.refuse_test_images_of_training(experiment, task.data_digest())
        chosen = choice.reported(folder, experiment, step)
    if mode != "eval" and step is None:
        choice.refuse_to_lose_export(folder, experiment, chosen)
    return chosen


def _evaluate(task: Task, folder: Workdir, chosen: Chosen, setup: dict[str, Any]) -> dict[str, Any]:
    split, source = task.experiment.eval.split, task.experiment.start_from or None
    result = task.evaluate(task.devices.place(chosen.variables), split)
    content = results(result, step=chosen.step or 0, checkpoint=chosen.how, split=split, start_from=source, setup=setup)
    if is_chief():
        write_report(folder.path, result, content)
    return content


def _refuse_early(folder: Workdir, experiment: Experiment, mode: str, step: int | None) -> None:
    """What the workdir's files alone rule out, before any download or other work."""
    path, steps = folder.path, experiment.train.steps
    if steps == 0:
        if step:
            raise InputError(f"--step={step} asks for a checkpoint, and train.steps=0 for the untrained model.")
        if mode != "eval" and folder.has_checkpoint:
            raise InputError(
                f"{path} holds a trained model, which train.steps=0 would replace. Use another --workdir, or "
                "`gmtr eval` to only evaluate."
            )
    elif mode == "train":
        if not folder.steps and folder.holds_trained_export():
            raise InputError(
                f"{path} has a trained export but no checkpoint to resume, so training would replace that model. To go "
                f"on from it, use another --workdir and --config.model.start_from={folder.export}."
            )
    elif not folder.has_checkpoint and not (mode == "eval" and folder.record and folder.holds_trained_export()):
        raise InputError(f"{path} holds no checkpoint. Train first, or set --workdir.")


def _make_task(folder: Workdir, resolved: Resolved, mode: str) -> tuple[Task, Variables]:
    """The task, with every setting final, and the weights that a new run starts from."""
    experiment = resolved.experiment
    start: Variables = {}
    datasets, training = Datasets(experiment.data), mode == "train" and experiment.train.steps > 0
    if datasets.named and mode != "export":
        datasets.get(held_out=True)  # missing data is reported before any weights are downloaded
        if training:
            model = experiment.model.measured(datasets.get(held_out=False).annotations(experiment.data.train_split))
            resolved = resolved._replace(experiment=dataclasses.replace(experiment, model=model))
    experiment = resolved.experiment
    if experiment.train.steps == 0 or (training and not folder.steps):
        experiment, start = with_weights(resolved)
    return TASKS[experiment.model.PROBLEM](experiment, Devices(), datasets), start


def _can_evaluate(task: Task, mode: str) -> bool:
    """A user's own data may all be for training."""
    data, split = task.experiment.data, task.experiment.eval.split
    optional = split == "test" and (data.get("test_name") or data.get("name")) == "custom"
    if optional and split not in task.datasets.get(held_out=True).splits:
        message = (
            "The data has no test split. Mark some images as such in a split column before training, or score the "
            "model on its training images with --config.eval.split=train."
        )
        if mode == "eval":
            raise InputError(message)
        say(f"Nothing is evaluated. {message}")
        return False
    task.require(split, held_out=True)
    return True


def _train(task: Task, folder: Workdir, start: Variables) -> Chosen | None:
    """The checkpoint to report, or None if a signal stopped the training."""
    experiment, settings, devices = task.experiment, task.experiment.train, task.devices
    devices.require_even_split(settings.batch_size, settings.microbatches)
    task.require(experiment.data.train_split, held_out=False)
    if not all_agree(task.data_digest()):
        raise InputError("The hosts have different data.")
    if folder.has_checkpoint:
        folder.refuse_other(experiment, task.data_digest())
    validating = settings.validate_every > 0 and _can_validate(task)

    state = _first_state(task, folder, start)
    if int(state.step) < settings.steps:
        task.prepare_batches(state.variables)
    if is_chief():
        folder.save_record(experiment, task.data_digest())
    all_agree("recorded")  # before any host makes a folder for checkpoints
    state = train(task, state, folder.path, validating)
    if int(state.step) < settings.steps:
        say(f"Stopped and saved at step {int(state.step)}. The same command goes on from there.")
        return None
    return choice.best(folder) or Chosen(int(state.step), jax.device_get(devices.gather(state.variables)), "last")


def _can_validate(task: Task) -> bool:
    try:
        task.require("validation", held_out=False)
    except InputError as error:
        say(f"{error} The last step will be reported instead of the best.")
        return False
    return True


def _first_state(task: Task, folder: Workdir, start: Variables) -> State:
    experiment, split = task.experiment, task.experiment.train.shard_parameters
    if (saved := checkpoints.newest_state(folder.path, tidy=True)) is None:
        return placed_initial_state(experiment.model, experiment.seed, start, task.devices, split)
    if saved.step > experiment.train.steps:
        raise InputError(
            f"{folder.path} is at step {saved.step}, beyond train.steps. Use --mode=eval, or another --workdir."
        )
    choice.checked(saved.variables, experiment, folder)
    say(f"Resuming from step {saved.step} in {folder.path}")
    return task.devices.place(saved, split)
