"""Graph matching as a task: batches of keypoint graphs, the permutation losses and accuracy."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax import Array
from jaxtyping import Int, UInt8
from ml_collections import ConfigDict

from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.data.split import Split
from gmtr_jax.errors import choose
from gmtr_jax.matching.graph import Graph, build_graph
from gmtr_jax.matching.losses import entropy_schedule, permutation_loss
from gmtr_jax.models import Variables
from gmtr_jax.ops import hungarian
from gmtr_jax.plots import Panel, draw_matches, save_figure
from gmtr_jax.training.pair_task import PairTask, class_means
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.task import Result


class MatchingBatch(NamedTuple):
    images: UInt8[np.ndarray, "batch 2 h w 3"]
    graphs: Graph
    partners: Int[np.ndarray, "batch n"]


class MatchingTask(PairTask):
    def __init__(self, config: ConfigDict, devices: Devices) -> None:
        self._entropy = choose("train.loss", config.train.loss, {"permutation": 0, "entropy_permutation": 1})
        super().__init__(config, devices)
        self._encode = jax.jit(self._encode_images)
        self._match = jax.jit(self._match_encoded)

    def init(self, key: Array) -> Variables:
        size = self.config.model.image_size
        graphs = build_graph(np.zeros((1, 2, 1, 2)), np.ones((1, 2, 1), bool))
        return self.model.init(key, jnp.zeros((1, 2, size, size, 3), jnp.uint8), graphs)

    @functools.cached_property
    def _length(self) -> int:
        """One padded length for all training batches, so that the step compiles once."""
        return self.pairs("train").longest()

    def batch(self, step: int) -> MatchingBatch:
        split, pairs = self.pairs("train").split, self.training_pairs(step)
        shared = split.shared_points(pairs, self._length)
        return MatchingBatch(split.images(pairs), build_graph(shared.points, shared.mask), shared.partners)

    def loss(
        self, variables: Variables, batch: MatchingBatch, step: Array
    ) -> tuple[Array, dict[str, Array], Variables]:
        log_probs = self.model.apply(variables, batch.images, batch.graphs)
        rows, cols = batch.graphs.mask[:, 0], batch.graphs.mask[:, 1]
        target = batch.partners[..., None] == jnp.arange(cols.shape[-1])
        loss = permutation_loss(log_probs, target, rows, cols, self._entropy * entropy_schedule(step))
        return loss, {"accuracy": 100 * (log_probs.argmax(-1) == batch.partners).mean(where=rows)}, {}

    def evaluate(self, variables: Variables, split: str) -> Result:
        (pairs, left_out), protocol = self.evaluation_pairs(split)
        images = self.pairs(split).split
        found, truth = self.predict(variables, images, pairs)
        per_class = class_means(images, pairs, (found == truth).mean(1, where=truth >= 0))
        value = float(np.mean(list(per_class.values())))
        protocol += "; shared points only; mean over classes"
        return Result("accuracy", value, per_class, len(pairs), protocol, {"pairs_left_out": left_out})

    def plot(self, variables: Variables, split: str, workdir: epath.Path) -> None:
        images, pairs = self.pairs(split).split, self.examples(split)
        shared = images.shared_points(pairs, images.max_points)
        panels = []
        for i, (found, truth) in enumerate(zip(*self.predict(variables, images, pairs), strict=True)):
            (a, b), valid = shared.points[i], truth >= 0
            title = images.categories[images.category[pairs[i, 0]]]
            panels.append(
                Panel(*images.images(pairs[i]), a[valid], b[found[valid]], (found == truth)[valid], title)
            )
        save_figure(draw_matches(panels), workdir / "matches.png")

    def predict(self, variables: Variables, split: Split, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The found and the true partner of each shared point, padded with -1. Encodes each image once."""
        on_cpu = jax.default_backend() == "cpu"
        used, rows = np.unique(pairs, return_inverse=True)
        encoded = self.devices.map(
            functools.partial(self._encode, variables),
            lambda indices: (split.images(indices), split.points[indices]),
            used,
            size=8 if on_cpu else 64,
        )
        # The table's length is part of the compiled program, so it is the same for any pairs of the split.
        table = jax.tree.map(
            lambda x: np.pad(x, [(0, len(split) - len(x))] + [(0, 0)] * (x.ndim - 1)), encoded
        )
        table = jax.device_put(table, self.devices.replicated)

        # The solver's work grows with the square of the padding, so pairs are grouped by size.
        lengths = np.minimum(-(-split.shared_counts(pairs) // 8) * 8, split.max_points)
        found, truth = np.full((2, len(pairs), split.max_points), -1, np.int32)
        for length in np.unique(lengths).tolist():

            def make_batch(chosen: np.ndarray, length: int = length) -> tuple[np.ndarray, np.ndarray, Graph]:
                shared = split.shared_points(pairs[chosen], length)
                truth[chosen, :length] = shared.partners
                return rows[chosen], shared.slots, build_graph(shared.points, shared.mask)

            (chosen,) = np.nonzero(lengths == length)
            size = int(np.clip((2**11 if on_cpu else 2**16) // length**2, 1, 128))
            probs = self.devices.map(
                functools.partial(self._match, variables, table), make_batch, chosen, size
            )
            valid = truth[chosen, :length] >= 0
            found[chosen, :length] = hungarian(probs, valid, valid)
        return found, truth

    def _encode_images(self, variables: Variables, batch: tuple[Array, Array]) -> PointFeatures:
        return self.model.apply(variables, *batch, method="encode")

    def _match_encoded(
        self, variables: Variables, table: PointFeatures, batch: tuple[Array, Array, Graph]
    ) -> Array:
        rows, slots, graphs = batch
        features = PointFeatures(table.local[rows[..., None], slots], table.summary[rows])
        return jnp.exp(self.model.apply(variables, features, graphs, method="match"))
