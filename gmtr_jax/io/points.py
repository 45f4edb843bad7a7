"""Points as users hold them: an array, a dictionary by name, or a CSV or JSON file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from gmtr_jax.data.tables import Table, is_number, read_text, simplified
from gmtr_jax.errors import InputError

PointsLike = ArrayLike | Mapping[str, ArrayLike] | os.PathLike[str]

MAX_FILE_BYTES = 8 * 2**20
_COLUMNS = {
    "x": ("x", "xpx", "xpixel", "xcoord", "xcoordinate", "posx", "col", "column"),
    "y": ("y", "ypx", "ypixel", "ycoord", "ycoordinate", "posy", "row"),
    "name": ("name", "keypoint", "keypointname", "label", "landmark", "part", "point", "id"),
}
_SUMMARIES: dict[str, Any] = dict.fromkeys(["total", "sum"], np.sum) | dict.fromkeys(["mean", "average"], np.mean)


class Points(NamedTuple):
    xy: Float[np.ndarray, "n 2"]
    names: tuple[str, ...]  # empty if they have none
    source: str  # for messages


def as_points(points: PointsLike, argument: str) -> Points:
    if isinstance(points, str | os.PathLike):
        path = Path(points).expanduser()
        if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a file of points.")
        return _read_json(path) if path.suffix.lower() == ".json" else _read_table(path)
    if isinstance(points, Mapping):
        return _checked(list(points.values()), tuple(map(str, points)), argument)
    return _checked(points, (), argument)


def _checked(values: Any, names: tuple[str, ...], source: str) -> Points:
    try:
        xy = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: each point must be two numbers, x and y ({error}).") from None
    if xy.shape != (0,) and xy.shape[1:] != (2,):
        raise InputError(f"{source}: points must have shape [n, 2], as (x, y), not {list(xy.shape)}.")
    return Points(xy.reshape(-1, 2), names if any(names) else (), source)


def _read_table(path: Path) -> Points:
    table = Table(path, _COLUMNS, ["x", "y"])
    if not table.columns:
        _guess_columns(table)
    elif "name" not in table.columns:  # under any other heading, a lone column of words holds the names
        others = {i for row in table.rows for i, cell in enumerate(row.cells) if cell and not is_number(cell)}
        if len(others := others - {*table.columns.values()}) == 1:
            table.columns["name"] = others.pop()
    xy = [[table.number(row, axis) for axis in "xy"] for row in table.rows]
    names = [table.text(row, "name") for row in table.rows]
    while len(xy) > 2 and _sums_up(names, xy):
        del xy[-1], names[-1]
    return _checked(xy, tuple(names), str(path))


def _sums_up(names: list[str], xy: list[list[float]]) -> bool:
    """Whether the last row is a spreadsheet's total or mean of the points, by both its name and its numbers."""
    points = [point for name, point in zip(names, xy, strict=True) if simplified(name) not in _SUMMARIES]
    summary = _SUMMARIES.get(simplified(names[-1]))
    return bool(summary and points and np.allclose(summary(points, axis=0), xy[-1], rtol=0, atol=0.5))


def _guess_columns(table: Table) -> None:
    """Without a header, a row is `x, y`, with a name before or after them. Titles above the rows are dropped."""
    start = next((i for i, row in enumerate(table.rows) if any(map(is_number, row.cells))), len(table.rows))
    titles, table.rows = table.rows[:start], table.rows[start:]
    if not table.rows:
        if titles:
            raise table.error(titles[0], "found no points, and no header with the columns x and y")
        return
    used = sorted({i for row in table.rows for i, cell in enumerate(row.cells) if cell})
    if titles and sum(map(bool, titles[-1].cells)) == len(used) > 1:
        raise table.error(titles[-1], "this header does not say which columns are x and y")

    cells = [[row.cells[i] if i < len(row.cells) else "" for row in table.rows] for i in used]
    numeric = [all(map(is_number, column)) for column in cells]
    counting = [[str(first + i) for i in range(len(table.rows))] for first in (0, 1)]
    if len(used) == 2:
        order = ["x", "y"]
    elif len(used) == 3 and (numeric[0] != numeric[2] or (len(table.rows) > 2 and cells[0] in counting)):
        order = ["name", "x", "y"] if numeric[2] else ["x", "y", "name"]
    else:
        raise table.error(table.rows[0], "cannot tell which columns are x and y. Add a header, such as name,x,y")
    if order[0] == "name" and titles and (titles[-1].line + 1, titles[-1].slots) == table.rows[0][::2]:
        raise table.error(titles[-1], "this is a title or a point without x and y. Add a header, such as name,x,y")
    table.columns = dict(zip(order, used, strict=True))


def _read_json(path: Path) -> Points:
    def without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(items)) < len(items):
            raise ValueError("a name appears twice in one object")
        return found

    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not usable JSON: {error}.") from None
    if isinstance(content, dict):
        content = next((x for key, x in content.items() if simplified(key) in ("points", "keypoints")), content)
    if not isinstance(content, dict | list):
        raise InputError(f'{path} must hold a list of [x, y], a list of {{"name", "x", "y"}}, or {{name: [x, y]}}.')

    if isinstance(content, dict) and {"x", "y"} <= {*map(simplified, content)}:
        raise InputError(f'{path}: "x" and "y" could be columns or names of points. Write [[x, y], ...] instead.')

    xy: list[Any] = []
    names = []
    for name, point in content.items() if isinstance(content, dict) else (("", point) for point in content):
        if isinstance(point, dict):
            fields = {simplified(key): value for key, value in point.items()}
            found = {key: next((fields[x] for x in _COLUMNS[key] if x in fields), None) for key in _COLUMNS}
            name, point = name if found["name"] is None else found["name"], [found["x"], found["y"]]
        if not isinstance(point, list) or len(point) != 2 or None in point:
            raise InputError(f"{path}: point {len(xy) + 1} is not two numbers, x and y.")
        xy.append(point)
        names.append(str(name))
    return _checked(xy, tuple(names), str(path))
