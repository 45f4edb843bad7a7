"""Training an adapter on a frozen backbone's cached maps, from groups of images with all their pairs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from gmtr_jax.arrays import AnyArray
from gmtr_jax.backbones.adapter import Ensemble, join
from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.errors import InputError
from gmtr_jax.hough.adapted import dense_logits, gaussian_target_loss
from gmtr_jax.hough.flow import cell_indices
from gmtr_jax.matching.graph import Graph, sides
from gmtr_jax.matching.losses import permutation_loss
from gmtr_jax.models import Variables, frozen_network
from gmtr_jax.ops import bilinear_sample, unit
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.task import Loss
from gmtr_jax.training.transfer_task import TransferTask
from gmtr_jax.training.view_cache import encode_views

_WARP, _SHIFT, _DROPOUT = 0.25, 2.0, 0.3  # the most that a map is stretched, and shifted in cells; channels dropped
_CHOICE_WEIGHT = 0.5  # of a landmark's choice among the points, against that among the cells


class Groups(NamedTuple):
    """Images of one class a row. Their maps are augmented on the device; their points, in cells, already are."""

    maps: Float[AnyArray, "batch k side side c"]
    sources: Float[AnyArray, "batch k cells 2"]  # where each cell of the augmented map is read
    channels: Float[AnyArray, "batch k c"]  # 0 for those that are dropped
    points: Float[AnyArray, "batch k n 2"]
    mask: Bool[AnyArray, "batch k n"]
    landmarks: Int[AnyArray, "batch k n"]  # -1 for padding and outliers


class AdapterTask:
    """It takes over the batches and the loss of an ordinary task, which still evaluates."""

    def __init__(self, task: MatchingTask | TransferTask) -> None:
        self._task, self.config = task, task.config
        self.identity, self.evaluate, self.plots = task.identity, task.evaluate, task.plots

    def require(self, split: str, held_out: bool) -> None:
        self._task.require(split, held_out)
        if self.config.model.get("solver") == "landmarks" and not held_out:
            count = self._task.training[0].split.landmarks.max() + 1
            if count > self.config.model.landmarks:
                raise InputError(
                    f"The classes have {count} keypoint names in all. Raise model.landmarks to that, and train afresh."
                )

    def cache_maps(self, variables: Variables) -> None:
        split, devices, network = self._task.training[0].split, self._task.devices, frozen_network(self.config.model)
        encode = devices.jit(lambda weights, images: unit(network.apply(weights, images).last).astype(jnp.float16))
        encode = functools.partial(encode, devices.gather(variables["frozen"]["backbone"]["weights"]))
        self._views = encode_views(split, self.config.train.views, self.config.seed, encode, devices)

    def batch(self, step: int, rows: np.ndarray) -> Groups:
        groups = [self._group(np.random.default_rng([self.config.seed, step, row])) for row in rows]
        return jax.tree.map(lambda *x: np.stack(x), *groups)

    def _group(self, rng: np.random.Generator) -> Groups:
        pairs, count = self._task.training[0], self.config.train.group_size
        _, views, side, _, channels = self._views.maps.shape
        chosen = pairs.draw_group(rng, count, self.config.train.balance_classes)
        seen = chosen, rng.integers(views, size=count)
        maps, points = self._views.maps[seen], self._views.points[seen]
        warp = np.eye(2) + _WARP * rng.uniform(-1, 1, (count, 2, 2)) * [[1, 0.5], [0.5, 1]]
        centre = side / 2 + rng.uniform(-_SHIFT, _SHIFT, (count, 1, 2))
        sources = (cell_indices(side**2) + 0.5 - centre) @ np.linalg.inv(warp) + side / 2
        points = (points / self.config.model.image_size - 0.5) * side @ warp + centre
        landmarks = pairs.split.landmarks[chosen]
        points = np.where(landmarks[..., None] < 0, rng.uniform(0, side, points.shape), points)  # new outliers
        kept = (rng.random((count, channels)) >= _DROPOUT) / (1 - _DROPOUT)
        mask = (pairs.split.labels[chosen] >= 0) & (abs(points / side - 0.5) <= 0.5).all(-1)  # some leave the map
        landmarks = np.where(mask, landmarks, -1)
        return Groups(maps, np.float32(sources), np.float32(kept), np.float32(points), mask, landmarks)

    def loss(self, variables: Variables, batch: Groups, step: Array) -> Loss:
        ensemble = Ensemble(self.config.model.adapter, self.config.model.ensemble)
        members: Any = ensemble.apply(
            {"params": variables["params"]["backbone"]}, batch.maps * batch.channels[:, :, None, None], batch.sources
        )
        maps = join(members)
        local, marks = bilinear_sample(maps, batch.points, 1), batch.landmarks

        # Axes 1 and 2 are a pair's source and target.
        asked = (marks >= 0)[:, :, None] & ~np.eye(maps.shape[1], dtype=bool)[..., None]
        same = (marks[:, :, None, :, None] == marks[:, None, :, None, :]) & asked[..., None]
        places = jnp.matmul(same, batch.points[:, None], precision="highest")
        logits = (dense_logits(bilinear_sample(x, batch.points, 1)[:, :, None], x[:, None]) for x in members)
        total = sum(gaussian_target_loss(x, places).sum(where=same.any(-1)) for x in logits) / len(members)
        if (solver := self.config.model.get("solver")) == "partial":
            total += self._partial_loss(variables, local, batch.mask, same)
        elif solver == "landmarks":  # as often as an image is a pair's source
            total += (maps.shape[1] - 1) * self._landmark_loss(variables, maps, local, batch)
        return Loss(total / jnp.maximum(same.sum(), 1), same.sum(), {}, {})

    def _partial_loss(self, variables: Variables, local: Array, mask: Array, same: Array) -> Array:
        """The permutation loss, summed over the points of each pair's first image."""
        pairs = np.transpose(np.triu_indices(mask.shape[1], 1))
        local, mask, target = (
            x.reshape(-1, *x.shape[2:]) for x in (local[:, pairs], mask[:, pairs], same[:, *pairs.T])
        )
        graphs = Graph(None, mask, None, None, None)  # this solver sees no geometry
        solution = self._task.model.apply(variables, PointFeatures(local, None), graphs, method="match").solution
        return permutation_loss(solution.log_probs, target, *sides(mask)) * mask[:, 0].sum()

    def _landmark_loss(self, variables: Variables, maps: Array, local: Array, batch: Groups) -> Array:
        """Each landmark must pick its place out of all the cells, and its point, or none, out of the points."""
        affinity = self._task.model.affinity.bind({"params": variables["params"]["affinity"]})
        by_cell = gaussian_target_loss(dense_logits(affinity.descriptors[batch.landmarks], maps), batch.points)
        own = batch.landmarks[..., None, :] == jnp.arange(affinity.count)[:, None]
        odds = affinity.log_odds(local, batch.mask)
        by_point = jnp.logaddexp(0, jax.nn.logsumexp(odds, -1)).sum() - odds.sum(where=own)
        return by_cell.sum(where=batch.landmarks >= 0) + _CHOICE_WEIGHT * by_point
