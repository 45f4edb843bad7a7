"""CHMNet (Min and Cho, Convolutional Hough Matching Networks), with its baselines."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np

from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.catalogue import Backbone
from gmtr_jax.data.framing import Preprocessing
from gmtr_jax.errors import InputError, choose
from gmtr_jax.hough.correlation import correlate
from gmtr_jax.hough.kernels import KINDS, expand_kernel, kernel_classes
from gmtr_jax.hough.model import CHMNet
from gmtr_jax.hough.voting import BaselineVoting, ConvolutionalVoting
from gmtr_jax.models.family import Settings, Variables
from gmtr_jax.models.problems import TransferBatch, TransferFamily


@dataclasses.dataclass(frozen=True)
class CHMNetFamily(TransferFamily):
    """The defaults are CHMNet as the paper trains it."""

    backbone: Backbone = Backbone("resnet", "timm/resnet101.tv_in1k", stages=3)
    image_size: int = 240
    share_backbone: bool = False  # one backbone for both images, rather than a copy for each
    voting: str = "convolutional"  # or the baselines "global" and "none"
    kernel: str = "psi"  # or "iso", "full"
    kernel_size: int = 5
    channels: int = 1  # between the 6-D and the 4-D layer

    SETTINGS: ClassVar[Settings] = {**TransferFamily.SETTINGS, "train.batch_size": 20, "train.balance_classes": False}

    @property
    def preprocessing(self) -> Preprocessing:
        return dataclasses.replace(super().preprocessing, resample="bilinear")

    def build(self, compute: Compute) -> CHMNet:
        choose("model.kernel", self.kernel, dict.fromkeys(KINDS))
        if self.kernel_size < 1 or self.kernel_size % 2 == 0 or self.channels < 1:
            raise InputError("model.kernel_size must be odd, and it and model.channels positive.")
        votings = {
            "convolutional": ConvolutionalVoting(self.kernel, self.kernel_size, self.channels, compute),
            "global": BaselineVoting(True, self.kernel_size),
            "none": BaselineVoting(False),
        }
        return CHMNet(
            self.backbone.network(compute),
            None if self.share_backbone else self.backbone.network(compute),
            choose("model.voting", self.voting, votings),
            self.image_size,
            compute,
        )

    def place_backbone(self, variables: Variables) -> Variables:
        names = ["backbone"] if self.share_backbone else ["backbone", "target_backbone"]
        return {collection: dict.fromkeys(names, tree) for collection, tree in variables.items()}

    def unused(self, settings: Settings) -> dict[str, str]:
        unused = super().unused(settings)
        if self.voting != "convolutional":
            unused |= dict.fromkeys(["model.kernel", "model.channels"], "only convolutional voting has it")
        if self.voting == "none":
            unused["model.kernel_size"] = "there is no voting"
        return unused

    def smooth_outputs(self, bound: Any, batch: TransferBatch, train: bool) -> list[Any]:
        """New kernels are so small that the flow would hide their votes, so those are compared instead."""
        encoding = bound.encode(batch.images[:, 0], train=train)
        votes = bound.voting(correlate(encoding, encoding))
        return [encoding, votes - votes.mean((1, 2, 3, 4), keepdims=True)]

    def kernels(self, variables: Variables) -> tuple[np.ndarray, np.ndarray] | None:
        if self.voting != "convolutional":
            return None

        def first_channel(rank: int) -> np.ndarray:
            weights = np.asarray(variables["params"]["voting"][f"layer{rank}d"]["weights"])
            return np.asarray(expand_kernel(weights[0, 0], kernel_classes(self.kernel, self.kernel_size, rank)))

        return first_channel(6), first_channel(4)

    @classmethod
    def miniatures(cls) -> dict[str, Self]:
        backbone = Backbone("resnet", width=8, blocks=(1, 1), stages=2)
        return {"CHMNet": cls(backbone, image_size=40, share_backbone=True, kernel_size=3)}
