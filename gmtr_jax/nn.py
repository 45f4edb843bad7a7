"""The models and their parts as Flax Linen modules, for your own `jit`, `grad` and optax loop. See docs/research.md."""

import dataclasses
from typing import Any

from gmtr_jax.backbones.base import Compute, FeatureMap, FeatureMaps, PointFeatures
from gmtr_jax.backbones.catalogue import Backbone
from gmtr_jax.backbones.network import Sampled
from gmtr_jax.backbones.querytrans import QueryTrans
from gmtr_jax.backbones.resnet import ResNet, ResNetSpec
from gmtr_jax.backbones.transformer import ViTSpec
from gmtr_jax.backbones.vit import ViT
from gmtr_jax.errors import InputError
from gmtr_jax.hough.flow import Transfer, transfer_loss
from gmtr_jax.hough.model import CHMNet
from gmtr_jax.hough.voting import ConvolutionalVoting
from gmtr_jax.io.weights import load_backbone
from gmtr_jax.matching.affinity import Affinities, CosineAffinity, GatedAffinity, association_graph
from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.losses import permutation_loss
from gmtr_jax.matching.model import GraphMatcher, Matching
from gmtr_jax.matching.model import Matcher as GMTR
from gmtr_jax.matching.padding import pad_pairs
from gmtr_jax.matching.solver import GNNSolver, Solution
from gmtr_jax.matching.spline import SplineRefinement
from gmtr_jax.matching.transformer import TransformerSolver

__all__ = [
    "GMTR",
    "Affinities",
    "CHMNet",
    "Compute",
    "ConvolutionalVoting",
    "CosineAffinity",
    "FeatureMap",
    "FeatureMaps",
    "GNNSolver",
    "GatedAffinity",
    "Graph",
    "GraphMatcher",
    "Matching",
    "PointFeatures",
    "QueryTrans",
    "ResNet",
    "ResNetSpec",
    "Sampled",
    "Solution",
    "SplineRefinement",
    "Transfer",
    "TransformerSolver",
    "ViT",
    "ViTSpec",
    "association_graph",
    "pad_pairs",
    "permutation_loss",
    "pretrained",
    "transfer_loss",
]


def pretrained(
    name: str, weights: str, image_size: int = 224, compute: Compute | None = None, **settings: Any
) -> tuple[Any, dict[str, Any]]:
    """A backbone and its variables. `name`, `weights` and `settings` are those under a config's `model.backbone`."""
    if unknown := sorted(settings.keys() - {field.name for field in dataclasses.fields(Backbone)}):
        raise InputError(f"A backbone has no setting {unknown[0]}.")
    backbone = Backbone(name, weights, **settings)
    for key, reason in backbone.unused().items():
        if (setting := key.removeprefix("model.backbone.")) in settings:
            raise InputError(f"{setting} does not apply here: {reason}.")
    backbone, variables = load_backbone(backbone, image_size)
    network = backbone.network(compute or Compute())
    return QueryTrans(network.spec, network.compute) if backbone.has_key_tokens else network, variables
