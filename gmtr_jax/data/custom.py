"""Your own data: a CSV of `image, keypoint, x, y`, or a COCO keypoints file."""

import dataclasses
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.images import check_geometry, check_units, opened, shown_size
from gmtr_jax.data.record import MAX_POINTS, Record
from gmtr_jax.data.source import MissingDataError, fingerprint, reading
from gmtr_jax.data.tables import Table, read_text, simplified
from gmtr_jax.errors import InputError

HELD_OUT = 0.2
_BOX = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = {
    "image": ("image", "file", "filename", "path", "imagepath", "imagename", "photo"),
    "keypoint": ("keypoint", "keypointname", "name", "label", "point", "part", "landmark"),
    "class": ("class", "category"),
    "object": ("object", "instance"),
    "visible": ("visible", "visibility", "vis", "v"),
    "split": ("split", "set", "subset"),
    **{name: (name,) for name in ("x", "y", *_BOX)},
}
_SPLITS = {
    **dict.fromkeys(["train", "training", "trn"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclasses.dataclass
class _Object:
    origin: str  # where the file first mentions it
    image: Path
    category: str
    box: tuple[float, ...]
    split: str
    size: tuple[int, int] | None = None  # of the image, if the file states it
    points: dict[str, tuple[float, float, str]] = dataclasses.field(default_factory=dict)  # x, y, origin


class Custom(KeypointBuilder):
    """Objects from the user's annotation file. Without a split column, a fifth of the images are for testing."""

    THRESHOLD = "extent"

    def __init__(self, root: Path, cache: Path, annotations: str, image_folder: str) -> None:
        if not annotations:
            raise InputError("Name your CSV or COCO file with --config.data.annotations=FILE.")
        path = Path(annotations).expanduser()
        path = path if path.exists() else root / path
        if not path.is_file():
            raise MissingDataError(f"There is no annotation file {annotations}, here or in {root}.")
        folder = Path(image_folder).expanduser() if image_folder else path.parent
        self._objects = list((_read_coco if path.suffix.lower() == ".json" else _read_csv)(path, folder.resolve()))
        if not self._objects:
            raise InputError(f"{path} holds no keypoints.")
        for item in self._objects:
            if not item.image.is_file():
                raise InputError(f"{item.origin}: there is no {item.image}. See --config.data.image_folder.")
        super().__init__(root, cache, fingerprint({item.image for item in self._objects}, path.read_bytes()))

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        splits: dict[str, list[_Object]] = {}
        for item, split in zip(self._objects, _assign_splits(self._objects), strict=True):
            splits.setdefault(split, []).append(item)
        return {split: map(_record, items) for split, items in splits.items()}


def _assign_splits(objects: list[_Object]) -> list[str]:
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
            wanted = max(2, round(HELD_OUT * len(pictures))) if len(pictures) >= 4 else 0
            wanted -= sum(sides.get(picture) == "test" for picture in pictures)
            free = [picture for picture in pictures if picture not in sides]
            sides |= {picture: "test" if rank < wanted else "train" for rank, picture in enumerate(free)}
    return [sides[digests[item.image]] for item in objects]


def _record(item: _Object) -> Record:
    with opened(item.image, f"{item.image} ({item.origin})") as image:
        size = shown_size(image)
        image.load()  # a truncated file should stop the preparation, not the training
    if item.size not in (None, size):
        raise InputError(f"{item.origin}: {item.image} is {size} as shown, but the file says {item.size}.")
    if len(item.points) > MAX_POINTS:
        raise InputError(f"{item.origin}: {len(item.points)} points in one object; the limit is {MAX_POINTS}.")
    for x, y, origin in item.points.values():
        try:
            check_geometry(np.array([[x, y]]), item.box, size, slack=0.1)
        except ValueError as error:
            raise InputError(f"{origin}: {str(error).replace('point 1', 'the point')}.") from None
    points = np.array([point[:2] for point in item.points.values()])
    try:
        check_units(points, item.box, size)
    except ValueError as error:
        raise InputError(f"{item.origin}: {error}.") from None
    return Record(item.image.name, item.category, item.image.read_bytes(), points, list(item.points), item.box)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _read_csv(path: Path, folder: Path) -> Iterable[_Object]:
    table = Table(path, _COLUMNS, ["image", "keypoint", "x", "y"])
    if not table.columns:
        raise InputError(f"{path} needs a header with the columns image, keypoint, x and y.")
    if 0 < len(table.columns.keys() & _BOX) < 4:
        raise InputError(f"{path}: a box needs all the columns {', '.join(_BOX)}.")
    objects: dict[tuple[object, ...], _Object] = {}
    spellings: dict[str, str] = {}
    boxed: dict[tuple[object, ...], bool] = {}
    for row in table.rows:
        origin = f"{path}, line {row.line}"
        image, name, category, split = (table.text(row, key) for key in ("image", "keypoint", "class", "split"))
        if empty := [
            key for key in ("image", "keypoint", "class") if key in table.columns and not table.text(row, key)
        ]:
            raise table.error(row, f"the {empty[0]} is missing")
        if split and simplified(split) not in _SPLITS:
            raise table.error(row, f"the split is {split!r}, not train, validation or test")
        hidden = re.fullmatch(r"-?0([.,]0*)?|-1|false|no?|hidden", table.text(row, "visible").lower())
        if hidden or not (table.text(row, "x") or table.text(row, "y")):
            continue
        box = tuple(table.number(row, key) for key in _BOX) if any(table.text(row, key) for key in _BOX) else ()
        category = spellings.setdefault(_folded(category), category or "object")
        new = _Object(origin, folder / image.replace("\\", "/"), category, box, _SPLITS.get(simplified(split), ""))
        identity = new.image, category, table.text(row, "object")
        if boxed.setdefault(identity, bool(box)) != bool(box):
            raise table.error(row, f"some rows of {image} have a box and others none. Give it in every row")
        item = objects.setdefault((*identity, () if identity[2] else box), new)
        if item.box != box:
            raise table.error(row, f"object {identity[2]} of {image} has another box above")
        if item.split != new.split:
            raise table.error(row, f"{image} is in the {item.split or 'unnamed'} split too")
        if _folded(name) in item.points:
            raise table.error(row, f"{image} has {name!r} twice. Tell objects apart by a box or an object column")
        item.points[_folded(name)] = table.number(row, "x"), table.number(row, "y"), origin
    return objects.values()


def _read_coco(path: Path, folder: Path) -> Iterator[_Object]:
    with reading(path):
        content = json.loads(read_text(path))
        images, categories = ({entry["id"]: entry for entry in content[key]} for key in ("images", "categories"))
        annotations = list(content["annotations"])
    for number, annotation in enumerate(annotations, 1):
        origin = f"{path}, annotation {number}"
        with reading(Path(origin)):
            if annotation.get("iscrowd") or not annotation.get("keypoints"):
                continue
            image, category = images[annotation["image_id"]], categories[annotation["category_id"]]
            values = np.array(annotation["keypoints"], float)
            names = [*map(str, category.get("keypoints") or range(len(values) // 3))]
            if values.shape != (3 * len(set(names)),):
                raise ValueError(f"it needs x, y and visibility for each of {len(names)} distinct keypoint names")
            left, top, width, height = map(float, annotation.get("bbox") or (0, 0, 0, 0))
            item = _Object(
                origin,
                folder / image["file_name"].replace("\\", "/"),
                str(category["name"]),
                (left, top, left + width, top + height) if width or height else (),
                _SPLITS[simplified(image["split"])] if "split" in image else "",
                (int(image["width"]), int(image["height"])) if image.get("width") else None,
                {
                    name: (x, y, origin)
                    for name, (x, y, seen) in zip(names, values.reshape(-1, 3), strict=True)
                    if seen > 0
                },
            )
        if item.points:
            yield item
