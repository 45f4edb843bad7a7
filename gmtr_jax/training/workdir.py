"""A workdir belongs to one experiment and to one run at a time. This refuses any other."""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from gmtr_jax.errors import InputError
from gmtr_jax.files import write_whole
from gmtr_jax.io.export import model_section
from gmtr_jax.models import RUNTIME_SETTINGS

FORMAT_VERSION = 1
LEASE_SECONDS = 10.0

# Settings that say where, how long or how fast, and so may change while a run goes on.
_FREE = (
    *(f"data.{key}" for key in ("root", "cache", "shared", "annotations", "image_folder", "test_name")),
    *(f"model.{key}" for key in RUNTIME_SETTINGS),
    *(f"train.{key}" for key in ("steps", "log_every", "checkpoint_every", "keep_checkpoints")),
    *("train.microbatches", "train.shard_parameters", "eval."),
)
_ADDED = {"train.views": 0}  # what a workdir without this setting was trained with


def saved_config(workdir: epath.Path) -> dict[str, Any]:
    """Model settings that were added since it was saved are filled in, as for an export."""
    try:
        saved = json.loads((workdir / "config.json").read_text())
        if (version := saved.pop("format_version")) <= FORMAT_VERSION:
            saved["model"] = json.loads(model_section(saved["model"]).to_json())
    except (AttributeError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{workdir} has checkpoints, but no config.json that this gmtr-jax can read: {error}"
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(f"{workdir} was written by a newer gmtr-jax. Please upgrade.")
    return saved


def check_config(workdir: epath.Path, config: ConfigDict, identity: str | None) -> None:
    """Refuses other settings or data than the workdir's. Without the data's `identity`, only the model counts.

    Backbone settings that were left to the weights are taken from the workdir.
    """
    saved, backbone = saved_config(workdir), config.model.get("backbone", {})
    for key, value in saved["model"].get("backbone", {}).items():
        if key in backbone and backbone[key] is None:
            backbone[key] = tuple(value) if isinstance(value, list) else value

    old, new = _ADDED | flatten_dict(saved, sep="."), flatten_dict(_content(config, identity), sep=".")
    differences = [
        f"  {key}: {old[key]!r} there, {new[key]!r} now"
        for key in sorted(old.keys() & new.keys())
        if (identity or key.startswith("model.")) and not key.startswith(_FREE) and old[key] != new[key]
    ]
    if differences:
        lines = "\n".join(differences)
        raise InputError(
            f"{workdir} holds a run with other settings or data:\n{lines}\nMatch them, or use another --workdir."
        )


def save_config(workdir: epath.Path, config: ConfigDict, identity: str) -> None:
    content = {"format_version": FORMAT_VERSION, **_content(config, identity)}
    write_whole(workdir / "config.json", json.dumps(content, indent=2) + "\n")


def _content(config: ConfigDict, identity: str | None) -> dict[str, Any]:
    return {**json.loads(config.to_json()), "data_digest": identity}


@contextlib.contextmanager
def exclusive(workdir: epath.Path) -> Iterator[None]:
    """Holds the workdir for the block. A run that dies, however it does, lets go."""
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        with lease(workdir / ".lease") if "://" in str(workdir) else filelock.FileLock(workdir / ".lock", timeout=0):
            yield
    except filelock.Timeout:
        raise InputError(f"{workdir} is in use by another run. Stop it, or choose another --workdir.") from None


@contextlib.contextmanager
def lease(path: epath.Path) -> Iterator[None]:
    """A lock for buckets, which have none: a file that its holder keeps rewriting."""

    def content() -> str:
        return path.read_text() if path.exists() else ""

    if before := content():
        time.sleep(3 * LEASE_SECONDS)
        if content() not in (before, ""):
            raise filelock.Timeout(str(path))
    write_whole(path, mine := uuid.uuid4().hex)
    time.sleep(LEASE_SECONDS / 5)  # of two runs that start together, the later write wins
    if content() != mine:
        raise filelock.Timeout(str(path))

    def renew() -> None:
        while not done.wait(LEASE_SECONDS):
            with contextlib.suppress(OSError):  # one missed renewal is harmless
                write_whole(path, uuid.uuid4().hex)

    done, thread = threading.Event(), threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)
