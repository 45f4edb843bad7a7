"""Graph matching as a task: batches of keypoint graphs, the three losses, and accuracy."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, UInt8
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.data.split import Split
from gmtr_jax.errors import InputError, choose
from gmtr_jax.io.plots import PICTURE_SIZE, Panel, draw_matches
from gmtr_jax.matching.discrete import black_box_loss
from gmtr_jax.matching.graph import Graph, build_graph, sides
from gmtr_jax.matching.losses import entropy_schedule, permutation_loss
from gmtr_jax.matching.model import decide
from gmtr_jax.matching.solver import Solution
from gmtr_jax.models import Variables
from gmtr_jax.training.metrics import auroc
from gmtr_jax.training.pair_task import PairTask, class_means
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.task import Loss, Result

_SCORES_AT_ONCE = 2**22  # bounds the memory of those that wait on the host for rounding


class MatchingBatch(NamedTuple):
    images: UInt8[np.ndarray, "batch 2 h w 3"]
    graphs: Graph
    partners: Int[np.ndarray, "batch n"]


class Answers(NamedTuple):
    """For each point that a pair's first image keeps. Padding has no partner, found or true."""

    found: Int[np.ndarray, "pairs n"]
    truth: Int[np.ndarray, "pairs n"]
    confidence: np.ndarray


def _mean(per_class: dict[str, float]) -> float:
    return float(np.mean([*per_class.values()]))


class MatchingTask(PairTask):
    def __init__(self, config: ConfigDict, devices: Devices) -> None:
        super().__init__(config, devices)
        entropies = {"permutation": False, "entropy_permutation": True, "hamming": False}
        self._entropy = choose("train.loss", config.train.loss, entropies)
        if config.train.steps and (config.train.loss == "hamming") != (config.model.solver == "discrete"):
            raise InputError("train.loss=hamming and model.solver=discrete go together, and with nothing else.")
        self._unfiltered = config.data.unfiltered
        if config.data.outliers and not self._unfiltered:
            raise InputError("data.outliers needs data.unfiltered, or the filter would remove them.")
        self._encode, self._match = (
            devices.jit(self.encode, static_argnums=0),
            devices.jit(self.match, static_argnums=0),
        )

    def batch(self, step: int, rows: np.ndarray) -> MatchingBatch:
        (pairs, length), drawn = self.training, self.draw(step, rows)
        shared = pairs.split.shared_points(drawn, length, self._unfiltered)
        graphs = build_graph(shared.points, shared.mask, pairs.split.aspects[drawn])
        return MatchingBatch(pairs.split.images(drawn), graphs, shared.partners)

    def loss(self, variables: Variables, batch: MatchingBatch, step: Array) -> Loss:
        (solution, affinities), updated = self.model.apply(variables, *batch[:2], True, mutable="batch_stats")
        rows, cols = sides(batch.graphs.mask)
        target = batch.partners[..., None] == jnp.arange(cols.shape[-1])
        metrics = {"accuracy": 100 * (solution.log_probs.argmax(-1) == batch.partners).mean(where=batch.partners >= 0)}
        if self.config.train.loss == "hamming":
            return Loss(black_box_loss(affinities, *sides(batch.graphs), target), len(target), metrics, updated)
        value = permutation_loss(solution.log_probs, target, rows, cols, self._entropy * entropy_schedule(step))
        return Loss(value, rows.sum(), metrics, updated)

    def evaluate(self, variables: Variables, split: str, held_out: bool) -> Result:
        candidates = self.pairs(split, held_out)
        (pairs, left_out), protocol = self.select(candidates)
        found, truth, confidence = self.predict(variables, candidates.split, pairs)
        right, answered, partnered = (found == truth) & (truth >= 0), found >= 0, truth >= 0
        details = {
            "data": self.data(held_out).name,
            "pairs_left_out": left_out,
            "confidence_auroc": auroc(confidence[answered], right[answered]),
        }

        def by_class(counts: np.ndarray) -> dict[str, float]:
            return class_means(candidates.split, pairs, right.sum(1) / np.maximum(counts, 1))

        metric, per_class, points = "accuracy", by_class(partnered.sum(1)), "shared points only"
        if self._unfiltered:
            details |= {"precision": _mean(by_class(answered.sum(1))), "recall": _mean(per_class)}
            metric, per_class = "F1", by_class((answered.sum(1) + partnered.sum(1)) / 2)
            points = f"all points, and {self.config.data.outliers} random outliers in each image"
        return Result(
            metric, _mean(per_class), per_class, len(pairs), f"{protocol}; {points}; mean over classes", details
        )

    def plots(self, variables: Variables, split: str) -> dict[str, Figure]:
        candidates = self.pairs(split, held_out=True)
        images, pairs = candidates.split, self.examples(candidates, 6)
        points = (
            images.shared_points(pairs, images.max_points, self._unfiltered).points
            * PICTURE_SIZE
            / images.preprocessing.size
        )
        panels = []
        for pair, (a, b), found, truth, _ in zip(pairs, points, *self.predict(variables, images, pairs), strict=True):
            right, drawn = found == truth, found >= 0
            title = f"{images.categories[images.category[pair[0]]]}: {right[drawn].sum()} of {(truth >= 0).sum()} right"
            first, second = (images.picture(index, PICTURE_SIZE) for index in pair)
            panels.append(Panel(first, second, a[drawn], b[found[drawn]], title, right[drawn]))
        return {"matches.png": draw_matches(panels)}

    def predict(self, variables: Variables, split: Split, pairs: np.ndarray) -> Answers:
        shape = len(pairs), split.max_points
        answers = Answers(np.full(shape, -1, np.int16), np.full(shape, -1, np.int16), np.zeros(shape, np.float32))
        # Where no pair drops a point, an image has one graph, and the costly spline layers too run once for it.
        real = split.labels >= 0
        counts = real.sum(1)[pairs]
        kept = counts if self._unfiltered else split.shared_counts(pairs)[:, None]
        whole = bool((kept == counts).all())

        def inputs(indices: np.ndarray) -> tuple[np.ndarray, Graph]:
            return split.images(indices), build_graph(split.points[indices], real[indices])

        for group, rows, table in self.encoded(functools.partial(self._encode, whole, variables), inputs, split, pairs):
            # The solver's work grows with the square of the padding, so pairs are batched by size.
            lengths = np.minimum(-(-kept[group].max(1) // 8) * 8, split.max_points)
            for length in np.unique(lengths).tolist():

                def make_batch(items: np.ndarray, length: int = length) -> tuple[np.ndarray, np.ndarray, Graph]:
                    shared = split.shared_points(items[:, 0], length, self._unfiltered)
                    return (
                        items[:, 1],
                        shared.slots,
                        build_graph(shared.points, shared.mask, split.aspects[items[:, 0]]),
                    )

                size = int(np.clip((2**11 if self.on_cpu else 2**16) // length**2, 1, 128))
                (alike,) = np.nonzero(lengths == length)
                for part in np.array_split(alike, -(-len(alike) * length**2 // _SCORES_AT_ONCE)):
                    chosen, match = group[part], functools.partial(self._match, whole, variables, table)
                    solution = self.devices.map(match, make_batch, np.stack([pairs[chosen], rows[part]], 1), size)
                    shared = split.shared_points(pairs[chosen], length, self._unfiltered)
                    answers.found[chosen, :length], answers.confidence[chosen, :length] = decide(solution, shared.mask)
                    answers.truth[chosen, :length] = shared.partners
        return answers

    def encode(self, refine: bool, variables: Variables, batch: tuple[Array, Graph]) -> PointFeatures:
        images, graphs = batch
        features = self.model.apply(variables, images, graphs.points, method="encode")
        return self.model.apply(variables, features, graphs, method="refine") if refine else features

    def match(
        self, refined: bool, variables: Variables, table: PointFeatures, batch: tuple[Array, Array, Graph]
    ) -> Solution:
        rows, slots, graphs = batch
        features = PointFeatures(table.local[rows[..., None], slots], table.summary[rows])
        return self.model.apply(variables, features, graphs, refined, method="match").solution
