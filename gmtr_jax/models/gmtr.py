"""GMTR (Guo et al., Graph Matching Transformers), with NGMv2, BBGM and every row of the paper's tables."""

import dataclasses
from typing import Any, Self

import flax.linen as nn

from gmtr_jax.arrays import AnyArray
from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.catalogue import Backbone
from gmtr_jax.backbones.network import Sampled
from gmtr_jax.backbones.querytrans import QueryTrans
from gmtr_jax.errors import InputError, choose
from gmtr_jax.matching.affinity import CosineAffinity, GatedAffinity
from gmtr_jax.matching.discrete import black_box_loss
from gmtr_jax.matching.graph import Graph, sides
from gmtr_jax.matching.model import Matcher
from gmtr_jax.matching.solver import DiscreteSolver, GNNSolver, NoSolver
from gmtr_jax.matching.spline import SplineRefinement
from gmtr_jax.matching.transformer import TransformerSolver
from gmtr_jax.models.family import Settings, Step
from gmtr_jax.models.frozen.alignment import GEOMETRY_WEIGHT, AlignmentSolver
from gmtr_jax.models.frozen.partial import PartialAffinity, PartialSolver
from gmtr_jax.models.problems import MatchingFamily


@dataclasses.dataclass(frozen=True)
class GMTRFamily(MatchingFamily):
    """The defaults are GMTR as the paper trains it."""

    backbone: Backbone = Backbone("querytrans", "google/vit-base-patch16-224")
    as_released: bool = False  # three accidents of the authors' code; see docs/paper-and-code.md
    bilinear: bool = True  # QueryTrans: sample the grid tokens beside the key token
    filter: bool = True  # QueryTrans: a key token attends only to the cells under its patch
    earlier_map: bool = True  # other backbones: sample an earlier feature map beside the last
    refinement: bool = True  # the spline layers, which the paper calls positional encoding
    # Or "gnn", "discrete", "none", the frozen family's "alignment" and "partial", or your own module.
    solver: str | nn.Module = "transformer"
    geometry_weight: float = GEOMETRY_WEIGHT  # "alignment" only: against the cosine of the features

    LOSSES = (*MatchingFamily.LOSSES, "hamming")

    def build(self, compute: Compute) -> Matcher:
        network, paper = self.backbone.network(compute), not self.as_released
        backbone: nn.Module = Sampled(network, self.earlier_map)
        if self.backbone.has_key_tokens:
            backbone = QueryTrans(network.spec, compute, paper, paper, self.bilinear, self.filter)
        refinement = SplineRefinement(self.image_size, compute.dtype) if self.refinement else None
        return Matcher(refinement, *self._affinity_and_solver(), backbone)

    def _affinity_and_solver(self) -> tuple[nn.Module, nn.Module]:
        if isinstance(self.solver, nn.Module):
            return GatedAffinity(), self.solver.clone()
        options = {
            "transformer": (GatedAffinity(), TransformerSolver(edge_on_key=not self.as_released)),
            "gnn": (GatedAffinity(), GNNSolver()),
            "discrete": (GatedAffinity(), DiscreteSolver()),
            "none": (GatedAffinity(), NoSolver()),
            "alignment": (CosineAffinity(), AlignmentSolver(self.geometry_weight)),
            "partial": (PartialAffinity(), PartialSolver()),
        }
        return choose("model.solver", self.solver, options)

    def matching_loss(self, matching: Any, graphs: Graph, target: AnyArray, step: Step) -> tuple[AnyArray, AnyArray]:
        if step.settings["train.loss"] == "hamming":
            return black_box_loss(matching.affinities, *sides(graphs), target), len(target)
        return super().matching_loss(matching, graphs, target, step)

    def unused(self, settings: Settings) -> dict[str, str]:
        unused = super().unused(settings)
        if self.backbone.has_key_tokens:
            unused["model.earlier_map"] = "QueryTrans has a key token in place of an earlier map"
        else:
            unused |= dict.fromkeys(["model.bilinear", "model.filter"], "only QueryTrans has key tokens")
        if self.solver != "transformer" and not (self.backbone.has_key_tokens and self.filter):
            unused["model.as_released"] = "it changes only QueryTrans's filter and the transformer solver"
        if self.solver != "alignment":
            unused["model.geometry_weight"] = "only the alignment solver has it"
        return unused

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings["train.steps"] and (settings["train.loss"] == "hamming") != (self.solver == "discrete"):
            raise InputError("train.loss=hamming and model.solver=discrete go together, and with nothing else.")

    @classmethod
    def miniatures(cls) -> dict[str, Self]:
        return {"GMTR": cls(Backbone("querytrans", width=64, depth=2, heads=1, patch_size=8), image_size=48)}
