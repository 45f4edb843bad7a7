"""CUB-200-2011 (Wah, Branson, Welinder, Perona and Belongie, Caltech 2011), in its original layout."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.record import Record
from gmtr_jax.data.source import Layout, reading

_NAMES, _SPLITS, _BOXES = "images.txt", "train_test_split.txt", "bounding_boxes.txt"
_PARTS, _PLACES = "parts/parts.txt", "parts/part_locs.txt"


class Cub(KeypointBuilder):
    """Birds with up to 15 parts. All species are one class, so a pair is any two birds."""

    LAYOUT = Layout(
        folders=("CUB_200_2011", "CUB_200_2011/CUB_200_2011"),
        parts=("images", _NAMES, _SPLITS, _BOXES, _PARTS, _PLACES),
        archives=("cub_200_2011*",),
        tree=f"  images/<species>/<name>.jpg\n  {_NAMES}, {_SPLITS}, {_BOXES}\n  {_PARTS}, {_PLACES}",
        origin="https://www.vision.caltech.edu/datasets/cub_200_2011/",
    )

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        files, flags, boxes, part_names = (dict(_lines(parts[name])) for name in (_NAMES, _SPLITS, _BOXES, _PARTS))
        points: dict[str, dict[str, tuple[float, float]]] = collections.defaultdict(dict)
        with reading(parts[_PLACES]) as path:
            for image, rest in _lines(path):
                part, x, y, visible = rest.split()
                own = points[image]  # also of an image whose parts are all hidden
                if int(visible):
                    own[part_names[part]] = float(x), float(y)
        for name, listed in (_SPLITS, flags), (_BOXES, boxes), (_PLACES, points):
            with reading(parts[name]):
                if missing := [image for image in files if image not in listed]:
                    raise ValueError(f"it has no line for image {missing[0]} of {_NAMES}")

        def record(image: str) -> Record:
            with reading(parts[_BOXES]):
                left, top, width, height = map(float, boxes[image].split())
            with reading(parts["images"] / files[image]) as path:
                places, box = np.array([*points[image].values()]), (left, top, left + width, top + height)
                return Record(path.stem, "bird", path.read_bytes(), places, list(points[image]), box)

        splits: dict[str, list[str]] = {}
        for image in files:
            splits.setdefault("train" if flags[image] == "1" else "test", []).append(image)
        return {split: map(record, images) for split, images in splits.items()}


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's id, and the rest of it."""
    with reading(path):
        for line in filter(str.strip, path.read_text("utf-8-sig").splitlines()):
            key, rest = line.split(maxsplit=1)
            yield key, rest.strip()
