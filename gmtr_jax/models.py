"""The one place that turns a config's `model` section into a model."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.backbones.querytrans import QueryTrans
from gmtr_jax.backbones.vit import ViTSpec
from gmtr_jax.backbones.vit_weights import convert_vit
from gmtr_jax.data.images import Preprocessing
from gmtr_jax.errors import InputError, choose
from gmtr_jax.matching.model import Matcher
from gmtr_jax.matching.solver import TransformerSolver

Variables = dict[str, Any]


def load_backbone(model: ConfigDict) -> Variables:
    """Reads the pretrained variables, if any, and fills in the backbone settings that were left to them.

    After that the section describes the model in full, and `build_model` needs no file.
    """
    backbone, variables = model.backbone, {}
    found = dataclasses.asdict(ViTSpec())
    if backbone.weights:
        found, params = convert_vit(Pretrained(backbone.weights), model.image_size)
        variables = {"params": {"backbone": params}}
        for key in "width", "depth", "patch_size", "layer_scale":
            if backbone[key] not in (None, found[key]):
                raise InputError(
                    f"model.backbone.{key} is {backbone[key]}, but {found[key]} in {backbone.weights}."
                )
    backbone.update({key: value for key, value in found.items() if backbone[key] is None})
    if unknown := [key for key in ("heads", "mean", "std") if backbone[key] is None]:
        examples = {"heads": "12", "mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
        flags = " ".join(f"--config.model.backbone.{key}={examples[key]}" for key in unknown)
        raise InputError(
            f"{backbone.weights} does not say its {' and '.join(unknown)}. Give its folder, with the publisher's "
            f"JSON files, or set them. For the MAE and DeiT ViT-B that is: {flags}"
        )
    return variables


def build_model(model: ConfigDict, platform: str | None = None) -> nn.Module:
    """The model, with the arithmetic that suits this machine, or else any device of `platform`."""
    backbone, paper = model.backbone, not model.as_released
    spec = ViTSpec(**{field.name: backbone[field.name] for field in dataclasses.fields(ViTSpec)})
    if min(spec.width, spec.depth, spec.heads, spec.patch_size) < 1 or spec.width % spec.heads:
        raise InputError(f"model.backbone needs positive sizes and a width that its heads divide: {spec}.")
    if len(spec.mean) != 3 or len(spec.std) != 3 or min(spec.std) <= 0:
        raise InputError("model.backbone.mean and std must be three numbers each, and std positive.")
    compute = _compute(model, platform, head_width=spec.width // spec.heads)
    encoder = choose("model.backbone.name", backbone.name, {"querytrans": QueryTrans})
    return Matcher(
        encoder(spec, compute, scale_key_logits=paper, centre_filter=paper),
        TransformerSolver(edge_on_key=paper),
        model.image_size,
        compute.dtype,
    )


def preprocessing(model: ConfigDict) -> Preprocessing:
    return Preprocessing(model.image_size)


def _compute(model: ConfigDict, platform: str | None, head_width: int) -> Compute:
    device = jax.local_devices()[0]
    # NVIDIA GPUs before Ampere have neither quick bfloat16 nor cuDNN's fused attention.
    nvidia = platform is None and "cuda" in device.client.platform_version
    modern = nvidia and float(device.compute_capability) >= 8
    quick_bfloat16 = modern if nvidia else (platform or device.platform) != "cpu"
    dtypes = {
        "auto": jnp.bfloat16 if quick_bfloat16 else jnp.float32,
        "bfloat16": jnp.bfloat16,
        "float32": jnp.float32,
    }
    dtype = choose("model.dtype", model.dtype, dtypes)
    fused = model.cudnn_attention and modern and dtype == jnp.bfloat16 and head_width in range(8, 129, 8)
    return Compute(dtype, fused)
