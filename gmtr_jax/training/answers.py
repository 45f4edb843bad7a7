"""An evaluation's answers point by point: as a table, as errors by keypoint, and as pictures."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow
import pyarrow.csv
from etils import epath
from jaxtyping import Bool, Float, Int

from gmtr_jax.data.split import FIRST_OUTLIER, Split
from gmtr_jax.files import whole_file
from gmtr_jax.io.outputs import as_text
from gmtr_jax.io.plots import PICTURE_SIZE, Panel

_PAIRS_AT_ONCE = 2**14


class Placed(NamedTuple):
    """For each point of each pair's first image. Places are in the model's frame, and NaN where there is none."""

    labels: Int[np.ndarray, "pairs n"]  # -1 for padding
    sources: Float[np.ndarray, "pairs n 2"]
    found: Float[np.ndarray, "pairs n 2"]
    truth: Float[np.ndarray, "pairs n 2"]
    confidence: Float[np.ndarray, "pairs n"]
    right: Bool[np.ndarray, "pairs n"]


Placer = Callable[[Split, np.ndarray, Any], Placed]


def _columns(split: Split, pairs: np.ndarray, answers: Any, place: Placer) -> Iterator[dict[str, np.ndarray]]:
    """A row for each point, in parts. Places are in the images' own pixels, and names are still numbers."""
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        placed = place(split, pairs[part], jax.tree.map(lambda x, part=part: x[part], answers))
        real, (first, second) = placed.labels >= 0, pairs[part].T
        row, _ = real.nonzero()
        sources = split.to_image(first, placed.sources)[real]
        found, truth = (split.to_image(second, x)[real] for x in (placed.found, placed.truth))
        yield {
            "pair": start + row,
            "class": split.category[first[row]],
            "image_a": first[row],
            "image_b": second[row],
            "keypoint": np.where(placed.labels[real] < FIRST_OUTLIER, placed.labels[real], len(split.label_names)),
            "x_a": sources[:, 0],
            "y_a": sources[:, 1],
            "x": found[:, 0],
            "y": found[:, 1],
            "true_x": truth[:, 0],
            "true_y": truth[:, 1],
            "error": np.linalg.norm(found - truth, axis=-1),
            "confidence": placed.confidence[real],
            "right": placed.right[real],
        }


def write_answers(split: Split, pairs: np.ndarray, answers: Any, place: Placer, path: epath.Path) -> None:
    def texts(names: Sequence[str]) -> pyarrow.Array:
        return pyarrow.array([as_text(name) for name in names], pyarrow.string())

    images, keypoints = texts(split.names), texts([*split.label_names, ""])  # an outlier has no name
    names = {"class": texts(split.categories), "image_a": images, "image_b": images, "keypoint": keypoints}

    def column(key: str, values: np.ndarray) -> pyarrow.Array:
        if key in names:
            return names[key].take(values)
        if values.dtype.kind == "f":
            values = values.astype(float).round(4 if key == "confidence" else 2)
        return pyarrow.array(values, from_pandas=True)  # NaN becomes an empty cell

    with whole_file(path) as partial, partial.open("wb") as file:
        for number, columns in enumerate(_columns(split, pairs, answers, place)):
            table = pyarrow.table({key: column(key, values) for key, values in columns.items()})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=number == 0))


def keypoint_errors(split: Split, pairs: np.ndarray, answers: Any, place: Placer) -> dict[str, dict[str, Any]]:
    """By class and keypoint: how many points had a true place, the percentage right, and the errors in pixels."""
    keys, errors, right = [], [], []
    for columns in _columns(split, pairs, answers, place):
        known = ~np.isnan(columns["true_x"])
        keys.append((columns["class"] * len(split.label_names) + columns["keypoint"])[known].astype(np.int32))
        errors.append(columns["error"][known].astype(np.float32))
        right.append(columns["right"][known])
    all_keys, all_errors, all_right = map(np.concatenate, (keys, errors, right))

    report: dict[str, dict[str, Any]] = {}
    for key in np.unique(all_keys).tolist():
        (category, label), own = divmod(key, len(split.label_names)), all_keys == key
        answered = all_errors[own][~np.isnan(all_errors[own])]
        report.setdefault(split.categories[category], {})[split.label_names[label]] = {
            "points": int(own.sum()),
            "right": 100 * float(all_right[own].mean()),
            "mean_error": round(float(answered.mean()), 2) if len(answered) else None,
            "median_error": round(float(np.median(answered)), 2) if len(answered) else None,
        }
    return report


def panels(split: Split, pairs: np.ndarray, placed: Placed) -> list[Panel]:
    zoom, drawn = PICTURE_SIZE / split.preprocessing.size, []
    for pair, own in zip(pairs, map(Placed._make, zip(*placed, strict=True)), strict=True):
        answered, partnered = ~np.isnan(own.found[:, 0]), ~np.isnan(own.truth[:, 0])
        title = f"{split.categories[split.category[pair[0]]]}: {own.right[answered].sum()} of {partnered.sum()} right"
        first, second = (split.picture(index, PICTURE_SIZE) for index in pair)
        ends = zoom * own.sources[answered], zoom * own.found[answered]
        drawn.append(Panel(first, second, *ends, title, own.right[answered]))
    return drawn
