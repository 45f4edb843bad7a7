"""Which pairs an evaluation scores. None of these choices depends on the run's seed."""

import numpy as np
from ml_collections import FrozenConfigDict

from gmtr_jax.data.builder import Prepared
from gmtr_jax.data.catalogue import PUBLISHED_COUNTS
from gmtr_jax.data.pairs import Pairs, Selection

NAMES = ("all", "sampled")
_AFFORDABLE = 100_000  # a published data set with up to this many pairs is always scored on all; VOC has 89,757


def select(candidates: Pairs, protocol: str, per_class: int) -> Selection:
    return candidates.all() if protocol == "all" else candidates.sample(np.random.default_rng(0), per_class)


def selections(candidates: Pairs, data: Prepared, split: str, settings: FrozenConfigDict) -> dict[str, Selection]:
    """The pairs of every protocol that is reported. Those of "all", if it is among them, include the others."""
    found = {"sampled": select(candidates, "sampled", settings.pairs_per_class)}
    if settings.protocol == "all" or (data.name in PUBLISHED_COUNTS and len(candidates) <= _AFFORDABLE):
        found = {"all": candidates.all(), **found}
    if "all" in found and data.lists_pairs and "train" in data.splits and split != "train":
        # PF-PASCAL's standard split has most of its test photos in the training list too.
        trained_on = [example["name"].decode() for example in data.annotations("train")]
        unseen = ~np.isin(candidates.split.names, trained_on)[found["all"].pairs].any(1)
        if unseen.any() and not unseen.all():
            found["without_training_photos"] = Selection(found["all"].pairs[unseen], 0)
    return found


def describe(candidates: Pairs, selection: Selection, settings: FrozenConfigDict) -> str:
    words = "all pairs" if settings.protocol == "all" else f"sampled, up to {settings.pairs_per_class} a class"
    if selection.left_out:
        words += f", less {selection.left_out} that share fewer than {candidates.min_points} points"
    return words


def rows_of(some: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Where each of `some` stands among `pairs`."""
    wanted, keys = (x[:, 0].astype(np.int64) * (pairs.max() + 1) + x[:, 1] for x in (some, pairs))
    order = np.argsort(keys)
    return order[np.searchsorted(keys, wanted, sorter=order)]
