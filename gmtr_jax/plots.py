"""Pictures of matches. They are plain Matplotlib figures, and need no display."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, UInt8
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch

_RIGHT, _WRONG = "#19e68c", "#ff2d55"


class Panel(NamedTuple):
    """Two images side by side, with a line from each of `points_a` to the same row of `points_b`."""

    image_a: UInt8[np.ndarray, "ha wa 3"]
    image_b: UInt8[np.ndarray, "hb wb 3"]
    points_a: Float[np.ndarray, "n 2"]
    points_b: Float[np.ndarray, "n 2"]
    correct: Bool[np.ndarray, " n"]
    title: str = ""


def draw_matches(panels: Sequence[Panel]) -> Figure:
    """Right matches are solid green, wrong ones dashed red."""
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(6.4 * columns, 3.4 * rows), layout="constrained")
    for panel, cell in zip(panels, figure.subfigures(rows, columns, squeeze=False).flat, strict=False):
        axes = cell.subplots(1, 2)
        colours = [_RIGHT if right else _WRONG for right in panel.correct]
        for ax, image, points in zip(axes, panel[:2], panel[2:4], strict=True):
            ax.imshow(image, extent=(0, image.shape[1], image.shape[0], 0))
            ax.scatter(*points.T, s=28, c=colours, edgecolors="black", linewidths=0.6)
            ax.set_axis_off()
        for a, b, colour in zip(panel.points_a, panel.points_b, colours, strict=True):
            style = "--" if colour == _WRONG else "-"
            line = ConnectionPatch(a, b, axes[0].transData, axes[1].transData, color=colour, linestyle=style)
            cell.add_artist(line).set_in_layout(False)
        cell.suptitle(f"{panel.title}: {panel.correct.sum()} of {len(panel.correct)} right", parse_math=False)
    return figure


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    with epath.Path(path).open("wb") as file:
        figure.savefig(file, format="png", dpi=100)
