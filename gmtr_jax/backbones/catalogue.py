"""Backbones by the name that configs use, and the settings that describe each."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.ceit import CeiT
from gmtr_jax.backbones.network import Network
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.backbones.resnet import ResNet
from gmtr_jax.backbones.vgg import VGG
from gmtr_jax.backbones.vit import ViT
from gmtr_jax.backbones.xcit import XCiT
from gmtr_jax.errors import InputError, choose

# QueryTrans has the plain ViT's settings and weights.
NETWORKS: dict[str, type[Network]] = {
    "querytrans": ViT,
    "vit": ViT,
    "resnet": ResNet,
    "vgg": VGG,
    "ceit": CeiT,
    "xcit": XCiT,
}
_IMAGENET = {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}


def make_network(settings: Mapping[str, Any], compute: Compute) -> Network:
    """The network that complete settings describe."""
    kind = choose("model.backbone.name", settings["name"], NETWORKS)
    spec = {field.name: settings[field.name] for field in dataclasses.fields(kind.SPEC)}
    if len(spec["mean"]) != 3 or len(spec["std"]) != 3 or min(spec["std"]) <= 0:
        raise InputError("model.backbone.mean and std must be three numbers each, and std positive.")
    sizes = [value for value in spec.values() if type(value) is int]
    if min(sizes) < 1 or spec["width"] % spec.get("heads", 1):
        raise InputError(f"model.backbone needs positive sizes, and a width that its heads divide: {spec}.")
    return kind(kind.SPEC(**spec), compute)


def complete_settings(settings: Mapping[str, Any], found: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with their gaps filled by what was `found` in weights, or else by the network's defaults."""
    defaults = dataclasses.asdict(choose("model.backbone.name", settings["name"], NETWORKS).SPEC())
    return {**defaults, **found, **{key: value for key, value in settings.items() if value is not None}}


def load_network(settings: Mapping[str, Any], image_size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The complete settings, and the pretrained variables if `settings` names any."""
    kind, source = choose("model.backbone.name", settings["name"], NETWORKS), settings["weights"]
    if not source:
        return complete_settings(settings, {}), {}

    weights = Pretrained(source)
    found = kind.describe(weights) | weights.pixel_statistics()
    complete = complete_settings(settings, found)
    for key in found.keys() - {"heads", "epsilon", "mean", "std"}:
        if found[key] != complete[key]:
            raise InputError(f"model.backbone.{key} is {complete[key]}, but {found[key]} in {source}.")
    needed = [key for key in ("heads", "mean", "std") if key in complete]
    if unknown := [key for key in needed if key not in found and settings[key] is None]:
        flags = " ".join(f"--config.model.backbone.{key}={_IMAGENET.get(key, 'N')}" for key in unknown)
        raise InputError(
            f"{source} does not say its {' and '.join(unknown)}. Give its folder, with the publisher's JSON files, "
            f"or set them. MAE, DeiT, CeiT, XCiT and torchvision weights need: {flags}"
        )
    return complete, make_network(complete, Compute()).convert(weights, image_size)
