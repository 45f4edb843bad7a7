"""The objects in a user's annotation file, and the reader of its CSV form."""

import dataclasses
import math
import unicodedata
from pathlib import Path

from gmtr_jax.data.columns import COLUMNS, KeypointTable
from gmtr_jax.data.tables import Row
from gmtr_jax.data.text_files import is_missing, quoted, simplified
from gmtr_jax.errors import InputError

_BOX = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = {
    **COLUMNS,
    "class": ("class", "category"),
    "object": ("object", "instance"),
    "split": ("split", "set", "subset"),
    **{name: (name,) for name in _BOX},
}
_SPLITS = {
    **dict.fromkeys(["train", "training", "trn"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclasses.dataclass
class Annotation:
    """One object and its visible points."""

    origin: str  # where the file first mentions it
    image: Path
    category: str
    box: tuple[float, ...]  # left, top, right, bottom; or nothing
    split: str  # or ""
    size: tuple[int, int] | None = None  # of the image, if the file states it
    points: dict[str, tuple[float, float, str]] = dataclasses.field(default_factory=dict)  # x, y, origin


def split_named(name: str) -> str:
    """The split that a file's word means, or "" for no word. Raises ValueError for any other."""
    if name and simplified(name) not in _SPLITS:
        raise ValueError(f"the split is {quoted(name)}, not train, validation or test")
    return _SPLITS.get(simplified(name), "")


def read_csv(path: Path, folder: Path) -> list[Annotation]:
    """The objects of a table with one point in each row. Its images are under `folder`."""
    table = KeypointTable(path, _COLUMNS, ["image", "keypoint", "x", "y"])
    if not table.columns:
        raise InputError(f"{path} needs a header with the columns image, keypoint, x and y.")
    if 0 < len(table.columns.keys() & _BOX) < 4:
        raise InputError(f"{path}: a box needs all the columns {', '.join(_BOX)}.")
    objects: dict[tuple[object, ...], Annotation] = {}
    first_spellings: dict[str, str] = {}
    has_box: dict[tuple[object, ...], bool] = {}
    for row in table.rows:
        for column in "image", "keypoint", "class":
            if column in table.columns and not table.text(row, column):
                raise table.error(row, f"the {column} is missing")
        image, name, category, instance = (table.text(row, key) for key in ("image", "keypoint", "class", "object"))
        try:
            split = split_named(table.text(row, "split"))
        except ValueError as error:
            raise table.error(row, str(error)) from None
        x, y = table.point(row)
        if math.isnan(x):
            continue

        origin, file, box = f"{path}, line {row.line}", folder / image.replace("\\", "/"), _box(table, row)
        category = first_spellings.setdefault(_folded(category), category or "object")
        if has_box.setdefault((file, category, instance), bool(box)) != bool(box):
            raise table.error(row, f"some rows of {image} have a box and others none. Give it in every row")
        identity = file, category, instance or box
        item = objects.setdefault(identity, Annotation(origin, file, category, box, split))
        if item.box != box:
            raise table.error(row, f"object {instance} of {image} has another box above")
        if item.split != split:
            raise table.error(row, f"{image} is in the {item.split or 'unnamed'} split too")
        if _folded(name) in item.points:
            raise table.error(row, f"{image} has {name!r} twice. Tell objects apart by a box or an object column")
        item.points[_folded(name)] = x, y, origin
    return list(objects.values())


def _box(table: KeypointTable, row: Row) -> tuple[float, ...]:
    if all(is_missing(table.text(row, column)) for column in _BOX):
        return ()
    return tuple(table.number(row, column) for column in _BOX)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
