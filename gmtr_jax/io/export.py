"""The export format: a folder with the weights, the model's settings and a StableHLO program."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from gmtr_jax import config
from gmtr_jax.errors import InputError, choose
from gmtr_jax.files import write_whole
from gmtr_jax.io.stablehlo import serialise
from gmtr_jax.models import RUNTIME_SETTINGS, Variables, preprocessing, random_variables

FORMAT_VERSION = 1
_DEFAULTS = {
    "matcher": config.matching,
    "chm": config.chm,
    "fixed_hough": config.fixed_hough,
    "qap": lambda _: config.qap(),
}


def model_section(settings: Mapping[str, Any]) -> ConfigDict:
    """Saved model settings as a config section. An unknown key is an error."""
    model = choose("The model's name", settings["name"], _DEFAULTS)("").model
    flat = {key: tuple(x) if isinstance(x, list) else x for key, x in flatten_dict(dict(settings), sep=".").items()}
    model.update_from_flattened_dict({key: value for key, value in flat.items() if key not in RUNTIME_SETTINGS})
    return model


def write_export(folder: epath.PathLike, model: ConfigDict, variables: Variables) -> None:
    """Writes `config.json` last, with a digest of the weights, so an interrupted export cannot load."""
    folder, settings = epath.Path(folder), json.loads(model.to_json())
    for key in "start_from", *RUNTIME_SETTINGS:
        del settings[key]
    if "backbone" in settings:
        settings["backbone"]["weights"] = ""  # they are in this folder now, and a local path is nobody's business
    # safetensors silently scrambles arrays that are not contiguous.
    tensors = {name: np.asarray(x, order="C") for name, x in flatten_dict(variables, sep="/").items()}
    weights = safetensors.numpy.save(tensors)
    content = {
        "format_version": FORMAT_VERSION,
        "model": settings,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
    }

    if (folder / "config.json").exists() and b"weights_sha256" not in (folder / "config.json").read_bytes():
        raise InputError(f"{folder} holds a config.json that is not an export's. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if "backbone" in settings:
        content["preprocessing"] = dataclasses.asdict(preprocessing(model))
        write_whole(folder / "model.stablehlo", serialise(model_section(settings), tensors))
    write_whole(folder / "model.safetensors", weights)
    write_whole(folder / "config.json", json.dumps(content, indent=2) + "\n")


def read_export(folder: str | os.PathLike[str]) -> tuple[ConfigDict, Variables]:
    """An export's model settings and variables. Anything missing, surplus or misshapen is an error."""
    path = epath.Path(folder).expanduser()
    if (path / "export" / "config.json").exists():  # a workdir
        path /= "export"
    if not all((path / name).exists() for name in ("config.json", "model.safetensors")):
        raise InputError(f"{folder} is not an export: that is a folder with config.json and model.safetensors.")
    try:
        content = json.loads((path / "config.json").read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"its format is {content['format_version']}, and needs a newer gmtr-jax")
        model, weights = model_section(content["model"]), (path / "model.safetensors").read_bytes()
        tensors = safetensors.numpy.load(weights)
        check_variables(model, tensors)
        if hashlib.sha256(weights).hexdigest() != content["weights_sha256"]:
            raise ValueError("model.safetensors is damaged, or belongs to another export")
        if "backbone" in model and content["preprocessing"] != dataclasses.asdict(preprocessing(model)):
            raise ValueError("its preprocessing is not its model's")
    except (AttributeError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        cause = f"config.json has a missing or unknown key: {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Cannot load the export {path}: {cause}.") from error
    return model, unflatten_dict(tensors, sep="/")


def check_variables(model: ConfigDict, tensors: Mapping[str, np.ndarray]) -> None:
    """Raises ValueError unless the tensors are exactly the model's."""
    wanted = flatten_dict(jax.eval_shape(functools.partial(random_variables, model), jax.random.key(0)), sep="/")
    for name in sorted(wanted.keys() | tensors.keys()):
        found, needed = (f"{x[name].dtype}{list(x[name].shape)}" if name in x else "nothing" for x in (tensors, wanted))
        if found != needed:
            raise ValueError(f"for {name} it has {found}, and the model needs {needed}")
