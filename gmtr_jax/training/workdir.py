"""A workdir belongs to one experiment: this records which, and refuses any other."""

import json

from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from gmtr_jax.errors import InputError
from gmtr_jax.training.logs import write_whole

FORMAT_VERSION = 1

# Settings that say where, how long or how fast, and so may change while a run goes on.
_FREE = (
    "data.root",
    "data.cache",
    "eval.",
    "model.dtype",
    "model.cudnn_attention",
    "train.steps",
    "train.log_every",
    "train.checkpoint_every",
)


def check_config(workdir: epath.Path, config: ConfigDict, only: str = "") -> None:
    """Refuses a config whose settings, or those that start with `only`, differ from the workdir's.

    Backbone settings that were left to the weights are taken from the workdir.
    """
    path = workdir / "config.json"
    if not path.exists():
        raise InputError(
            f"{workdir} has checkpoints but no config.json, so it is not a workdir of this library."
        )
    saved = json.loads(path.read_text())
    if saved.pop("format_version") > FORMAT_VERSION:
        raise InputError(f"{workdir} was written by a newer gmtr-jax. Please upgrade.")
    backbone = config.model.get("backbone", {})
    for key, value in saved["model"].get("backbone", {}).items():
        if key in backbone and backbone[key] is None:
            backbone[key] = tuple(value) if isinstance(value, list) else value

    old, new = flatten_dict(saved, sep="."), flatten_dict(json.loads(config.to_json()), sep=".")
    differences = [
        f"  {key}: {old[key]!r} there, {new[key]!r} now"
        for key in sorted(old.keys() & new.keys())
        if key.startswith(only) and not key.startswith(_FREE) and old[key] != new[key]
    ]
    if differences:
        lines = "\n".join(differences)
        raise InputError(f"{workdir} holds a run with other settings:\n{lines}\nChoose another --workdir.")


def save_config(workdir: epath.Path, config: ConfigDict) -> None:
    content = {"format_version": FORMAT_VERSION, **config.to_dict()}
    write_whole(workdir / "config.json", json.dumps(content, indent=2) + "\n")
