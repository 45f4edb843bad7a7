"""From a config file, its flags, the workdir and any starting weights to the experiment that a run carries out."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from gmtr_jax.config.defaults import default_settings
from gmtr_jax.config.experiment import Experiment, ignored, model_of, model_settings, refuse_ignored, with_own_modules
from gmtr_jax.config.loading import Flags, load_config, settings_of, with_flags
from gmtr_jax.errors import InputError
from gmtr_jax.io.export import check_variables, read_export
from gmtr_jax.io.weights import load_backbone
from gmtr_jax.models.family import Family, Settings, Variables
from gmtr_jax.training.workdir import Record, Workdir, read_record

ConfigLike: TypeAlias = str | os.PathLike[str] | ConfigDict | None

_MEASURED = ("model.box_margins", "model.max_aspect")  # on the training data, so anew when an export is tuned


class Request(NamedTuple):
    """What the user asked for."""

    workdir: Workdir
    base: Settings  # of the config file, or else of the workdir
    flags: Flags
    from_file: bool


class Resolved(NamedTuple):
    experiment: Experiment
    start: Variables | None  # of the export that `model.start_from` names, where they are needed


def read_request(config: ConfigLike, workdir: str | os.PathLike[str] | None, flags: Flags) -> Request:
    """Without a config, the workdir's own settings count. A workdir's `config.json` serves as a config too."""
    if config is None:
        if workdir is None:
            raise InputError("Give a --config, or the --workdir of an earlier run.")
        folder = Workdir(workdir)
        if folder.record is None:
            raise InputError(f"{folder.path} holds no earlier run whose settings could be used. Give a --config.")
        return Request(folder, _on_this_machine(folder.record), flags, from_file=False)
    if isinstance(config, ConfigDict):
        if workdir is None:
            raise InputError("A config that has no name needs a workdir.")
        return Request(Workdir(workdir), settings_of(config), flags, from_file=True)
    path = Path(config).expanduser()
    if path.suffix.lower() == ".json" and path.is_file():
        base = _on_this_machine(read_record(epath.Path(path)))
        return Request(Workdir(workdir or path.parent), base, flags, from_file=False)
    name, loaded = load_config(os.fspath(config))
    return Request(Workdir(workdir or f"runs/{name}"), settings_of(loaded), flags, from_file=True)


def resolve(request: Request, mode: str) -> Resolved:
    """The experiment, but for the settings that are left to the backbone's weights and to the data."""
    workdir, base, flags, start = request.workdir, request.base, dict(request.flags), None
    modules = {**base, **flags}
    asked = with_flags(base, _known(flags, base))
    steps, source = asked["train.steps"], asked["model.start_from"]
    # A run of no steps is about the starting weights, whatever the workdir has trained since.
    record = workdir.record if steps and (workdir.has_checkpoint or mode == "eval") else None

    if record is not None and (source or mode == "export"):  # the export that it started from may be gone
        base = _with_model(base, model_of(with_own_modules(record.settings, modules, workdir.path)))
        if mode == "export":
            base["model.start_from"] = record.settings["model.start_from"]
    elif source:
        export, training = read_export(source, modules), mode == "train" and steps > 0
        _refuse_unsuited(export.model, asked, training)
        base, start = _with_model(base, export.model), export.variables
        base |= {key: None for key in _MEASURED if key in base and training}
    if source:
        flags.pop("model.backbone.weights", None)  # the export has its own

    base = with_own_modules(base, modules, workdir.path)
    settings = with_flags(base, flags)
    chosen_by_file = ignored(base) if request.from_file and base == request.base else {}
    refuse_ignored(settings, {*flags, *chosen_by_file})
    if record is not None:  # what was left open has been settled there
        settings |= {key: record.settings.get(key) for key, value in settings.items() if value is None}
    experiment = Experiment.of(with_own_modules(settings, modules, workdir.path))
    if start is not None:
        try:
            check_variables(experiment.model, flatten_dict(start, sep="/"))
        except ValueError as error:
            raise InputError(f"The model's flags do not fit the export {source}: {error}.") from None
    return Resolved(experiment, start)


def with_weights(resolved: Resolved) -> tuple[Experiment, Variables]:
    """The experiment, and the weights that it starts from: an export's, a pretrained backbone's, or none."""
    if resolved.start is not None:
        return resolved.experiment, resolved.start
    model, pretrained = resolved.experiment.model.with_pretrained(load_backbone)
    return dataclasses.replace(resolved.experiment, model=model), pretrained


def without_workdir(config: str, flags: Flags) -> Experiment:
    """A config as it stands, for timings. The backbone's sizes may still be left to its weights."""
    base = settings_of(load_config(config)[1])
    settings = with_flags(base, flags)
    refuse_ignored(settings, {*flags, *ignored(base)})
    if source := settings["model.start_from"]:
        settings = _with_model(settings, read_export(source, settings).model)
    return Experiment.of(settings)


def _on_this_machine(record: Record) -> Settings:
    """A workdir may have been copied from a machine that keeps its data and its cache elsewhere."""
    settings, defaults = dict(record.settings), default_settings(record.settings["model.name"])
    for key in "data.root", "data.cache":
        if not Path(settings[key]).expanduser().exists():
            settings[key] = defaults[key]
    return settings


def _with_model(settings: Settings, model: Family) -> dict[str, Any]:
    """Another model's settings, with those of the other sections that its family has too."""
    own = model_settings(model)
    defaults = default_settings(own["model.name"])
    return defaults | _known(settings, defaults) | own


def _known(given: Flags, settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key in settings}


def _refuse_unsuited(exported: Family, settings: Settings, training: bool) -> None:
    source, model = settings["model.start_from"], model_of(settings)
    if exported.PROBLEM != model.PROBLEM:
        raise InputError(f"{source} holds a model for {exported.PROBLEM}, but this config is for {model.PROBLEM}.")
    if training and exported.recipe() != model.recipe():
        raise InputError(
            f"{source} holds {exported.recipe()}, but this config's rates and data are for {model.recipe()}. "
            "Use a config of the kind that trained the export."
        )
