"""Every setting, with its default. A config file starts from one of these and changes a few."""

import os

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def cache_folder() -> str:
    """Where prepared data and compiled programs are kept. It can be deleted between runs."""
    return os.environ.get("GMTR_CACHE_DIR") or "~/.cache/gmtr_jax"


def _common(data: str) -> ConfigDict:
    return ConfigDict(
        {
            "seed": 0,
            "data": {
                "name": data,
                "root": os.environ.get("GMTR_DATA_DIR") or "./data",
                "cache": cache_folder(),
                "images": 2048,  # the size of the generated set
                "blank": False,  # grey images: the control that shows what geometry alone achieves
                "min_points": 1,  # pairs that share fewer points are left out, and counted
            },
            "model": {
                "dtype": "auto",  # of the large products: bfloat16 on a GPU or TPU, float32 on a CPU
            },
            "train": {
                "steps": 1000,
                "batch_size": 8,  # pairs a step, over all devices
                "rate": 1e-3,
                "backbone_rate": 1e-5,
                "halve_after": (),  # steps after which both rates are halved
                "log_every": 10,
                "checkpoint_every": 500,
                "validate_every": 0,  # if set, the checkpoint that is best on the validation split is reported
            },
            "eval": {
                "split": "test",
                "protocol": "all",  # or "sampled": `pairs_per_class` seeded pairs, as in the GMTR paper
                "pairs_per_class": 1000,
            },
        }
    )


def matching(data: str) -> ConfigDict:
    """GMTR as the paper trains it, on the named data set."""
    config = _common(data)
    config.data.min_points = 3
    config.train.loss = "permutation"  # or "entropy_permutation"
    config.model.name = "matcher"
    config.model.image_size = 224
    config.model.as_released = False  # three accidents of the authors' code; see docs/paper-and-code.md
    config.model.cudnn_attention = True  # where the GPU supports it
    config.model.backbone = ConfigDict(
        {
            "name": "querytrans",
            "weights": "google/vit-base-patch16-224",  # a Hugging Face name, a path, or "" for random weights
            # What is left as None comes from the weights, or without weights from ViT-B/16.
            **{key: placeholder(int) for key in ("width", "depth", "heads", "patch_size")},
            "epsilon": placeholder(float),
            "layer_scale": placeholder(bool),
            "mean": placeholder(tuple),
            "std": placeholder(tuple),
        }
    )
    return config.lock()
