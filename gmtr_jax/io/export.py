"""The export format: a folder with the weights, the model's settings and a StableHLO program."""

import dataclasses
import hashlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from gmtr_jax.config.experiment import model_of, model_settings, with_own_modules
from gmtr_jax.config.fields import from_json, to_json
from gmtr_jax.errors import InputError
from gmtr_jax.files import write_whole
from gmtr_jax.io.migration import FORMAT_VERSION, current_export
from gmtr_jax.io.stablehlo import serialise
from gmtr_jax.models.family import Family, Variables
from gmtr_jax.models.problems import ImageFamily
from gmtr_jax.models.registry import family_named

CONFIG, WEIGHTS, PROGRAM = "config.json", "model.safetensors", "model.stablehlo"


class Export(NamedTuple):
    model: Family
    variables: Variables
    step: int | None  # how many steps its workdir had trained; None if it came from elsewhere
    copied: bool = False  # whether its weights are another export's, as they were


def write_export(folder: epath.PathLike, export: Export) -> None:
    """Writes `config.json` last, with a digest of the weights, so an interrupted export cannot load."""
    folder, model = epath.Path(folder), export.model
    if (folder / CONFIG).exists() and read_description(folder) is None:
        raise InputError(f"{folder} holds a config.json that is not an export's. Move it, or choose another folder.")
    tensors = _tensors(export.variables)
    weights = safetensors.numpy.save(tensors)
    settings = model_settings(model)
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "step": export.step, "copied": export.copied}

    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, ImageFamily):
        settings["model.backbone.weights"] = ""  # they are in this folder now, and a local path is nobody's business
        content["preprocessing"] = dataclasses.asdict(model.preprocessing)
        _write_program(folder / PROGRAM, model, tensors)
    write_whole(folder / WEIGHTS, weights)
    content |= {**to_json(settings), "weights_sha256": hashlib.sha256(weights).hexdigest()}
    write_whole(folder / CONFIG, json.dumps(content, indent=2) + "\n")


def _write_program(path: epath.Path, model: ImageFamily, tensors: Mapping[str, np.ndarray]) -> None:
    try:
        program = serialise(model, tensors)
    except Exception as error:
        if not any(isinstance(value, nn.Module) for value in model_settings(model).values()):
            raise
        # A user's module need not take a symbolic batch size, and its weights must not be lost for that.
        print(f"The export has no {PROGRAM}, since jax.export refused your module: {error}", file=sys.stderr)
        path.unlink(missing_ok=True)
    else:
        write_whole(path, program)


def read_export(folder: str | os.PathLike[str], modules: Mapping[str, Any] | None = None) -> Export:
    """Anything missing, surplus or misshapen is an error. `modules` are the user's own, by their settings' keys."""
    path = find_export(folder)
    try:
        content = current_export(json.loads((path / CONFIG).read_bytes()))
        settings = from_json({"model": content["model"]})
        defaults = model_settings(family_named(settings["model.name"])())
        if unknown := sorted(settings.keys() - defaults.keys()):
            raise KeyError(unknown[0])
        model = model_of(with_own_modules(defaults | settings, modules or {}, "it"))
        weights = (path / WEIGHTS).read_bytes()
        tensors = safetensors.numpy.load(weights)
        check_variables(model, tensors)
        if hashlib.sha256(weights).hexdigest() != content["weights_sha256"]:
            raise ValueError("model.safetensors is damaged, or belongs to another export")
        preprocessing = dataclasses.asdict(model.preprocessing) if isinstance(model, ImageFamily) else {}
        if from_json(content.get("preprocessing", {})) != preprocessing:
            raise ValueError("its preprocessing is not its model's")
        return Export(model, unflatten_dict(tensors, sep="/"), content["step"])
    except (AttributeError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        cause = f"config.json has a missing or unknown key: {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"Cannot load the export {path}: {cause.rstrip('.')}.") from error


def find_export(folder: str | os.PathLike[str]) -> epath.Path:
    """The folder itself, or a workdir's `export`."""
    path = epath.Path(folder).expanduser()
    for candidate in path, path / "export":
        if (candidate / CONFIG).exists() and (candidate / WEIGHTS).exists():
            return candidate
    raise InputError(f"{folder} is not an export: that is a folder with config.json and model.safetensors.")


def read_description(folder: epath.Path) -> dict[str, Any] | None:
    """The `config.json` of an export, without its weights; None if the folder has no such file."""
    try:
        content = current_export(json.loads((folder / CONFIG).read_bytes()))
        return content if {"weights_sha256", "step"} <= content.keys() else None
    except (AttributeError, FileNotFoundError, KeyError, NotADirectoryError, TypeError, ValueError):
        return None


def holds_same_weights(folder: epath.Path, variables: Variables) -> bool:
    digest = hashlib.sha256(safetensors.numpy.save(_tensors(variables))).hexdigest()
    return (read_description(folder) or {}).get("weights_sha256") == digest


def refuse_to_replace(folder: epath.PathLike, variables: Variables) -> None:
    """Raises `InputError` if an export of these variables would take the place of other files."""
    folder = epath.Path(folder)
    taken = [name for name in (CONFIG, WEIGHTS, PROGRAM) if (folder / name).exists()]
    if taken and not holds_same_weights(folder, variables):
        raise InputError(f"{folder} already holds {' and '.join(taken)}, which would be lost. Choose another folder.")


def check_variables(model: Family, tensors: Mapping[str, Any]) -> None:
    """Raises ValueError unless the tensors are exactly the model's."""
    wanted = flatten_dict(jax.eval_shape(model.init, jax.random.key(0)), sep="/")
    for name in sorted(wanted.keys() | tensors.keys()):
        found, needed = (f"{x[name].dtype}{list(x[name].shape)}" if name in x else "nothing" for x in (tensors, wanted))
        if found != needed:
            raise ValueError(f"for {name} it has {found}, and the model needs {needed}")


def _tensors(variables: Variables) -> dict[str, np.ndarray]:
    # safetensors silently scrambles arrays that are not contiguous.
    return {name: np.asarray(x, order="C") for name, x in flatten_dict(variables, sep="/").items()}
