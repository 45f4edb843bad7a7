"""Pictures of matches, flows and kernels. They are plain Matplotlib figures, and need no display."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from jaxtyping import Bool, Float, UInt8
from matplotlib.colors import AsinhNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from scipy import ndimage

from gmtr_jax.files import write_whole

PICTURE_SIZE = 320
_RIGHT, _WRONG = "#19e68c", "#ff2d55"
_OUTLINE = [withStroke(linewidth=2, foreground="black")]
_MOST_NAMES = 40  # more would hide the picture


class Panel(NamedTuple):
    """Two images side by side, with a line from each of `points_a` to the same row of `points_b`."""

    image_a: UInt8[np.ndarray, "ha wa 3"]
    image_b: UInt8[np.ndarray, "hb wb 3"]
    points_a: Float[np.ndarray, "n 2"]  # a row of NaN on either side leaves the other point unmatched
    points_b: Float[np.ndarray, "n 2"]
    title: str = ""
    correct: Bool[np.ndarray, " n"] | None = None  # if known, right is solid green and wrong dashed red
    names: Sequence[str] = ()
    confidence: Float[np.ndarray, " n"] | None = None  # if known, doubtful lines are fainter


def draw_matches(panels: Sequence[Panel]) -> Figure:
    columns = 2 if len(panels) > 3 else 1
    rows = -(-len(panels) // columns)
    # Both images are drawn one unit high.
    widths = [[image.shape[1] / image.shape[0] for image in panel[:2]] for panel in panels]
    inches = 6.4 if columns > 1 else 11
    height = min(inches / min(map(sum, widths)), inches) + 0.4
    figure = Figure(figsize=(inches * columns, height * rows), layout="constrained")
    for index, (panel, (left, right)) in enumerate(zip(panels, widths, strict=True), 1):
        ax, start = figure.add_subplot(rows, columns, index), left + 0.02 * (left + right)
        ax.imshow(panel.image_a, extent=(0, left, 1, 0))
        ax.imshow(panel.image_b, extent=(start, start + right, 1, 0))
        _draw_lines(ax, panel, panel.points_a / len(panel.image_a), panel.points_b / len(panel.image_b) + [start, 0])
        ax.set(xlim=(0, start + right), ylim=(1, 0))
        ax.set_title(panel.title, parse_math=False)
        ax.set_axis_off()
    return figure


def _draw_lines(ax: Any, panel: Panel, a: np.ndarray, b: np.ndarray) -> None:
    for i, ends in enumerate(np.stack([a, b], 2)):
        colour, style = to_hex(matplotlib.colormaps["hsv"](i * 0.618 % 1)), "-"
        if panel.correct is not None:
            colour, style = (_RIGHT, "-") if panel.correct[i] else (_WRONG, "--")
        alpha = 1 if panel.confidence is None else 0.25 + 0.75 * float(np.clip(panel.confidence[i], 0, 1))
        ax.plot(*ends, style, color=colour, alpha=alpha, linewidth=1.5 if len(a) <= _MOST_NAMES else 0.5)
        marker = "o" if np.isfinite(ends).all() else "X"
        ax.plot(*ends, marker, color=colour, markersize=6, markeredgecolor="black", markeredgewidth=0.6)
    for name, point in zip(panel.names if len(a) <= _MOST_NAMES else (), a, strict=False):
        ax.annotate(
            name, point, (4, 4), textcoords="offset points", color="white", path_effects=_OUTLINE, parse_math=False
        ).set_in_layout(False)


def draw_flows(panels: Sequence[Panel], flows: Float[np.ndarray, "panels rows cols 2"]) -> Figure:
    """Each source, its target pulled back along the flow, and the target. A flow spans its source evenly."""
    figure = Figure(figsize=(1.9 * len(panels), 6), layout="constrained")
    for column, panel, flow in zip(figure.subplots(3, len(panels), squeeze=False).T, panels, flows, strict=True):
        zoom = np.divide(panel.image_a.shape[:2], flow.shape[:2])
        x, y = (ndimage.zoom(flow[..., axis], zoom, order=1) - 0.5 for axis in (0, 1))
        warped = [ndimage.map_coordinates(panel.image_b[..., c], [y, x], order=1, mode="nearest") for c in range(3)]
        images = {"source": panel.image_a, "target, warped": np.stack(warped, -1), "target": panel.image_b}
        for ax, (title, image) in zip(column, images.items(), strict=True):
            ax.imshow(image)
            ax.set_title(title, fontsize=9)
            ax.set_axis_off()
    return figure


def draw_kernels(six: Float[np.ndarray, "3 3 k k k k"], four: Float[np.ndarray, "k k k k"]) -> Figure:
    """Each kernel as tiles: one for each offset in the source, over the offsets in the target."""
    figure, size = Figure(figsize=(12, 6.2), layout="constrained"), len(four)
    left, right = np.ravel(figure.subfigures(1, 2, squeeze=False))
    for cell, kernels, title in (
        (left, six, "6-D layer, by source and target scale"),
        (right, four[None, None], "4-D layer"),
    ):
        axes, limit = cell.subplots(*kernels.shape[:2], squeeze=False), np.abs(kernels).max()
        norm = AsinhNorm(limit / 50, -limit, limit)  # the centre entry dwarfs the rest
        for index in np.ndindex(axes.shape):
            tiles = np.pad(kernels[index].swapaxes(1, 2), [(0, 0), (0, 1)] * 2, constant_values=np.nan)
            shown = axes[index].imshow(tiles.reshape(size * (size + 1), -1)[:-1, :-1], cmap="coolwarm", norm=norm)
            axes[index].set_axis_off()
        cell.colorbar(shown, ax=axes, shrink=0.7)
        cell.suptitle(title)
    return figure


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Writes the format that the file's ending names."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=Path(path).suffix[1:].lower() or "png", dpi=100)
    write_whole(path, buffer.getvalue())
