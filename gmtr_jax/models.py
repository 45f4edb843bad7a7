"""The one place that turns a config's `model` section into a model."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from gmtr_jax.backbones.adapter import Adapted
from gmtr_jax.backbones.attention import Form
from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.catalogue import load_network, make_network
from gmtr_jax.backbones.network import Sampled
from gmtr_jax.backbones.querytrans import QueryTrans
from gmtr_jax.data.framing import Preprocessing
from gmtr_jax.errors import InputError, choose
from gmtr_jax.graphs.network import QAPNetwork, association
from gmtr_jax.graphs.problems import KoopmansBeckmann
from gmtr_jax.hough.adapted import AdaptedHough
from gmtr_jax.hough.fixed import FixedHough
from gmtr_jax.hough.kernels import KINDS
from gmtr_jax.hough.model import CHMNet
from gmtr_jax.hough.voting import BaselineVoting, ConvolutionalVoting
from gmtr_jax.matching.affinity import CosineAffinity, GatedAffinity
from gmtr_jax.matching.alignment import AlignmentSolver
from gmtr_jax.matching.graph import build_graph
from gmtr_jax.matching.landmarks import LandmarkAffinity, LandmarkSolver
from gmtr_jax.matching.model import Matcher
from gmtr_jax.matching.partial import PartialAffinity, PartialSolver
from gmtr_jax.matching.solver import DiscreteSolver, GNNSolver, NoSolver
from gmtr_jax.matching.spline import SplineRefinement
from gmtr_jax.matching.transformer import TransformerSolver

Variables = dict[str, Any]

# These change how a model runs, not what it is.
RUNTIME_SETTINGS = ("dtype", "cudnn_attention", "remat")


def load_backbone(model: ConfigDict) -> Variables:
    """Reads the pretrained variables, if any, and fills in the backbone settings that were left to them.

    After that the section describes the model in full, and `build_model` needs no file.
    """
    if "backbone" not in model:
        return {}
    settings, variables = load_network(model.backbone, model.image_size)
    model.backbone.update(settings)
    if model.get("adapter") and variables:
        return {"frozen": {"backbone": {"weights": variables}}}
    names = ["backbone"] if model.get("share_backbone", True) else ["backbone", "target_backbone"]
    return {collection: dict.fromkeys(names, tree) for collection, tree in variables.items()}


def build_model(model: ConfigDict, platform: str | None = None) -> Any:
    """The Flax module, with the arithmetic that suits this machine, or else a recent device of `platform`."""
    builders: dict[str, Callable[[ConfigDict, Compute], nn.Module]] = {
        "matcher": _matcher,
        "chm": _chm,
        "fixed_hough": _fixed_hough,
        "qap": lambda *_: QAPNetwork(),
    }
    return choose("model.name", model.name, builders)(model, _compute(model, platform))


def random_variables(model: ConfigDict, key: Array) -> Variables:
    if model.name == "qap":
        return build_model(model).init(key, association(KoopmansBeckmann([[0]], [[0]]), 1))
    images = jnp.zeros((1, 2, model.image_size, model.image_size, 3), jnp.uint8)
    points, mask = np.zeros((1, 2, 1, 2), np.float32), np.ones((1, 2, 1), bool)
    inputs = (images, build_graph(points, mask)) if model.name == "matcher" else (images, points[:, 0], mask[:, 0])
    return build_model(model, "cpu").init(key, *inputs)


def preprocessing(model: ConfigDict) -> Preprocessing:
    """GMTR looks at the object's box; CHMNet at the whole image."""
    return Preprocessing(model.image_size, model.name == "matcher", "bilinear" if model.name == "chm" else "bicubic")


def frozen_network(model: ConfigDict) -> Any:
    """The backbone under a model's adapter."""
    return make_network(model.backbone, _compute(model, None))


def _network(model: ConfigDict, compute: Compute) -> Any:
    network = make_network(model.backbone, compute)
    return Adapted(network, model.adapter, model.ensemble) if model.adapter else network


def _fixed_hough(model: ConfigDict, compute: Compute) -> FixedHough:
    parts = _network(model, compute), model.image_size
    return AdaptedHough(*parts, model.vote_weight, model.window) if model.adapter else FixedHough(*parts)


def _matcher(model: ConfigDict, compute: Compute) -> Matcher:
    affinities = {
        "alignment": CosineAffinity(),
        "partial": PartialAffinity(),
        "landmarks": LandmarkAffinity(model.landmarks, model.adapter * model.ensemble),
    }
    if model.adapter and (model.backbone.name == "querytrans" or model.refinement or model.solver not in affinities):
        raise InputError(
            f"model.adapter needs a plain backbone, no refinement, and a solver of: {', '.join(affinities)}."
        )
    if model.solver == "landmarks" and not model.adapter:
        raise InputError("model.solver=landmarks needs model.adapter, as in the config partial_best.")
    network, paper = _network(model, compute), not model.as_released
    backbone: nn.Module = Sampled(network, model.earlier_map)
    if model.backbone.name == "querytrans":
        backbone = QueryTrans(network.spec, compute, paper, paper, model.bilinear, model.filter)
    solvers = {
        "transformer": TransformerSolver(edge_on_key=paper),
        "gnn": GNNSolver(),
        "discrete": DiscreteSolver(),
        "none": NoSolver(),
        "alignment": AlignmentSolver(model.geometry_weight),
        "partial": PartialSolver(),
        "landmarks": LandmarkSolver(),
    }
    return Matcher(
        backbone,
        SplineRefinement(model.image_size, compute.dtype) if model.refinement else None,
        affinities.get(model.solver, GatedAffinity()),
        choose("model.solver", model.solver, solvers),
    )


def _chm(model: ConfigDict, compute: Compute) -> CHMNet:
    kind = choose("model.kernel", model.kernel, {kind: kind for kind in KINDS})
    if model.kernel_size < 1 or model.kernel_size % 2 == 0 or model.channels < 1:
        raise InputError("model.kernel_size must be odd, and it and model.channels positive.")
    votings = {
        "convolutional": ConvolutionalVoting(kind, model.kernel_size, model.channels, compute.dtype),
        "global": BaselineVoting(True, model.kernel_size),
        "none": BaselineVoting(False),
    }
    return CHMNet(
        make_network(model.backbone, compute),
        None if model.share_backbone else make_network(model.backbone, compute),
        choose("model.voting", model.voting, votings),
        model.image_size,
        compute,
    )


def _compute(model: ConfigDict, platform: str | None) -> Compute:
    device = jax.local_devices()[0]
    if platform is None and "cuda" in device.client.platform_version:
        # NVIDIA GPUs before Ampere have neither quick bfloat16 nor cuDNN's fused attention.
        platform = "cuda" if float(device.compute_capability) >= 8 else "cpu"
    quick_bfloat16 = (platform or device.platform) != "cpu"
    dtypes = {"auto": jnp.bfloat16 if quick_bfloat16 else jnp.float32, "bfloat16": jnp.bfloat16, "float32": jnp.float32}
    dtype = choose("model.dtype", model.dtype, dtypes)
    backbone = model.get("backbone", {})
    fits = backbone.get("heads") and backbone.width // backbone.heads in range(8, 129, 8)
    attention: Form = "cpu" if platform is None and device.platform == "cpu" else "xla"
    if model.cudnn_attention and platform == "cuda" and dtype == jnp.bfloat16 and fits:
        attention = "cudnn"
    return Compute(dtype, attention, model.remat, fold_norms=platform == "cuda")
