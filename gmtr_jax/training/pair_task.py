"""What the tasks on pairs of images share: their model, their data and their choice of pairs."""

import functools
from collections.abc import Callable

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from gmtr_jax.data import catalogue
from gmtr_jax.data.pairs import Pairs, Selection
from gmtr_jax.data.split import Split
from gmtr_jax.errors import choose
from gmtr_jax.models import build_model, preprocessing
from gmtr_jax.training.sharding import Devices


class PairTask:
    def __init__(self, config: ConfigDict, devices: Devices) -> None:
        self.config, self.devices = config, devices
        self._sampled = choose("eval.protocol", config.eval.protocol, {"all": False, "sampled": True})
        self._builder = catalogue.prepare(config.data)
        self.pairs: Callable[[str], Pairs] = functools.cache(self._open)

    @functools.cached_property
    def model(self) -> nn.Module:
        """Built on first use, when the weights or the workdir have completed the backbone's settings."""
        return build_model(self.config.model)

    def splits(self) -> list[str]:
        return list(self._builder.info.splits)

    def training_pairs(self, step: int) -> np.ndarray:
        rng = np.random.default_rng([self.config.seed, step])
        return self.pairs("train").draw(rng, self.config.train.batch_size)

    def evaluation_pairs(self, split: str) -> tuple[Selection, str]:
        """The pairs to score, which do not depend on the run's seed, and the name of that protocol."""
        pairs, per_class = self.pairs(split), self.config.eval.pairs_per_class
        if self._sampled:
            selection, name = (
                pairs.sample(np.random.default_rng(0), per_class),
                f"sampled, up to {per_class} a class",
            )
        else:
            selection, name = pairs.all(), "all pairs"
        if selection.left_out:
            name += f", less {selection.left_out} that share fewer than {pairs.min_points} points"
        return selection, name

    def examples(self, split: str, count: int = 6) -> np.ndarray:
        """A few pairs for the pictures, spread over the classes."""
        pairs = self.pairs(split)
        drawn = pairs.sample(np.random.default_rng(0), -(-count // len(pairs.split.categories))).pairs
        return drawn[np.unique(np.linspace(0, len(drawn) - 1, count).astype(int))]

    def _open(self, name: str) -> Pairs:
        split = Split(self._builder, name, preprocessing(self.config.model), self.config.data.blank)
        return Pairs(split, self.config.data.min_points)


def class_means(split: Split, pairs: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """The mean of the pairs' scores in each class that has any, in percent."""
    category = split.category[pairs[:, 0]]
    return {split.categories[c]: 100 * float(scores[category == c].mean()) for c in np.unique(category)}
