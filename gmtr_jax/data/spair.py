"""SPair-71k (Min, Lee, Ponce and Cho, arXiv:1908.10543), with its "large" pair lists."""

import collections
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.record import DIFFICULTIES, Record
from gmtr_jax.data.source import Layout, reading
from gmtr_jax.errors import InputError

_LISTS = {"train": "trn.txt", "validation": "val.txt", "test": "test.txt"}
_LINE = re.compile(r"\d+-(\w+)-(\w+):(\w+)")


class Spair(KeypointBuilder):
    """Eighteen classes with up to 30 points, and listed pairs."""

    LISTS_PAIRS = True
    LAYOUT = Layout(
        folders=("SPair-71k",),
        parts=("JPEGImages", "ImageAnnotation", "Layout/large"),
        optional=("PairAnnotation",),
        archives=("spair-71k*",),
        tree="  JPEGImages/<class>/<id>.jpg\n  ImageAnnotation/<class>/<id>.json\n  Layout/large/{trn,val,test}.txt\n"
        "  PairAnnotation/{trn,val,test}/<pair>.json (for results by difficulty)",
        origin="https://cvlab.postech.ac.kr/research/SPair-71k/",
    )

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        lists = {split: parts["Layout/large"] / name for split, name in _LISTS.items()}
        splits = {split: _records(parts, path) for split, path in lists.items() if path.exists()}
        if not splits:
            raise InputError(f"{parts['Layout/large']} holds none of {', '.join(_LISTS.values())}.")
        return splits


def _records(parts: Mapping[str, Path], pair_list: Path) -> Iterator[Record]:
    # One photo can be in two categories, so an object is a (category, photo).
    partners, difficulty = collections.defaultdict(list), collections.defaultdict(list)
    annotations = parts["PairAnnotation"] / pair_list.stem if "PairAnnotation" in parts else None
    with reading(pair_list):
        for number, line in enumerate(pair_list.read_text("utf-8-sig").splitlines(), start=1):
            if match := _LINE.fullmatch(line.strip()):
                source, target, category = match.groups()
                partners[category, source].append((category, target))
                if annotations and annotations.is_dir():
                    difficulty[category, source].append(_difficulty(annotations, match[0]))
            elif line.strip():
                raise ValueError(f"line {number} is not 'number-source-target:class': {line!r}")
        if not partners:
            raise ValueError("it lists no pairs")
    objects = sorted({*partners, *(target for targets in partners.values() for target in targets)})
    positions = {key: position for position, key in enumerate(objects)}

    for category, name in objects:
        with reading(parts["JPEGImages"] / category / f"{name}.jpg") as path:
            image = path.read_bytes()
        with reading(parts["ImageAnnotation"] / category / f"{name}.json") as path:
            annotation = json.loads(path.read_bytes())
            visible = {label: point for label, point in annotation["kps"].items() if point is not None}
            points, box = np.array(list(visible.values()), float), annotation["bndbox"]
        targets = [positions[key] for key in partners[category, name]]
        yield Record(name, category, image, points, list(visible), box, targets, difficulty[category, name])


def _difficulty(folder: Path, line: str) -> list[int]:
    """A pair's file also repeats its two boxes and shared points, which the image files have given."""
    path = folder / f"{line}.json"
    if not path.exists():
        path = path.with_name(path.name.replace(":", "_"))  # as Windows unpacks it
    with reading(path):
        annotation = json.loads(path.read_bytes())
        return [int(annotation[name]) for name in DIFFICULTIES]
