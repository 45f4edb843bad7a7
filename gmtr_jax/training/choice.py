"""Which weights a run evaluates or exports, and whether they may take the export's place."""

import contextlib
from typing import NamedTuple

import jax
from flax.traverse_util import flatten_dict

from gmtr_jax.config.experiment import Experiment
from gmtr_jax.errors import InputError
from gmtr_jax.io.export import check_variables, holds_same_weights, read_description, read_export
from gmtr_jax.models.family import Variables
from gmtr_jax.training import checkpoints
from gmtr_jax.training.hosts import all_agree, is_chief
from gmtr_jax.training.step import placed_initial_state
from gmtr_jax.training.task import Task
from gmtr_jax.training.workdir import Workdir


class Chosen(NamedTuple):
    """The weights to evaluate or export."""

    step: int | None
    variables: Variables
    how: str


def reported(folder: Workdir, experiment: Experiment, step: int | None) -> Chosen:
    """The checkpoint of that step; by default the best on validation, or else the newest, or else the export."""
    if step is not None:
        places = (folder.path / name for name in ("checkpoints", "best"))
        found = {saved: place / str(saved) for place in places for saved in checkpoints.saved_steps(place)}
        if step not in found:
            raise InputError(f"{folder.path} has no checkpoint of step {step}, only of {sorted(found)}.")
        return Chosen(step, checkpoints.read(found[step])["variables"], "chosen")
    if validated := best(folder):
        return validated
    if state := checkpoints.newest_state(folder.path, tidy=False):
        return Chosen(int(state.step), state.variables, "last")
    export = read_export(folder.export, experiment.settings)
    return Chosen(export.step, export.variables, "export")


def best(folder: Workdir) -> Chosen | None:
    found = checkpoints.best_variables(folder.path)
    return None if found is None else Chosen(*found, "best on validation")


def untrained(task: Task, folder: Workdir, start: Variables, exporting: bool) -> Chosen:
    """The starting weights. They replace no trained model, and not its settings."""
    experiment = task.experiment
    step: int | None = 0
    if folder.has_checkpoint and not experiment.start_from:
        folder.refuse_other(experiment, None)
    state = placed_initial_state(experiment.model, experiment.seed, start, task.devices, split=False)
    variables, trained = jax.device_get(state.variables), folder.holds_trained_export()
    if exporting and trained:
        if not holds_same_weights(folder.export, variables):
            raise InputError(
                f"{folder.export} holds a trained model, which train.steps=0 would replace. Use another --workdir."
            )
        step = (read_description(folder.export) or {})["step"] or None
    all_agree("read")
    describes_other_weights = folder.has_checkpoint or trained or (folder.export.exists() and not exporting)
    if is_chief() and (folder.record is None or not describes_other_weights):
        folder.save_record(experiment, None)
    return Chosen(step, variables, "none")


def checked(variables: Variables, experiment: Experiment, folder: Workdir) -> Variables:
    """The settings say nothing of a user's own module, which may have changed since."""
    try:
        check_variables(experiment.model, flatten_dict(variables, sep="/"))
    except ValueError as error:
        raise InputError(f"The checkpoint in {folder.path} is of another model: {error}.") from None
    return variables


def refuse_to_lose_export(folder: Workdir, experiment: Experiment, chosen: Chosen) -> None:
    """The export may be of a checkpoint that has been deleted or damaged since."""
    description = read_description(folder.export)
    if description is None or not folder.holds_trained_export() or holds_same_weights(folder.export, chosen.variables):
        return
    with contextlib.suppress(InputError):
        if description["step"] and reported(folder, experiment, description["step"]):
            return
    raise InputError(
        f"{folder.export} may be the only copy of its model, and would be replaced with step {chosen.step}. "
        f"To do that, run `gmtr export` with --step={chosen.step}."
    )
