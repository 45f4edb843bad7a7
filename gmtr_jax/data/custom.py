"""Your own data: a CSV of `image, keypoint, x, y`, or a COCO keypoints file."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from gmtr_jax.data.annotations import Annotation, read_csv
from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.coco import read_coco
from gmtr_jax.data.images import CORNER_PROBLEM, check_geometry, check_units, huddle_in_corner, opened, shown_size
from gmtr_jax.data.record import MAX_POINTS, Record
from gmtr_jax.data.source import MissingDataError, fingerprint
from gmtr_jax.errors import InputError

HELD_OUT = 0.2
HOLD_OUT_FROM = 15  # images of a class; a fifth of fewer would be too small a test to be worth their loss
_PAIR = 2  # the fewest images that a split can use


class Custom(KeypointBuilder):
    """Objects from the user's annotation file. Without a split column, a fifth of the images are for testing."""

    THRESHOLD = "extent"

    def __init__(self, root: Path, cache: Path, annotations: str, image_folder: str, hold_out_from: int) -> None:
        """Without given splits, a class gives up images for testing if it has at least `hold_out_from`."""
        if hold_out_from < 2 * _PAIR:
            raise InputError(f"data.hold_out_from must be at least {2 * _PAIR}, a pair on each side.")
        if not annotations:
            raise InputError("Name your CSV or COCO file with --config.data.annotations=FILE.")
        path = Path(annotations).expanduser()
        path = path if path.exists() else root / path
        if not path.is_file():
            raise MissingDataError(f"There is no annotation file {annotations}, here or in {root}.")
        folder = Path(image_folder).expanduser() if image_folder else path.parent
        read_objects = read_coco if path.suffix.lower() == ".json" else read_csv
        self._objects = read_objects(path, folder.resolve())
        self._hold_out_from = hold_out_from
        if not self._objects:
            raise InputError(f"{path} holds no visible keypoints.")
        for item in self._objects:
            if not item.image.is_file():
                raise InputError(f"{item.origin}: there is no {item.image}. See --config.data.image_folder.")
        files = fingerprint({item.image for item in self._objects}, path.read_bytes())
        super().__init__(root, cache, f"{files}-{hold_out_from}")

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        _check_not_all_in_corner(self._objects)
        splits: dict[str, list[Annotation]] = {}
        for item, split in zip(self._objects, _assign_splits(self._objects, self._hold_out_from), strict=True):
            splits.setdefault(split, []).append(item)
        return {split: map(_record, items) for split, items in splits.items()}


def _assign_splits(objects: list[Annotation], hold_out_from: int) -> list[str]:
    """A picture is known by its content, so that neither its other objects nor its copies cross a split."""
    digests = {path: hashlib.sha256(path.read_bytes()).digest() for path in {item.image for item in objects}}
    sides: dict[bytes, str] = {}
    if any(item.split for item in objects):
        for item in objects:
            if not item.split:
                raise InputError(f"{item.origin}: the split is missing, though other rows have one.")
            if (other := sides.setdefault(digests[item.image], item.split)) != item.split:
                raise InputError(f"{item.origin}: {item.image.name}, or a copy of it, is in the {other} split too.")
    else:
        by_category: dict[str, set[bytes]] = {}
        for item in objects:
            by_category.setdefault(item.category, set()).add(digests[item.image])
        for pictures in sorted(map(sorted, by_category.values()), key=lambda x: (len(x), x)):
            wanted = max(_PAIR, round(HELD_OUT * len(pictures))) if len(pictures) >= hold_out_from else 0
            wanted -= sum(sides.get(picture) == "test" for picture in pictures)
            free = [picture for picture in pictures if picture not in sides]
            sides |= {picture: "test" if rank < wanted else "train" for rank, picture in enumerate(free)}
    return [sides[digests[item.image]] for item in objects]


def _image_size(item: Annotation) -> tuple[int, int]:
    with opened(item.image, f"{item.image} ({item.origin})") as image:
        return shown_size(image)


def _xy(item: Annotation) -> np.ndarray:
    return np.array([(x, y) for x, y, _ in item.points.values()])


def _check_not_all_in_corner(objects: list[Annotation]) -> None:
    """One small object may well lie in the corner of its image. If all do, the unit is wrong."""
    telling = [item for item in objects if len(item.points) > 1]
    if telling and all(huddle_in_corner(_xy(item), _image_size(item)) for item in telling):
        raise InputError(f"{telling[0].origin} and below: {CORNER_PROBLEM}.")


def _with_area(box: tuple[float, ...], size: tuple[int, int]) -> tuple[float, ...]:
    """Tools box points in a row with a line, which becomes a square here, and one point with a dot, which is no box."""
    if not box:
        return ()
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    if width == 0 and height == 0:
        return ()
    if height == 0 and width > 0:
        return left, max(top - width / 2, 0), right, min(bottom + width / 2, size[1])
    if width == 0 and height > 0:
        return max(left - height / 2, 0), top, min(right + height / 2, size[0]), bottom
    return box


def _record(item: Annotation) -> Record:
    size = _image_size(item)
    if item.size not in (None, size):
        raise InputError(f"{item.origin}: {item.image} is {size} as shown, but the file says {item.size}.")
    if len(item.points) > MAX_POINTS:
        raise InputError(f"{item.origin}: {len(item.points)} points in one object; the limit is {MAX_POINTS}.")
    points, box = _xy(item), _with_area(item.box, size)
    for x, y, origin in item.points.values():
        try:
            check_geometry(np.array([[x, y]]), box, size, slack=0.1)
        except ValueError as error:
            raise InputError(f"{origin}: {str(error).replace('point 1', 'the point')}.") from None
    try:
        check_units(points, box, size, corner_allowed=True)
    except ValueError as error:
        raise InputError(f"{item.origin}: {error}.") from None
    return Record(item.image.name, item.category, item.image.read_bytes(), points, list(item.points), box)
