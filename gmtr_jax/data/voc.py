"""Pascal VOC-Keypoint: VOC 2011 (Everingham et al.) with Berkeley's keypoints (Bourdev and Malik)."""

import codecs
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.record import Record
from gmtr_jax.data.source import Layout, reading

_IMAGES = "TrainVal/VOCdevkit/VOC2011/JPEGImages"
_OBJECTS = "TrainVal/VOCdevkit/VOC2011/Annotations"
_KEYPOINTS = "annotations"
_SPLIT = "voc2011_pairs.npz"


class Voc(KeypointBuilder):
    """Twenty classes with up to 23 points. Objects that are difficult, truncated or occluded are left out."""

    LAYOUT = Layout(
        folders=("PascalVOC",),
        parts=(_IMAGES, _OBJECTS, _KEYPOINTS, _SPLIT),
        archives=("pascalvoc*", "voctrainval_25-may-2011*", "voc2011_keypoints*"),
        tree=f"  {_IMAGES}/<id>.jpg\n  {_OBJECTS}/<id>.xml\n  {_KEYPOINTS}/<class>/<id>_<k>.xml\n  {_SPLIT}",
        origin=(
            "three places, linked from https://github.com/Thinklab-SJTU/ThinkMatch: VOCtrainval_25-May-2011.tar "
            f"(Pascal VOC), voc2011_keypoints_Feb2012.tgz (Berkeley's poselets page) and {_SPLIT} (that repository)."
        ),
    )

    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        return {
            split: (_record(parts, entry) for entry in entries if is_kept(entry, parts[_OBJECTS]))
            for split, entries in read_split(parts[_SPLIT]).items()
        }


class _ArrayUnpickler(pickle.Unpickler):
    """Rebuilds NumPy arrays of lists and strings, and refuses to run anything else."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "numpy.core.multiarray" | "numpy._core.multiarray", "_reconstruct":
                return np.empty(0).__reduce__()[0]
            case "numpy", "ndarray" | "dtype":
                return getattr(np, name)
            case "_codecs", "encode":
                return codecs.encode
        raise ValueError(f"loading it would run {module}.{name}")


def read_split(path: Path) -> dict[str, list[str]]:
    """The entries, such as `cat/2008_000123_2.xml`, of each split. The file holds pickled object arrays."""
    entries = {}
    with reading(path), zipfile.ZipFile(path) as archive:
        for split in "train", "test":
            with archive.open(f"{split}.npy") as file:
                np.lib.format.read_magic(file)
                np.lib.format.read_array_header_1_0(file)
                by_category = _ArrayUnpickler(file, encoding="latin1").load()
            entries[split] = [str(entry) for category in by_category for entry in category]
    return entries


def is_kept(entry: str, objects: Path) -> bool:
    """The standard filter. `objects` is the folder of VOC's own XML files."""
    image, position = Path(entry).stem.rsplit("_", 1)
    if entry.startswith("person/") and int(image[:4]) > 2008:
        return False
    with reading(objects / f"{image}.xml") as path:
        element = ElementTree.parse(path).findall("object")[int(position) - 1]
        # The files from 2007 have no <occluded>.
        return not any(int(element.findtext(flag, "0")) for flag in ("difficult", "truncated", "occluded"))


def _record(parts: Mapping[str, Path], entry: str) -> Record:
    category, name = Path(entry).parent.name, Path(entry).stem
    with reading(parts[_KEYPOINTS] / entry) as path:
        root = ElementTree.parse(path)
        bounds = root.find("visible_bounds")
        if bounds is None:
            raise KeyError("visible_bounds")
        left, top, width, height = (float(bounds.attrib[key]) for key in ("xmin", "ymin", "width", "height"))
        # As in the published protocol, points marked as hidden count too.
        points = {
            point.attrib["name"]: (float(point.attrib["x"]), float(point.attrib["y"]))
            for point in root.iterfind("keypoints/keypoint")
        }
    with reading(parts[_IMAGES] / f"{name.rsplit('_', 1)[0]}.jpg") as path:
        image = path.read_bytes()
    box = (left, top, left + width, top + height)
    return Record(name, category, image, np.array(list(points.values())), list(points), box)
