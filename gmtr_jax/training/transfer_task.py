"""Keypoint transfer as a task: the squared distance as the loss, and PCK."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, UInt8
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from gmtr_jax.arrays import AnyArray
from gmtr_jax.data.record import DIFFICULTIES
from gmtr_jax.data.split import Split
from gmtr_jax.errors import InputError, choose
from gmtr_jax.hough.flow import Transfer, transfer_loss
from gmtr_jax.hough.kernels import expand_kernel, kernel_classes
from gmtr_jax.hough.pck import THRESHOLDS, correct, reference_lengths
from gmtr_jax.io.plots import PICTURE_SIZE, Panel, draw_flows, draw_kernels, draw_matches
from gmtr_jax.models import Variables
from gmtr_jax.training.metrics import auroc
from gmtr_jax.training.pair_task import PairTask, class_means
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.task import Loss, Result

ALPHAS = (0.05, 0.1, 0.15)


class Points(NamedTuple):
    sources: Float[AnyArray, "batch n 2"]
    targets: Float[AnyArray, "batch n 2"]
    mask: Bool[AnyArray, "batch n"]


class TransferBatch(NamedTuple):
    images: UInt8[np.ndarray, "batch 2 h w 3"]
    points: Points


def aligned_points(split: Split, pairs: np.ndarray, length: int) -> Points:
    shared = split.shared_points(pairs, length)
    targets = np.take_along_axis(shared.points[:, 1], shared.partners[..., None], 1)
    return Points(shared.points[:, 0], targets, shared.mask[:, 0])


class TransferTask(PairTask):
    def __init__(self, config: ConfigDict, devices: Devices) -> None:
        super().__init__(config, devices)
        self._encode, self._transfer = devices.jit(self.encode), devices.jit(self.transfer)

    def require(self, split: str, held_out: bool) -> None:
        threshold = self._threshold(held_out)
        if np.isnan(self.pairs(split, held_out).split.box_sides).any() and threshold == "box":
            raise InputError(f"eval.threshold is 'box', but not every image of the {split} split has one.")

    def batch(self, step: int, rows: np.ndarray) -> TransferBatch:
        pairs, length = self.training
        drawn = self.draw(step, rows, either_way=pairs.split.listed_partners is None)
        return TransferBatch(pairs.split.images(drawn), aligned_points(pairs.split, drawn, length))

    def loss(self, variables: Variables, batch: TransferBatch, step: Array) -> Loss:
        (sources, targets, mask), half = batch.points, self.config.model.image_size / 2
        found, updated = self.model.apply(variables, batch.images, sources, mask, True, mutable="batch_stats")
        near = jnp.square(found.points - targets).sum(-1) <= (0.2 * half) ** 2
        value = transfer_loss(found.points / half, targets / half, mask)
        return Loss(value, len(mask), {"pck_by_image": 100 * near.mean(where=mask)}, updated)

    def evaluate(self, variables: Variables, split: str, held_out: bool) -> Result:
        candidates, alpha, threshold = (self.pairs(split, held_out), self.config.eval.alpha, self._threshold(held_out))
        (pairs, left_out), protocol = self.select(candidates)
        images = candidates.split
        points = aligned_points(images, pairs, images.max_points)
        found = self.predict(variables, images, pairs, points.sources, points.mask)
        errors, lengths = self._errors(images, pairs, points, found)

        def pck(name: str, alpha: float) -> dict[str, float]:
            right = correct(errors, points.mask, lengths[name], alpha)
            by_pair = right.mean(1, where=points.mask)
            return {
                "per_pair": 100 * float(by_pair.mean()),
                "per_point": 100 * float(right.mean(where=points.mask)),
                "per_class": float(np.mean([*class_means(images, pairs, by_pair).values()])),
            }

        right = correct(errors, points.mask, lengths[threshold], alpha)
        by_pair = right.mean(1, where=points.mask)
        details: dict[str, Any] = {
            "data": self.data(held_out).name,
            "pairs_left_out": left_out,
            "confidence_auroc": auroc(found.confidence[points.mask], right[points.mask]),
            "pck": {name: {str(a): pck(name, a) for a in sorted({*ALPHAS, alpha})} for name in lengths},
        }
        if (difficulty := candidates.difficulty(pairs)) is not None:
            details["by_difficulty"] = {
                name: {str(level): 100 * float(by_pair[levels == level].mean()) for level in np.unique(levels)}
                for name, levels in zip(DIFFICULTIES, difficulty.T, strict=True)
            }
        protocol += f"; threshold by {threshold} in the {images.preprocessing.size}-pixel frame; mean over pairs"
        if threshold == "extent":
            protocol += f" (by the CHMNet authors' inflated extent: {pck('authors_extent', alpha)['per_pair']:.2f})"
        per_class = class_means(images, pairs, by_pair)
        return Result(f"PCK@{alpha}", 100 * float(by_pair.mean()), per_class, len(pairs), protocol, details)

    def plots(self, variables: Variables, split: str) -> dict[str, Figure]:
        candidates, model = self.pairs(split, held_out=True), self.config.model
        images, pairs = candidates.split, self.examples(candidates, 6)
        points, zoom = aligned_points(images, pairs, images.max_points), PICTURE_SIZE / model.image_size
        found = self.predict(variables, images, pairs, points.sources, points.mask)
        errors, lengths = self._errors(images, pairs, points, found)
        right = correct(errors, points.mask, lengths[self._threshold(True)], self.config.eval.alpha)
        panels = []
        for i, (pair, valid) in enumerate(zip(pairs, points.mask, strict=True)):
            title = f"{images.categories[images.category[pair[0]]]}: {right[i].sum()} of {valid.sum()} right"
            a, b = (images.picture(index, PICTURE_SIZE) for index in pair)
            panels.append(
                Panel(a, b, zoom * points.sources[i][valid], zoom * found.points[i][valid], title, right[i][valid])
            )

        grid = np.stack(np.meshgrid(*[np.linspace(0, model.image_size, 32, dtype=np.float32)] * 2), -1)
        everywhere = np.tile(grid.reshape(-1, 2), (len(pairs), 1, 1))
        flows = self.predict(variables, images, pairs, everywhere, np.ones(everywhere.shape[:2], bool)).points
        figures = {
            "matches.png": draw_matches(panels),
            "flow.png": draw_flows(panels, zoom * flows.reshape(-1, *grid.shape)),
        }
        if model.get("voting") == "convolutional":
            weights = {rank: np.asarray(variables["params"]["voting"][f"layer{rank}d"]["weights"]) for rank in (6, 4)}
            kernels = (
                expand_kernel(x[0, 0], kernel_classes(model.kernel, model.kernel_size, rank))
                for rank, x in weights.items()
            )
            figures["kernels.png"] = draw_kernels(*map(np.asarray, kernels))
        return figures

    def predict(
        self, variables: Variables, split: Split, pairs: np.ndarray, sources: np.ndarray, mask: np.ndarray
    ) -> Transfer:
        found = Transfer(np.zeros(sources.shape, np.float32), np.zeros(mask.shape, np.float32))

        def make_batch(items: np.ndarray) -> tuple[np.ndarray, ...]:
            return items[:, 1:], sources[items[:, 0]], mask[items[:, 0]]

        for group, rows, table in self.encoded(functools.partial(self._encode, variables), split.images, split, pairs):
            transfer, size = functools.partial(self._transfer, variables, table), 2 if self.on_cpu else 16
            found.points[group], found.confidence[group] = self.devices.map(
                transfer, make_batch, np.c_[group, rows], size
            )
        return found

    def encode(self, variables: Variables, images: Array) -> tuple[Array, ...]:
        """As a source and, where that differs, as a target."""
        roles = [False] if self.config.model.get("share_backbone", True) else [False, True]
        return tuple(self.model.apply(variables, images, role, method="encode") for role in roles)

    def transfer(self, variables: Variables, table: tuple[Array, ...], batch: tuple[Array, Array, Array]) -> Transfer:
        rows, sources, mask = batch
        field = self.model.apply(variables, table[0][rows[:, 0]], table[-1][rows[:, 1]], method="field")
        return self.model.apply(variables, field, sources, mask, method="locate")

    def _threshold(self, held_out: bool) -> str:
        name = self.config.eval.threshold or self.data(held_out).threshold
        return choose("eval.threshold", name, {name: name for name in THRESHOLDS})

    def _errors(
        self, split: Split, pairs: np.ndarray, points: Points, found: Transfer
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        lengths = reference_lengths(points.targets, points.mask, split.box_sides[pairs[:, 1]], split.preprocessing.size)
        return np.linalg.norm(found.points - points.targets, axis=-1), lengths
