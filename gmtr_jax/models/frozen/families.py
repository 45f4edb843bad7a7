"""The two families on a frozen backbone. Without an adapter they are the defaults of `match` and `transfer`."""

import dataclasses
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import numpy as np

from gmtr_jax.backbones.base import Compute, FeatureMap
from gmtr_jax.backbones.catalogue import Backbone
from gmtr_jax.backbones.network import Sampled
from gmtr_jax.errors import InputError, choose
from gmtr_jax.matching.affinity import CosineAffinity
from gmtr_jax.matching.model import Matcher
from gmtr_jax.models.family import Loss, Settings, Step, Variables
from gmtr_jax.models.frozen.adapter import Adapted
from gmtr_jax.models.frozen.alignment import GEOMETRY_WEIGHT, AlignmentSolver
from gmtr_jax.models.frozen.descriptors import DescriptorTransfer
from gmtr_jax.models.frozen.groups import AdapterHead, Groups, LandmarkHead, MatcherHead, PartialHead
from gmtr_jax.models.frozen.landmarks import LandmarkAffinity, LandmarkSolver
from gmtr_jax.models.frozen.partial import PartialAffinity, PartialSolver
from gmtr_jax.models.frozen.voting import VotingTransfer
from gmtr_jax.models.problems import ImageFamily, MatchingFamily, TransferFamily

_DINOV2 = Backbone("vit", "facebook/dinov2-small")
_MINIATURE = Backbone("vit", width=64, depth=1, heads=1, patch_size=8, layer_scale=True)
_SETTINGS = {
    "train.steps": 0,
    "train.group_size": 4,  # a batch row is this many images of a class, with all their pairs
    "train.views": 0,  # augmented copies of each image, as far as their maps fit in memory
}


@dataclasses.dataclass(frozen=True)
class Frozen(ImageFamily):
    """With an adapter, that is all that learns of the features. Without, training would tune the backbone itself."""

    adapter: int = 0  # the width of the adapter on the backbone's last map; 0 for none
    ensemble: int = 1  # how many such adapters, whose scores are averaged

    def network(self, compute: Compute) -> Any:
        network = self.backbone.network(compute)
        return Adapted(network, self.adapter, self.ensemble, compute.dtype) if self.adapter else network

    def place_backbone(self, variables: Variables) -> Variables:
        return {"frozen": {"backbone": {"weights": variables}}} if self.adapter else super().place_backbone(variables)

    def loss(self, module: Any, variables: Variables, batch: Any, step: Step) -> Loss:
        if self.head is None:
            return super().loss(module, variables, batch, step)
        return self.head.loss(module, variables, batch)

    def training_example(self, rng: np.random.Generator, size: int, points: int, settings: Settings) -> Any:
        if self.head is None:
            return self.example(rng, size, points)
        count = settings["train.group_size"]
        images, places, mask = self._random_pairs(rng, count, points)
        network = self.backbone.network(Compute())
        shape = jax.eval_shape(network.init_with_output, jax.random.key(0), images[:, 0])[0].last
        landmarks = np.where(mask, np.arange(points), -1)

        def row() -> Groups:
            cells = rng.normal(0, shape.cells.shape[-1] ** -0.5, shape.cells.shape).astype(np.float16)
            return self.head.augment(rng, FeatureMap(cells, shape.stride), places[:, 0], mask, landmarks)

        return jax.tree.map(lambda *x: np.stack(x), *(row() for _ in range(size)))

    def unused(self, settings: Settings) -> dict[str, str]:
        unused = super().unused(settings)
        if not self.adapter:
            keys = ["model.ensemble", "train.group_size", "train.views"]
            return unused | dict.fromkeys(keys, "there is no adapter; see model.adapter")
        if not self.solver_learns and settings["train.backbone_rate"] not in (None, settings["train.rate"]):
            unused["train.rate"] = "only the adapters learn, and train.backbone_rate is set as their rate"
        return unused | {"model.remat": "the backbone is frozen"}

    @property
    def solver_learns(self) -> bool:
        return False

    def recipe(self) -> str:
        return "an adapter" if self.adapter else super().recipe()


@dataclasses.dataclass(frozen=True)
class FrozenMatch(Frozen, MatchingFamily):
    backbone: Backbone = _DINOV2
    earlier_map: bool = False  # without an adapter: sample an earlier feature map beside the last
    solver: str = "alignment"  # or "partial" or "landmarks", which leave points without a partner unmatched
    geometry_weight: float = GEOMETRY_WEIGHT  # "alignment" only: against the cosine of the features
    landmarks: int = 512  # "landmarks" only: room for this many keypoint names, counted class by class

    SETTINGS: ClassVar[Settings] = {**MatchingFamily.SETTINGS, **_SETTINGS}

    def build(self, compute: Compute) -> Matcher:
        options: dict[str, tuple[nn.Module, nn.Module]] = {
            "alignment": (CosineAffinity(), AlignmentSolver(self.geometry_weight)),
            "partial": (PartialAffinity(), PartialSolver()),
            "landmarks": (LandmarkAffinity(self.landmarks, self.adapter * self.ensemble), LandmarkSolver()),
        }
        affinity, solver = choose("model.solver", self.solver, options)
        return Matcher(None, affinity, solver, Sampled(self.network(compute), self.earlier_map))

    @property
    def head(self) -> AdapterHead | None:
        heads = {"alignment": MatcherHead(), "partial": PartialHead(), "landmarks": LandmarkHead(self.landmarks)}
        return heads[self.solver] if self.adapter else None

    @property
    def solver_learns(self) -> bool:
        return self.solver != "alignment"

    def unused(self, settings: Settings) -> dict[str, str]:
        unused = super().unused(settings)
        if self.adapter:
            unused["model.earlier_map"] = "an adapter reads only the last map"
            unused["train.loss"] = "an adapter has its own contrastive loss"
        if self.solver != "alignment":
            unused["model.geometry_weight"] = "only the alignment solver has it"
        if self.solver != "landmarks":
            unused["model.landmarks"] = "only the landmarks solver has it"
        return unused

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self.backbone.has_key_tokens:
            raise InputError("QueryTrans is for GMTR's configs. This model takes a plain backbone, such as vit.")
        if self.solver == "landmarks" and not self.adapter:
            raise InputError("model.solver=landmarks needs model.adapter, as in the config partial_best.")

    def recipe(self) -> str:
        return f"an adapter with the {self.solver} solver" if self.adapter else super().recipe()

    @classmethod
    def miniatures(cls) -> dict[str, Self]:
        return {"Frozen, match": cls(_MINIATURE, image_size=48, adapter=16)}


@dataclasses.dataclass(frozen=True)
class FrozenTransfer(Frozen, TransferFamily):
    backbone: Backbone = _DINOV2
    image_size: int = 448
    vote_weight: float = 2.0  # with an adapter: of the Hough votes, against the descriptors' own scores
    window: int = 3  # with an adapter: the soft-argmax takes in this many cells around the best

    SETTINGS: ClassVar[Settings] = {**TransferFamily.SETTINGS, **_SETTINGS}

    def build(self, compute: Compute) -> VotingTransfer:
        if self.adapter:
            return DescriptorTransfer(self.network(compute), self.image_size, self.vote_weight, self.window)
        return VotingTransfer(self.network(compute), self.image_size)

    @property
    def head(self) -> AdapterHead | None:
        return AdapterHead() if self.adapter else None

    def unused(self, settings: Settings) -> dict[str, str]:
        unused = super().unused(settings)
        if not self.adapter:
            unused |= dict.fromkeys(["model.vote_weight", "model.window"], "there is no adapter; see model.adapter")
        return unused

    @classmethod
    def miniatures(cls) -> dict[str, Self]:
        return {"Frozen, transfer": cls(_MINIATURE, image_size=48)}
