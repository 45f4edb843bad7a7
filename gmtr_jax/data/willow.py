"""WILLOW-ObjectClass (Cho, Alahari and Ponce, Learning Graphs to Match, ICCV 2013)."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import scipy.io

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.record import Record
from gmtr_jax.data.source import Layout, reading
from gmtr_jax.errors import InputError

CATEGORIES = ("Car", "Duck", "Face", "Motorbike", "Winebottle")
TRAINING_IMAGES = 20
_MALFORMED = "image_0160"  # a face with 8 points, so its labels are unknown; the standard split omits it


def read_photo(image: Path, category: str) -> Record:
    """A photo and the ten points in the MATLAB file beside it."""
    with reading(image.with_suffix(".mat")) as path, path.open("rb") as file:
        points = np.asarray(scipy.io.loadmat(file)["pts_coord"]).T
        if points.shape != (10, 2):
            raise ValueError(f"pts_coord has shape {points.T.shape}, not (2, 10)")
    return Record(image.stem, category, image.read_bytes(), points, [str(i) for i in range(10)])


class Willow(KeypointBuilder):
    """Five classes with ten points each. The first 20 photos of a class, by name, are for training."""

    LAYOUT = Layout(
        folders=("WILLOW-ObjectClass", "WillowObject/WILLOW-ObjectClass", "WillowObject"),
        parts=CATEGORIES,
        archives=("willow-objectclass*",),
        tree="  {Car,Duck,Face,Motorbike,Winebottle}/<name>.png and <name>.mat",
        origin="https://www.di.ens.fr/willow/research/graphlearning/",
    )

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        train, test = [], []
        for category in CATEGORIES:
            photos = [path for path in sorted(parts[category].glob("[!.]*.png")) if path.stem != _MALFORMED]
            if len(photos) < TRAINING_IMAGES + 2:
                raise InputError(
                    f"{parts[category]} holds {len(photos)} PNG photos, too few for {TRAINING_IMAGES} training "
                    f"photos and a test pair. The full set has 40 or more in each class."
                )
            records = [read_photo(path, category) for path in photos]
            train += records[:TRAINING_IMAGES]
            test += records[TRAINING_IMAGES:]
        return {"train": train, "test": test}
