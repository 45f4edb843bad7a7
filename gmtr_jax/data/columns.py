"""What files of points and training data share: their columns' names, their units, and what hides a point."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from gmtr_jax.data.tables import Row, Spellings, Table, is_number
from gmtr_jax.data.text_files import is_missing, quoted, read_text, simplified
from gmtr_jax.errors import InputError

HIDDEN = (math.nan, math.nan)

_PIXELS = ("", "px", "pix", "pixel", "pixels")
_OTHER_UNITS = (
    *("mm", "cm", "nm", "um", "\u00b5m", "\u03bcm", "micron", "microns", "in", "inch", "inches"),
    *("millimeters", "millimetres", "centimeters", "centimetres"),
    *("%", "pct", "percent", "norm", "normalized", "normalised", "rel", "relative"),
)
_IN_PIXELS = re.compile(r"|(\w+ )*(px|pxl|p[ií]x\w*)\.?|col|column|row|horizontal|vertical|width|height|from \w+")
_UNIT_IN_TITLE = re.compile(r"\b(?:units?\W+|in\s+)(?=(%|\w+))", re.IGNORECASE)
_COCO_FLAGS = ("-1", "0", "1", "2")


def _axis_spellings(axis: str, *others: str) -> dict[str, str]:
    """Each heading of a coordinate, with the unit that it ends in."""
    forms = ("{}", "{}coord", "{}coordinate", "pos{}", "{}pos", "position{}", "centroid{}")
    stems = [*(form.format(axis) for form in forms), *others]
    return {stem + unit: unit for unit in _PIXELS + _OTHER_UNITS for stem in stems if unit != "%"}


# napari numbers the axes as NumPy does, rows first.
_X, _Y = _axis_spellings("x", "col", "column", "axis1"), _axis_spellings("y", "row", "axis0")
_UNIT_OF_HEADING = _X | _Y

COLUMNS: Spellings = {
    "x": tuple(_X),
    "y": tuple(_Y),
    "third axis": ("axis2",),
    "unit": ("unit", "units"),
    "keypoint": ("keypoint", "keypointname", "name", "label", "point", "part", "landmark", "bodypart"),
    "image": ("image", "file", "filename", "path", "imagepath", "imagename", "photo", "imagefile", "img", "picture"),
    "visible": ("visible", "visibility", "isvisible", "vis", "v"),
    "hidden": ("hidden", "ishidden", "invisible"),
}

_NO = ("false", "f", "no", "n", "hidden", "invisible")
_YES = ("true", "t", "yes", "y", "x", "visible", "occluded")  # as in COCO, an occluded point's place is known


def check_unit(unit: str, subject: str) -> None:
    """Raises ValueError unless the unit is pixels, or is not stated."""
    if not _IN_PIXELS.fullmatch(unit.strip().lower()):
        raise ValueError(f"{subject} is in {quoted(unit)}, not pixels. Convert the coordinates to pixels of the image")


def check_possible_unit(word: object, subject: str) -> None:
    """The same for a word that may be something else, as a column named "unit" may number the specimens."""
    if (unit := str(word).strip().lower()) in _OTHER_UNITS:
        check_unit(unit, subject)


def check_title(title: str) -> None:
    """Raises ValueError if the text above a table says "Units: mm" or "coordinates in mm"."""
    for word in _UNIT_IN_TITLE.findall(title):
        check_possible_unit(word, "by its title, the table")


def check_heading(heading: str) -> None:
    """Raises ValueError if a coordinate's heading states a unit other than pixels: "X (mm)", "x_mm" or "x %"."""
    stated = re.findall(r"[(\[]([^)\]]*)", heading)
    stated += ["%"] if "%" in heading else []
    for unit in [*stated, _UNIT_OF_HEADING.get(simplified(heading), "")]:
        check_unit(unit, f"the column {quoted(heading)}")


def says_hidden(visible: object, hidden: object = None) -> bool:
    """Whether a point's `visible` or `hidden` field hides it. Raises ValueError for a word that could mean either."""
    if not is_missing(hidden) and not says_hidden(hidden):  # it says yes
        return True
    word = str(visible).strip().lower()
    if is_missing(word) or word in _YES:
        return False
    try:
        return word in _NO or float(word.replace(",", ".")) <= 0
    except ValueError:
        raise ValueError(f"visible is {quoted(visible)}, not 1, 0, true or false") from None


class KeypointTable(Table):
    """A table with one point in each row, in pixels."""

    def __init__(self, path: Path, spellings: Spellings, required: Sequence[str], text: str | None = None) -> None:
        text = read_text(path) if text is None else text
        super().__init__(path, spellings, required, text)
        first = self.header or next((row for row in self.rows if any(map(is_number, row.cells))), None)
        try:
            check_title("\n".join(text.split("\n", first.line - 1)[:-1]) if first else "")
        except ValueError as error:
            raise InputError(f"{path}: {error}.") from None
        if self.header is None:
            return
        named_v = "visible" in self.columns and simplified(self.heading("visible")) == "v"
        if named_v and not self._v_is_visibility(self.header):
            del self.columns["visible"]
        if "third axis" in self.columns:
            raise self.error(self.header, "with axis-2, these are points of a stack. Name one image's columns x and y")
        try:
            for column in self.columns:
                if column.startswith(("x", "y")):
                    check_heading(self.heading(column))
        except ValueError as error:
            raise self.error(self.header, str(error)) from None

    def _v_is_visibility(self, header: Row) -> bool:
        """It is in COCO's x, y, v. Beside u, or with other values, it is a velocity."""
        values = {self.text(row, "visible").removesuffix(".0") for row in self.rows}
        return "u" not in map(simplified, header.cells) and all(x in _COCO_FLAGS or not is_number(x) for x in values)

    def point(self, row: Row) -> tuple[float, float]:
        """A row's x and y, or `HIDDEN`."""
        try:
            hidden = says_hidden(self.text(row, "visible"), self.text(row, "hidden"))
            check_possible_unit(self.text(row, "unit"), "the point")
        except ValueError as error:
            raise self.error(row, str(error)) from None
        if hidden:
            return HIDDEN
        given = [self.number(row, axis) for axis in "xy" if not is_missing(self.text(row, axis))]
        if len(given) == 2:
            return given[0], given[1]
        if given:
            self.check_whole(row)
        return HIDDEN

    def check_whole(self, row: Row) -> None:
        """An empty cell hides a point, but a row that ends before its coordinates is a mistake."""
        for axis in "xy":
            if row.width <= self.columns[axis]:
                raise self.error(row, f"{axis} is missing")
