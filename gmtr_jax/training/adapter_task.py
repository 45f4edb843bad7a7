"""Training an adapter on a frozen backbone's cached maps, from groups of images with all their pairs."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from gmtr_jax.arrays import AnyArray
from gmtr_jax.backbones.adapter import Adapter
from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.data.split import FIRST_OUTLIER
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

CACHE_BYTES = 8 * 2**30
_WARP, _SHIFT, _DROPOUT = 0.25, 2.0, 0.3  # the most that a map is stretched, and shifted in cells; channels dropped


class Groups(NamedTuple):
    """Images of one class a row. Their maps are augmented on the device; their points, in cells, already are."""

    maps: Float[AnyArray, "batch k side side c"]
    sources: Float[AnyArray, "batch k cells 2"]  # where each cell of the augmented map is read
    channels: Float[AnyArray, "batch k c"]  # 0 for those that are dropped
    points: Float[AnyArray, "batch k n 2"]
    labels: Int[AnyArray, "batch k n"]


class AdapterTask:
    """It takes over the batches and the loss of an ordinary task, which still evaluates."""

    def __init__(self, task: MatchingTask | TransferTask) -> None:
        self._task, self.config = task, task.config
        self.require, self.identity, self.evaluate, self.plots = task.require, task.identity, task.evaluate, task.plots

    def cache_maps(self, variables: Variables) -> None:
        """Encodes each training image, once. Every host keeps all the maps."""
        split, devices, network = self._task.training[0].split, self._task.devices, frozen_network(self.config.model)
        encode = devices.jit(lambda weights, images: unit(network.apply(weights, images).last).astype(jnp.float16))
        encode = functools.partial(encode, devices.gather(variables["frozen"]["backbone"]["weights"]))
        if (size := 2 * len(split) * jax.eval_shape(encode, split.images([0])).size) > CACHE_BYTES:
            raise InputError(
                f"The training images' features would take {size / 2**30:.1f} GiB, and the limit is "
                f"{CACHE_BYTES >> 30}. Lower model.image_size."
            )
        self._maps = devices.map(encode, split.images, np.arange(len(split)), 2 if self._task.on_cpu else 16)

    def batch(self, step: int, rows: np.ndarray) -> Groups:
        groups = [self._group(np.random.default_rng([self.config.seed, step, row])) for row in rows]
        return jax.tree.map(lambda *x: np.stack(x), *groups)

    def _group(self, rng: np.random.Generator) -> Groups:
        pairs, count, (_, side, _, channels) = self._task.training[0], self.config.train.group_size, self._maps.shape
        chosen = pairs.draw_group(rng, count, self.config.train.balance_classes)
        warp = np.eye(2) + _WARP * rng.uniform(-1, 1, (count, 2, 2)) * [[1, 0.5], [0.5, 1]]
        centre = side / 2 + rng.uniform(-_SHIFT, _SHIFT, (count, 1, 2))
        sources = (cell_indices(side**2) + 0.5 - centre) @ np.linalg.inv(warp) + side / 2
        points = (pairs.split.points[chosen] / self.config.model.image_size - 0.5) * side @ warp + centre
        labels = pairs.split.labels[chosen]
        points = np.where(labels[..., None] >= FIRST_OUTLIER, rng.uniform(0, side, points.shape), points)  # new ones
        kept = (rng.random((count, channels)) >= _DROPOUT) / (1 - _DROPOUT)
        return Groups(self._maps[chosen], np.float32(sources), np.float32(kept), np.float32(points), labels)

    def loss(self, variables: Variables, batch: Groups, step: Array) -> Loss:
        maps = bilinear_sample(batch.maps, batch.sources, 1) * batch.channels[:, :, None]
        weights = {"params": variables["params"]["backbone"]["adapter"]}
        maps = jnp.asarray(Adapter(self.config.model.adapter).apply(weights, maps.reshape(batch.maps.shape)))

        # Axes 1 and 2 are a pair's source and target.
        labels, others = batch.labels, ~np.eye(maps.shape[1], dtype=bool)[..., None]
        real = (labels >= 0) & (labels < FIRST_OUTLIER)
        same = (labels[:, :, None, :, None] == labels[:, None, :, None, :]) & (real[:, :, None] & others)[..., None]
        places = jnp.matmul(same, batch.points[:, None], precision="highest")
        logits = dense_logits(maps[:, :, None], maps[:, None], batch.points[:, :, None])
        count = same.sum()
        value = gaussian_target_loss(logits, places).sum(where=same.any(-1)) / jnp.maximum(count, 1)
        if self.config.model.get("solver") == "partial":
            value += self._partial_loss(variables, bilinear_sample(maps, batch.points, 1), labels >= 0, same)
        return Loss(value, count, {}, {})

    def _partial_loss(self, variables: Variables, local: Array, mask: Array, same: Array) -> Array:
        pairs = np.transpose(np.triu_indices(mask.shape[1], 1))
        local, mask, target = (
            x.reshape(-1, *x.shape[2:]) for x in (local[:, pairs], mask[:, pairs], same[:, *pairs.T])
        )
        graphs = Graph(None, mask, None, None, None)  # this solver sees no geometry
        solution = self._task.model.apply(variables, PointFeatures(local, None), graphs, method="match").solution
        return permutation_loss(solution.log_probs, target, *sides(mask))
