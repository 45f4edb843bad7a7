"""Shipped configs, shrunk until a run takes seconds, and what their workdirs hold."""

import json

import jax
import numpy as np
from etils import epath

from gmtr_jax.training import checkpoints
from gmtr_jax.training.experiment import run
from gmtr_jax.training.resolve import without_workdir

_COMMON = {
    "data.images": 128,
    "train.steps": 4,
    "train.batch_size": 4,
    "train.log_every": 1,
    "train.checkpoint_every": 2,
}
_FROZEN = _COMMON | {
    "data.name": "generated",
    "model.image_size": 32,
    **{
        f"model.backbone.{key}": value
        for key, value in {"weights": "", "width": 32, "depth": 1, "heads": 1, "patch_size": 4}.items()
    },
}
_ADAPTED = _FROZEN | {"model.adapter": 16, "train.steps": 60, "train.checkpoint_every": 30, "train.log_every": 20}
SETTINGS = {
    "quickstart": _COMMON | {"model.image_size": 16, "model.backbone.width": 8, "model.backbone.depth": 1},
    "chm_quickstart": _COMMON
    | {"model.image_size": 32, "model.backbone.width": 4, "model.share_backbone": False, "model.kernel_size": 3},
    "default_match": _FROZEN | {"train.steps": 0},
    "default_transfer": _FROZEN | {"train.steps": 0},
    "match_best": _ADAPTED | {"model.ensemble": 2, "train.views": 1},
    "partial_best": _ADAPTED | {"data.outliers": 3, "train.views": 1},
    "transfer_best": _ADAPTED
    | {
        "data.train_split": "train",
        "data.test_name": "",
        "train.microbatches": 2,
        "model.ensemble": 2,
        "train.views": 1,
    },
    "qaplib": {"data.largest": 8, "train.steps": 4, "train.batch_size": 4, "eval.seconds": 0.05},
}


def tiny(name="quickstart", changes=()):
    """The resolved experiment."""
    return without_workdir(name, SETTINGS[name] | dict(changes))


def tiny_run(workdir, name="quickstart", changes=(), mode="train", step=None):
    """The content of `results.json`, or None."""
    return run(name, workdir, mode, step, SETTINGS[name] | dict(changes)).results


def tiny_flags(name="quickstart", changes=()):
    return [f"--config={name}", *(f"--config.{key}={value}" for key, value in (SETTINGS[name] | dict(changes)).items())]


def logged(workdir, key="loss"):
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[key] for row in rows if key in row}


def results(workdir):
    return json.loads((workdir / "results.json").read_text())


def saved(workdir, step):
    return checkpoints.read(epath.Path(workdir) / "checkpoints" / str(step))


def assert_identical(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)
