"""Reads a config from a file or by name, and applies `--config.KEY=VALUE` flags to its settings."""

import ast
import difflib
import inspect
import numbers
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from gmtr_jax.config.defaults import default_settings, setting_types
from gmtr_jax.config.fields import field_settings, field_types, from_settings
from gmtr_jax.errors import InputError, choose
from gmtr_jax.hardware import Runtime
from gmtr_jax.models.family import Settings
from gmtr_jax.models.registry import FAMILIES

Flags = Mapping[str, Any]  # by dotted key: a command line's text, or a value

_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", tuple: "numbers such as 1,2", str: "text"}


def load_config(source: str) -> tuple[str, ConfigDict]:
    """The name and the config of `path.py[:argument]`, or of a shipped config by its name."""
    file, _, argument = source.partition(":") if not Path(source).is_file() else (source, "", "")
    path = Path(file) if Path(file).is_file() else _shipped_path(file)
    if path.suffix != ".py":
        raise InputError(f"{path} is not a config: that is a Python file which defines get_config().")
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"{path} defines no get_config().")
    if argument and not inspect.signature(get_config).parameters:
        raise InputError(f"{path} takes no argument, but got {argument!r}.")
    config = get_config(argument) if argument else get_config()
    if not isinstance(config, ConfigDict) or "model" not in config:
        raise InputError(f"get_config() in {path} must return a config, such as gmtr_jax.config.matching(...) gives.")
    return "_".join([path.stem, *filter(None, argument.split(","))]), config.lock()


def settings_of(config: ConfigDict) -> dict[str, Any]:
    """All of a config by dotted keys. An unknown key is an error."""
    settings = flatten_dict(config.to_dict(), sep=".")
    name = settings.pop("model.name")
    for key in settings:
        _require_known(key, name)
    return default_settings(name) | settings


def with_flags(settings: Settings, flags: Flags) -> dict[str, Any]:
    name = settings["model.name"]
    if flags.get("model.name", name) != name:
        raise InputError("model.name cannot be changed by itself. Start from a config of that family.")
    changed, types = dict(settings), setting_types(name)
    for key, value in flags.items():
        _require_known(key, name)
        changed[key] = _parse(key, value, types[key])
    return changed


def runtime_of(flags: Flags) -> Runtime:
    """From flags that may only say how a model runs."""
    defaults, types = field_settings(Runtime(), "model"), field_types(Runtime, "model")
    changes = {key: _parse(key, value, choose("A loaded model's setting", key, types)) for key, value in flags.items()}
    return from_settings(Runtime, "model", defaults | changes)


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


def _require_known(key: str, family: str) -> None:
    known = default_settings(family)
    if key in known:
        return
    if owners := [name for name in FAMILIES if key in default_settings(name)]:
        raise InputError(f"{key} does not apply to a {family} model, only to: {', '.join(owners)}.")
    close = difflib.get_close_matches(key, known, 1)
    raise InputError(f"There is no setting {key}." + (f" Did you mean {close[0]}?" if close else ""))


def _shipped_path(name: str) -> Path:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # in a checkout
    paths = {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}
    if name.removesuffix(".py") not in paths:
        raise InputError(f"{name} is neither a file nor one of the shipped configs: {', '.join(paths)}.")
    return paths[name.removesuffix(".py")]


def _parse(key: str, value: Any, kind: type) -> Any:
    """A value from Python goes the same way as a flag's text, so both get the same checks."""
    if kind is object:
        if isinstance(value, str) and key.endswith(".module"):
            raise InputError(f"{key} is a Flax module, which only a config file or Python can give.")
        return value
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if kind is not tuple:
            return kind(text)
        items = tuple(ast.literal_eval(f"[{text.strip('()[] ')}]"))
        if not all(isinstance(item, numbers.Real) for item in items):
            raise ValueError
        return items
    except (KeyError, SyntaxError, ValueError):
        raise InputError(f"{key} must be {_EXPECTED[kind]}, not {value!r}.") from None
