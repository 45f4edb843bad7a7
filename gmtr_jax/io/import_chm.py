"""Turns a checkpoint of CHMNet's authors into an export."""

import dataclasses
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from gmtr_jax.backbones.base import IMAGENET_MEAN, IMAGENET_STD, Compute
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.errors import InputError
from gmtr_jax.hough.correlation import SCALES
from gmtr_jax.io.export import Export, check_variables, refuse_to_replace, write_export
from gmtr_jax.io.weights import read_weights
from gmtr_jax.models.chmnet import CHMNetFamily

_KINDS = {55: "psi", 15: "iso", 625: "full"}  # by the number of parameters in the 4-D kernel


def import_chm(file: str, folder: str) -> None:
    weights = read_weights(file)
    model = CHMNetFamily(kernel=_KINDS.get(int(np.prod(weights.shape("learner.chm4d.weight"))), "psi"))
    resnet = dataclasses.replace(model.backbone, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    variables: dict[str, Any] = {"params": head_parameters(weights), "batch_stats": {}}

    # The two backbones are stored as one with two groups, the source's channels first.
    copies = ["backbone", "target_backbone"]
    weights.split(r"backbone\.(?!fc\.|.*num_batches_tracked)(.*)", [rf"{name}/\1" for name in copies])
    for name in copies:
        own = weights.extract(f"{name}/")
        model = dataclasses.replace(model, backbone=resnet.completed(own))
        for collection, tree in model.backbone.network(Compute()).convert(own, model.image_size).items():
            variables[collection][name] = tree
    weights.finish(unused=r"backbone\.")
    try:
        check_variables(model, flatten_dict(variables, sep="/"))
    except ValueError as error:
        raise InputError(f"{file} is not a CHMNet checkpoint: {error}.") from None
    refuse_to_replace(folder, variables)
    write_export(folder, Export(model, variables, step=None))


def head_parameters(weights: Pretrained) -> dict[str, Any]:
    """Everything behind the backbones."""
    by_scale_class = [f"learner.chm6d.param.{i}" for i in range(weights.count(r"learner\.chm6d\.param\.\d"))]
    params = {}
    for layer, names in ("6d", by_scale_class or ["learner.chm6d.param"]), ("4d", ["learner.chm4d.weight"]):
        params[f"voting/layer{layer}/weights"] = np.concatenate([weights.take(x).ravel() for x in names])[None, None]
        params[f"voting/layer{layer}/bias"] = weights.take(f"learner.chm{layer}.bias").ravel()
    for i in range(len(SCALES)):
        params[f"pyramid/scale{i}/kernel"] = np.moveaxis(weights.take(f"learner.conv2ds.{i}.weight"), (0, 1), (-1, -2))
    return unflatten_dict(params, sep="/")
