"""The built-in data set, which needs no download."""

import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.creatures import SKELETONS, draw_creature
from gmtr_jax.data.record import Record
from gmtr_jax.errors import InputError


class Generated(KeypointBuilder):
    """Four kinds of toy creature. Validation and test are each a sixteenth of the images."""

    THRESHOLD = "image"

    def __init__(self, root: Path, cache: Path, images: int, turn: int) -> None:
        if images < 32 * len(SKELETONS):
            raise InputError(f"data.images must be at least {32 * len(SKELETONS)}, not {images}.")
        self._counts = {"train": images - images // 16 * 2, "validation": images // 16, "test": images // 16}
        self._turn = turn
        super().__init__(root, cache, variant=f"{images}-{turn}")

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        return {split: self._records(split, seed) for seed, split in enumerate(self._counts)}

    def _records(self, split: str, seed: int) -> Iterator[Record]:
        for index in range(self._counts[split]):
            rng = np.random.default_rng([seed, index])
            category = list(SKELETONS)[index % len(SKELETONS)]
            image, points, names = draw_creature(category, rng, self._turn)
            # As in real data, not every part is annotated in every image.
            kept = np.sort(rng.permutation(len(names))[rng.integers(3) :])
            file = io.BytesIO()
            image.save(file, "JPEG", quality=92)
            yield Record(f"{split}_{index}", category, file.getvalue(), points[kept], [names[i] for i in kept])
