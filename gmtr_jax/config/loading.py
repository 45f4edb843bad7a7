"""Reads a config from a file or by name, and applies `--config.KEY=VALUE` flags."""

import ast
import difflib
import inspect
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from gmtr_jax.errors import InputError

_AT_LEAST = {
    "seed": 0,
    "data.min_points": 1,
    "data.largest": 4,
    "data.turn": 0,
    "data.outliers": 0,
    "model.adapter": 0,
    "model.ensemble": 1,
    "model.landmarks": 1,
    "model.vote_weight": 0,
    "model.window": 0,
    "train.group_size": 2,
    "train.views": 0,
    "model.image_size": 1,
    "train.steps": 0,
    "train.batch_size": 1,
    "train.microbatches": 1,
    "train.keep_checkpoints": 1,
    "train.rate": 0,
    "train.backbone_rate": 0,
    "train.log_every": 1,
    "train.checkpoint_every": 1,
    "train.validate_every": 0,
    "eval.alpha": 0,
    "eval.seconds": 0,
    "eval.pairs_per_class": 1,
}


def load_config(source: str, overrides: Mapping[str, str] | None = None) -> tuple[str, ConfigDict]:
    """The name and the settings of `path.py[:argument]`, or of a shipped config by its name."""
    file, _, argument = source.partition(":") if not Path(source).is_file() else (source, "", "")
    path = Path(file) if Path(file).is_file() else _shipped_path(file)
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"{path} defines no get_config().")
    if argument and not inspect.signature(get_config).parameters:
        raise InputError(f"{path} takes no argument, but got {argument!r}.")
    config = get_config(argument) if argument else get_config()

    known = flatten(config)
    for key, text in (overrides or {}).items():
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            raise InputError(f"There is no setting {key}." + (f" Did you mean {close[0]}?" if close else ""))
        section, _, name = key.rpartition(".")
        parent = config[section] if section else config
        parent[name] = _parse(key, text, parent.get_type(name))
    for key, value in flatten(config).items():
        if key in _AT_LEAST and not _AT_LEAST[key] <= value < 2**31:
            raise InputError(f"{key} must be at least {_AT_LEAST[key]} and below 2^31, not {value}.")
    return "_".join([path.stem, *filter(None, argument.split(","))]), config.lock()


def flatten(config: ConfigDict) -> dict[str, Any]:
    """All settings by their dotted keys."""
    return flatten_dict(config.to_dict(), sep=".")


def shipped(name: str, argument: str = "") -> ConfigDict:
    """A shipped config, for another to build on."""
    return load_config(f"{_shipped_path(name)}:{argument}")[1]


def choices(argument: str, *options: Collection[str]) -> list[str]:
    """The comma-separated words of a config's argument: one from each set of options, in any order."""
    words = argument.lower().replace(" ", "").split(",")
    found = [word for allowed in options for word in words if word in allowed]
    if len(words) != len(options) or any(len({*words} & {*allowed}) != 1 for allowed in options):
        expected = ",".join("{" + "|".join(allowed) + "}" for allowed in options)
        raise InputError(f"Write this config's name, a colon and {expected}; got {argument!r}.")
    return found


def _shipped_path(name: str) -> Path:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # in a checkout
    paths = {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}
    if name.removesuffix(".py") not in paths:
        raise InputError(f"{name} is neither a file nor one of the shipped configs: {', '.join(paths)}.")
    return paths[name.removesuffix(".py")]


def _parse(key: str, text: str, kind: type) -> Any:
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if kind is tuple:
            items = ast.literal_eval(f"[{text.strip('()[] ')}]")
            return tuple(item + 0 for item in items)  # numbers only
        return kind(text)
    except (KeyError, SyntaxError, TypeError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number", tuple: "numbers such as 1,2"}
        raise InputError(f"{key} must be {expected[kind]}, not {text!r}.") from None
