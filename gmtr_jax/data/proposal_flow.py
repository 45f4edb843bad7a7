"""PF-WILLOW and PF-PASCAL (Ham, Cho, Schmid and Ponce, Proposal Flow), with Rocco et al.'s pair lists."""

import dataclasses
import io
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import scipy.io
from PIL import Image, ImageOps

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.record import Record
from gmtr_jax.data.source import Layout, reading
from gmtr_jax.data.tables import Row, Table
from gmtr_jax.errors import InputError

_ORIGIN = "https://www.di.ens.fr/willow/research/proposalflow/"
_WILLOW_LIST = "test_pairs.csv|test_pairs_pf.csv"
_WILLOW_FOLDERS = (
    *("car(G)", "car(M)", "car(S)", "duck(S)", "motorbike(G)", "motorbike(M)", "motorbike(S)"),
    *("winebottle(M)", "winebottle(wC)", "winebottle(woC)"),
)
_PASCAL_LISTS = {
    "train": "trn_pairs.csv|train_pairs.csv",
    "validation": "val_pairs.csv|val_pairs_pf_pascal.csv",
    "test": "test_pairs.csv|test_pairs_pf_pascal.csv",
}
_VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


def _table(path: Path, required: list[str], optional: Iterable[str] = ()) -> Table:
    table = Table(path, {name: [name] for name in [*required, *optional]}, required)
    if not table.columns or not table.rows:
        raise InputError(f"{path} is not a pair list: it needs rows under the header {', '.join(required[:4])}...")
    return table


def _linked(pairs: Iterable[Iterable[Hashable]], read: Callable[..., Record]) -> list[Record]:
    """One record for each distinct tuple of arguments to `read`, each knowing its partners."""
    partners: dict[Hashable, list[int]] = {}
    positions: dict[Hashable, int] = {}
    for source, target in pairs:
        positions.setdefault(source, len(positions))
        partners.setdefault(source, []).append(positions.setdefault(target, len(positions)))
    return [dataclasses.replace(read(*key), partners=partners.get(key, [])) for key in positions]  # type: ignore[misc]


def _record(image: Path, category: str, points: np.ndarray, box: Iterable[float] = ()) -> Record:
    """A point's label is its row. NaN marks one that is not visible."""
    (visible,) = np.isfinite(points).all(1).nonzero()
    with reading(image):
        return Record(image.stem, category, image.read_bytes(), points[visible], [*map(str, visible)], [*box])


class PfWillow(KeypointBuilder):
    """900 test pairs in ten groups, with ten points each. Its photos are resized from WILLOW-ObjectClass."""

    LISTS_PAIRS, THRESHOLD = True, "extent"
    LAYOUT = Layout(
        folders=("PF-WILLOW", "PF-dataset", "PF-WILLOW/PF-dataset"),
        parts=(_WILLOW_LIST, *_WILLOW_FOLDERS),
        archives=("pf-willow*", "pf-dataset.*"),
        tree="  test_pairs.csv\n  {car(G),car(M),...,winebottle(woC)}/<name>.png",
        origin=f"{_ORIGIN} (PF-dataset.zip), and test_pairs_pf.csv from https://www.di.ens.fr/willow/research/cnngeometric/",
    )

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        columns = {side: [f"{axis}{side}{i + 1}" for i in range(10) for axis in "xy"] for side in "ab"}
        table = _table(parts[_WILLOW_LIST], ["imagea", "imageb", *columns["a"], *columns["b"]])

        def key(row: Row, side: str) -> Hashable:
            path = PurePosixPath(table.text(row, f"image{side}"))
            if path.parent.name not in parts:
                raise table.error(row, f"{path} is in none of the data set's folders")
            return path.parent.name, path.name, tuple(table.number(row, column) for column in columns[side])

        def read(folder: str, name: str, points: tuple[float, ...]) -> Record:
            return _record(parts[folder] / name, folder, np.reshape(points, (10, 2)))

        return {"test": _linked([(key(row, "a"), key(row, "b")) for row in table.rows], read)}


class PfPascal(KeypointBuilder):
    """Twenty classes, with listed pairs. Without the MATLAB files, lists that hold coordinates still work."""

    LISTS_PAIRS, THRESHOLD = True, "image"
    LAYOUT = Layout(
        folders=("PF-PASCAL", "PF-dataset-PASCAL", "PF-PASCAL/PF-dataset-PASCAL"),
        parts=("JPEGImages", _PASCAL_LISTS["test"]),
        optional=("Annotations", _PASCAL_LISTS["train"], _PASCAL_LISTS["validation"]),
        archives=("pf-pascal*", "pf-dataset-pascal*"),
        tree="  JPEGImages/<id>.jpg\n  Annotations/<class>/<id>.mat (for training)\n  {trn,val,test}_pairs.csv",
        origin=f"{_ORIGIN} (PF-dataset-PASCAL.zip), and the lists from https://github.com/ignacio-rocco/ncnet",
    )

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        def read(name: str, category: str, flip: bool, listed: tuple[float, ...] | None) -> Record:
            image = parts["JPEGImages"] / name
            if listed is None:
                with reading(parts["Annotations"] / category / f"{image.stem}.mat") as path, path.open("rb") as file:
                    content = scipy.io.loadmat(file)
                    record = _record(image, category, content["kps"].astype(float), content["bbox"].ravel().tolist())
            else:
                record = _record(image, category, np.reshape(listed, (2, -1)).T)
            with reading(image):
                picture = Image.open(io.BytesIO(record.image))
            if max(picture.size) > 301:
                raise InputError(f"{image} is larger than PF-PASCAL's 300 pixels, so its points would not fit.")
            return _mirrored(record, picture) if flip else record

        splits = {}
        for split, name in _PASCAL_LISTS.items():
            if name in parts:
                table = _table(parts[name], ["sourceimage", "targetimage", "class"], ["flip", "xa", "ya", "xb", "yb"])
                if "Annotations" in parts or "xa" in table.columns:
                    splits[split] = _linked([_keys(table, row, "Annotations" in parts) for row in table.rows], read)
        if not splits:
            raise InputError(f"{parts[_PASCAL_LISTS['test']]} has no coordinates, and there is no Annotations folder.")
        return splits


def _keys(table: Table, row: Row, annotated: bool) -> list[Hashable]:
    number, keys = table.number(row, "class"), []
    if number not in range(1, 21):
        raise table.error(row, f"the class must be from 1 to 20, not {number:g}")
    flip = "flip" in table.columns and table.number(row, "flip") != 0
    for column, side in ("sourceimage", "a"), ("targetimage", "b"):
        listed = None
        if not annotated:
            try:
                lists = [table.text(row, axis + side).split(";") for axis in "xy"]
                listed = tuple(np.array(lists, float).ravel())
            except ValueError:
                raise table.error(row, "x and y must be equally long lists of numbers, separated by ';'") from None
        keys.append((PurePosixPath(table.text(row, column)).name, _VOC_CLASSES[int(number) - 1], flip, listed))
    return keys  # type: ignore[return-value]


def _mirrored(record: Record, picture: Image.Image) -> Record:
    """As published, labels stay with their pixels: left and right are not exchanged."""
    file, width = io.BytesIO(), picture.width
    ImageOps.mirror(picture.convert("RGB")).save(file, "PNG", compress_level=1)
    box = [width - record.box[2], record.box[1], width - record.box[0], record.box[3]] if record.box else ()
    points = record.points * [-1, 1] + [width, 0]
    return Record(f"{record.name}_mirrored", record.category, file.getvalue(), points, record.labels, box)
