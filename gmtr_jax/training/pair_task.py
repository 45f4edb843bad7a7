"""What the tasks on pairs of images share: their data, their choice of pairs, and encoding each image once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from gmtr_jax.data import catalogue
from gmtr_jax.data.builder import Prepared
from gmtr_jax.data.pairs import Pairs, Selection
from gmtr_jax.data.split import Split
from gmtr_jax.errors import choose
from gmtr_jax.models import build_model, preprocessing
from gmtr_jax.training.hosts import all_agree, is_chief
from gmtr_jax.training.sharding import Devices

_BLOCK = 8
TABLE_BYTES = 2 * 2**30  # for encoded images; beyond it, some are encoded more than once


class PairTask:
    def __init__(self, config: ConfigDict, devices: Devices) -> None:
        self.config, self.devices = config, devices
        self.on_cpu = jax.default_backend() == "cpu"
        self._sampled = choose("eval.protocol", config.eval.protocol, {"all": False, "sampled": True})
        self._prepare = functools.cache(self._prepare_data)
        self._open = functools.cache(self._open_split)

    @functools.cached_property
    def model(self) -> Any:
        """Built on first use, when the weights or the workdir have completed the backbone's settings."""
        return build_model(self.config.model)

    def data(self, held_out: bool) -> Prepared:
        return self._prepare((held_out and self.config.data.test_name) or self.config.data.name)

    def pairs(self, split: str, held_out: bool) -> Pairs:
        return self._open(self.data(held_out), split)

    def require(self, split: str, held_out: bool) -> None:
        self.pairs(split, held_out)

    def identity(self) -> str:
        return self.data(held_out=False).digest

    @functools.cached_property
    def training(self) -> tuple[Pairs, int]:
        """The training pairs, and one padded length for all their batches, so that the step compiles once."""
        pairs = self.pairs(self.config.data.train_split, held_out=False)
        return pairs, pairs.split.max_points if self.config.data.get("unfiltered") else pairs.longest()

    def draw(self, step: int, rows: np.ndarray, either_way: bool = False) -> np.ndarray:
        """Those rows of a step's pairs. Each block of rows has its own seed, so a host draws only its own."""
        train, drawn = self.config.train, np.zeros((self.config.train.batch_size, 2), int)
        for block in np.unique(rows // _BLOCK).tolist():
            own = drawn[block * _BLOCK :][:_BLOCK]
            choice, direction = (np.random.default_rng([self.config.seed, step, use, block]) for use in (0, 1))
            own[:] = self.training[0].draw(choice, len(own), train.balance_classes)
            if either_way:
                direction.permuted(own, axis=1, out=own)
        return drawn[rows]

    def select(self, pairs: Pairs) -> tuple[Selection, str]:
        """The pairs to score, which do not depend on the run's seed, and the name of that protocol."""
        per_class = self.config.eval.pairs_per_class
        if self._sampled:
            selection, name = (pairs.sample(np.random.default_rng(0), per_class), f"sampled, up to {per_class} a class")
        else:
            selection, name = pairs.all(), "all pairs"
        if selection.left_out:
            name += f", less {selection.left_out} that share fewer than {pairs.min_points} points"
        return selection, name

    def examples(self, pairs: Pairs, count: int) -> np.ndarray:
        """A few pairs for the pictures, spread over the classes."""
        drawn = pairs.sample(np.random.default_rng(0), -(-count // len(pairs.split.categories))).pairs
        return drawn[np.unique(np.linspace(0, len(drawn) - 1, count).astype(int))]

    def encoded(
        self, encode: Callable[[Any], Any], inputs: Callable[[np.ndarray], Any], split: Split, pairs: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
        """Groups of pairs: their numbers, their images' rows in a table of encodings, and that table.

        `encode` is compiled, and takes `inputs(image numbers)`.
        There is one group, and each image is encoded once, unless the table would outgrow `TABLE_BYTES`.
        """
        size = 4 if self.on_cpu else max(1, 64 // self.devices.count)
        one = jax.eval_shape(encode, inputs(pairs[0, :1].repeat(size * self.devices.count)))
        # The table's length is part of the compiled program, so it is the same for any pairs of the split.
        capacity = min(
            len(split), max(2, TABLE_BYTES // sum(x.size // len(x) * x.dtype.itemsize for x in jax.tree.leaves(one)))
        )
        place = np.argsort(np.argsort(split.category, kind="stable"))  # classmates share blocks
        blocks = np.sort(place[pairs] // (capacity // 2 if capacity < len(split) else capacity))
        groups = blocks[:, 0] * len(split) + blocks[:, 1]
        order = np.argsort(groups, kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            used, rows = np.unique(pairs[chosen], return_inverse=True)
            table = self.devices.map(encode, inputs, used, size)
            table = jax.tree.map(lambda x: np.pad(x, [(0, capacity - len(x))] + [(0, 0)] * (x.ndim - 1)), table)
            yield chosen, rows, self.devices.place(table)

    def _prepare_data(self, name: str) -> Prepared:
        """Hosts that may depend on the shared copy wait until the first has put it there."""
        if self.config.data.shared and not is_chief():
            all_agree("shared")
        prepared = catalogue.prepare(self.config.data, name)
        if self.config.data.shared and is_chief():
            all_agree("shared")
        return prepared

    def _open_split(self, data: Prepared, name: str) -> Pairs:
        split = Split(
            data, name, preprocessing(self.config.model), self.config.data.blank, self.config.data.get("outliers", 0)
        )
        return Pairs(split, self.config.data.min_points)


def class_means(split: Split, pairs: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """The mean of the pairs' scores in each class that has any, in percent."""
    category = split.category[pairs[:, 0]]
    return {split.categories[c]: 100 * float(scores[category == c].mean()) for c in np.unique(category)}
