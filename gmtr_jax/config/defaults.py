"""Every setting, with its default. A config file starts from one of these functions and changes a few."""

import os
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from gmtr_jax.compilation import cache_folder


def _common(**sections: dict[str, Any]) -> ConfigDict:
    config = ConfigDict(
        {
            "seed": 0,
            "data": {
                "root": os.environ.get("GMTR_DATA_DIR") or "./data",
                "cache": cache_folder(),
                "train_split": "train",
            },
            "model": {
                "start_from": "",  # an export, whose model settings and weights replace those here
                "dtype": "auto",  # of the large products: bfloat16 on a GPU or TPU, float32 on a CPU
                "cudnn_attention": True,  # where the GPU supports it
                "remat": False,  # recompute backbone blocks in the backward pass: less memory, more time
            },
            "train": {
                "steps": 1000,
                "batch_size": 8,  # over all devices and microbatches
                "microbatches": 1,  # accumulate the gradient over this many parts of the batch
                "shard_parameters": False,  # split parameters and Adam's moments over the devices
                "rate": 1e-3,
                "backbone_rate": 1e-5,
                "halve_after": (),  # steps after which both rates are halved
                "log_every": 10,
                "checkpoint_every": 500,
                "keep_checkpoints": 2,
                "validate_every": 0,  # if set, the checkpoint that is best on the validation split is reported
            },
            "eval": {"split": "test"},
        }
    )
    config.update(sections)
    return config


def _on_images(data: str, backbone: str, weights: str, **sections: dict[str, Any]) -> ConfigDict:
    config = _common(
        data={
            "name": data,
            "test_name": "",  # evaluate on another data set than the one trained on
            "shared": "",  # a folder or bucket through which hosts without the original files get prepared data
            "annotations": "",  # "custom" data: a CSV or COCO file
            "image_folder": "",  # "custom" data: where the images are, if not beside that file
            "images": 2048,  # "generated" data: how many
            "turn": 360,  # "generated" data: the range of the objects' rotation, in degrees
            "blank": False,  # grey images: the control that shows what geometry alone achieves
            "min_points": 1,  # pairs that share fewer points are left out, and counted
        },
        model={
            "backbone": {
                "name": backbone,
                "weights": weights,  # a Hugging Face name, a path, or "" for random weights
                # Each backbone uses some of these. Left as None, they come from the weights, or without
                # weights from the paper's size of that backbone.
                **{key: placeholder(int) for key in ("width", "depth", "heads", "patch_size", "stages")},
                **{key: placeholder(tuple) for key in ("blocks", "mean", "std")},
                **{key: placeholder(bool) for key in ("layer_scale", "bottleneck")},
                "epsilon": placeholder(float),
            }
        },
        train={
            "balance_classes": True,  # draw a class and then a pair, rather than any pair
            "group_size": 4,  # with an adapter, a batch row is this many images of a class, with all their pairs
            "views": 0,  # with an adapter, augmented copies of each image, as far as their maps fit in memory
        },
        eval={"protocol": "all", "pairs_per_class": 1000},  # "sampled": that many seeded pairs a class
    )
    config.update(sections)
    return config


def matching(data: str) -> ConfigDict:
    """GMTR as the paper trains it, on the named data set."""
    model = {
        "name": "matcher",
        "image_size": 224,
        "as_released": False,  # three accidents of the authors' code; see docs/paper-and-code.md
        "bilinear": True,  # QueryTrans: sample the grid tokens beside the key token
        "filter": True,  # QueryTrans: a key token attends only to the cells under its patch
        "earlier_map": True,  # other backbones: sample an earlier feature map beside the last
        "refinement": True,  # the spline layers, which the paper calls positional encoding
        "solver": "transformer",  # or "gnn", "discrete", "none", "alignment", "partial", "landmarks"
        "geometry_weight": 0.45,  # "alignment" only: against the cosine of the features
        "landmarks": 512,  # "landmarks" only: room for this many keypoint names, counted class by class
        "adapter": 0,  # if set, the backbone is frozen, and an adapter of this width is trained on its last map
        "ensemble": 1,  # how many such adapters, whose scores are averaged
    }
    train = {"loss": "permutation"}  # or "entropy_permutation", or "hamming" for the discrete solver
    config = _on_images(data, "querytrans", "google/vit-base-patch16-224", model=model, train=train)
    config.data.min_points = 3
    config.data.unfiltered = False  # keep the points that only one image has, and report F1
    config.data.outliers = 0  # random points to add to each image
    return config.lock()


def training_free_matching(data: str) -> ConfigDict:
    """What `gmtr_jax.match` uses without a model."""
    config = matching(data)
    config.model.update(earlier_map=False, refinement=False, solver="alignment")
    config.model.backbone.update(name="vit", weights="facebook/dinov2-small")
    config.train.steps = 0
    return config


def _transfer(data: str, backbone: str, weights: str, model: dict[str, Any]) -> ConfigDict:
    pck = {
        "alpha": 0.1,
        "threshold": "",  # "box", "image", "extent" or "authors_extent"; by default the data set's usual one
    }
    return _on_images(data, backbone, weights, model=model, eval=pck).lock()


def chm(data: str) -> ConfigDict:
    """CHMNet as the paper trains it, on the named data set."""
    model = {
        "name": "chm",
        "image_size": 240,
        "share_backbone": False,  # one backbone for both images, rather than a copy for each
        "voting": "convolutional",  # or the baselines "global" and "none"
        "kernel": "psi",  # or "iso", "full"
        "kernel_size": 5,
        "channels": 1,  # between the 6-D and the 4-D layer
    }
    config = _transfer(data, "resnet", "timm/resnet101.tv_in1k", model)
    config.model.backbone.stages = 3
    config.train.update(batch_size=20, balance_classes=False)
    return config


def fixed_hough(data: str) -> ConfigDict:
    """What `gmtr_jax.transfer` uses without a model."""
    model = {
        "name": "fixed_hough",
        "image_size": 448,
        "adapter": 0,  # as in `matching`. The next three apply only with one.
        "ensemble": 1,
        "vote_weight": 2.0,  # of the Hough votes, against the descriptors' own scores
        "window": 3,  # the soft-argmax takes in this many cells around the best
    }
    config = _transfer(data, "vit", "facebook/dinov2-small", model)
    config.train.steps = 0
    return config


def adapted(config: ConfigDict, steps: int) -> ConfigDict:
    """A training-free model's config, changed to train an adapter. That is all of the backbone that learns."""
    config.model.adapter = 64
    config.train.update(steps=steps, batch_size=2, rate=4e-3, backbone_rate=4e-3, log_every=50, checkpoint_every=1000)
    config.train.update(views=4, validate_every=steps // 4 if config.data.name == "custom" else 0)
    config.train.halve_after = tuple(round(steps * share) for share in (0.4, 0.65, 0.8, 0.9))
    return config


def qap() -> ConfigDict:
    """The graph transformer on bare quadratic assignment problems."""
    return _common(
        data={"largest": 32},  # generated problems have from half this size to this size
        model={"name": "qap"},
        train={"steps": 500, "rate": 3e-3, "halve_after": (300, 400)},
        eval={"largest": 100, "seconds": 1.0},  # QAPLIB instances up to this size, and the search on each
    ).lock()
