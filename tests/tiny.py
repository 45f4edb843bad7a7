"""Shipped configs, shrunk until a run takes seconds, and what their workdirs hold."""

import json

import jax
import numpy as np
from etils import epath

from gmtr_jax.config.loading import load_config
from gmtr_jax.training import checkpoints

_COMMON = {
    "data.images": 128,
    "train.steps": 4,
    "train.batch_size": 4,
    "train.log_every": 1,
    "train.checkpoint_every": 2,
}
SETTINGS = {
    "quickstart": _COMMON | {"model.image_size": 16, "model.backbone.width": 8, "model.backbone.depth": 1},
    "chm_quickstart": _COMMON
    | {"model.image_size": 32, "model.backbone.width": 4, "model.share_backbone": False, "model.kernel_size": 3},
    **{
        name: _COMMON
        | {"data.name": "generated", "model.image_size": 32, "model.adapter": 16, "train.steps": 60}
        | {
            f"model.backbone.{key}": x
            for key, x in {"weights": "", "width": 32, "depth": 1, "heads": 1, "patch_size": 4}.items()
        }
        | {"train.checkpoint_every": 30, "train.log_every": 20, **changes}
        for name, changes in {
            "partial_best": {"data.outliers": 3},
            "transfer_best": {
                "data.train_split": "train",
                "data.test_name": "",
                "train.microbatches": 2,
                "model.ensemble": 2,
            },
        }.items()
    },
    "qaplib": {"data.largest": 8, "train.steps": 4, "train.batch_size": 4, "eval.seconds": 0.05},
}


def tiny(name="quickstart", changes=()):
    return load_config(name, {key: str(value) for key, value in (SETTINGS[name] | dict(changes)).items()})[1]


def tiny_flags(name="quickstart", changes=()):
    return [f"--config={name}", *(f"--config.{key}={value}" for key, value in (SETTINGS[name] | dict(changes)).items())]


def logged(workdir, key="loss"):
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[key] for row in rows if key in row}


def saved(workdir, step):
    return checkpoints.read(epath.Path(workdir) / "checkpoints" / str(step))


def assert_identical(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)
