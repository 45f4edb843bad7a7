"""WILLOW-ObjectClass (Cho, Alahari and Ponce, Learning Graphs to Match, ICCV 2013)."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import scipy.io

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.record import Record
from gmtr_jax.data.source import Layout, reading
from gmtr_jax.errors import InputError

PHOTOS = {"Car": 40, "Duck": 50, "Face": 108, "Motorbike": 40, "Winebottle": 66}  # without the malformed face
CATEGORIES = tuple(PHOTOS)
TRAINING_IMAGES = 20
_MALFORMED = "image_0160"  # a face with 8 points, so its labels are unknown; the standard split omits it

# The photos that PF-WILLOW took. Cars_027a and Cars_030a are Cars_017b and Cars_004b under other names.
_IN_PF_WILLOW = {
    prefix + suffix
    for prefix, suffixes in {
        "060_00": "00 02 05 10 13 26 30 36 44 71",
        "246_0": "001 002 003 006 010 018 019 021 029 032 038 042 052 056 061 080 090 091 099 100",
        "Cars_0": "00a 01b 04b 06a 07a 08a 08b 09b 13b 14a 14b 15a 17a 17b 19a 19b 22a 27a 28a 28b 30a 31",
        "Motorbikes_0": "01a 02a 03b 04b 07a 10a 10b 11a 15a 20 22 23 24 28 30 32 35 38 39 40",
    }.items()
    for suffix in suffixes.split()
}


def _photos(folder: Path, category: str) -> list[Path]:
    """All of a class's photos, by name. One more or fewer would shift the standard split."""
    photos = [path for path in sorted(folder.glob("[!.]*.png")) if path.stem != _MALFORMED]
    if len(photos) != PHOTOS[category]:
        labelled = {path.stem for path in folder.glob("[!.]*.mat")} - {_MALFORMED}
        lost = sorted(labelled - {path.stem for path in photos})
        example = f" ({lost[0]}.png is missing)" if lost else ""
        raise InputError(
            f"{folder} holds {len(photos)} usable photos{example}, but Willow's {category} class has "
            f"{PHOTOS[category]}, and the standard split needs exactly those. Unpack WILLOW-ObjectClass again."
        )
    return photos


def _record(image: Path, category: str) -> Record:
    """A photo and the ten points in the MATLAB file beside it."""
    with reading(image.with_suffix(".mat")) as path, path.open("rb") as file:
        points = np.asarray(scipy.io.loadmat(file)["pts_coord"]).T
        if points.shape != (10, 2):
            raise ValueError(f"pts_coord has shape {points.T.shape}, not (2, 10)")
    return Record(image.stem, category, image.read_bytes(), points, [str(i) for i in range(10)])


class Willow(KeypointBuilder):
    """Five classes with ten points each. The first 20 photos of a class, by name, are for training.

    `not_in_pf_willow` is for training a model that will be tested on PF-WILLOW. `tuning_train` and `tuning_test`
    part each class's training photos 13 to 7, for choosing settings.
    """

    THRESHOLD = "extent"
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
            records = [_record(path, category) for path in _photos(parts[category], category)]
            train += records[:TRAINING_IMAGES]
            test += records[TRAINING_IMAGES:]
        apart = [record for record in train + test if record.name not in _IN_PF_WILLOW]
        tuning = {
            name: [record for i, record in enumerate(train) if (i % TRAINING_IMAGES >= 13) == held_out]
            for name, held_out in (("tuning_train", False), ("tuning_test", True))
        }
        return {"train": train, "test": test, "not_in_pf_willow": apart, **tuning}
