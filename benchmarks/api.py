"""`match`, `transfer` and the QAP solver at 5, 50 and 500 points, from Python and as whole commands."""

import functools
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

import gmtr_jax
from benchmarks.timing import command, heading, milliseconds, row
from gmtr_jax.api.model import Model
from gmtr_jax.config.loading import load_config
from gmtr_jax.data.creatures import draw_creature
from gmtr_jax.models import load_backbone, random_variables

RNG = np.random.default_rng(0)
COUNTS, USUAL, HUGE = (5, 50, 500), (1024, 768), (8660, 5774)


def photos(folder: Path, size: tuple[int, int], count: int) -> list[Path]:
    """JPEG files. A model that meets more than 16 in turn has forgotten each by the time it returns."""
    paths = [folder / f"{size[0]}_{i}.jpg" for i in range(count)]
    for path in paths:
        draw_creature("bird", RNG)[0].resize(size, Image.Resampling.BILINEAR).save(path, quality=92)
    return paths


def random_model(name: str) -> Model:
    settings = load_config(name)[1].model
    load_backbone(settings)  # for its sizes
    return Model(settings, jax.jit(functools.partial(random_variables, settings))(jax.random.key(0)))


def calls(
    label: str, function: Any, model: Model | None, new: Iterator[Path], size: tuple[int, int], known: bool = False
) -> None:
    """One row. With `known`, the first photo stays the same."""
    first = next(new)

    def call(a: np.ndarray, b: np.ndarray) -> object:
        second = (next(new), b) if function is gmtr_jax.match else (next(new),)
        return function(first if known else next(new), a, *second, model)

    row(label, *(milliseconds(functools.partial(call, *RNG.uniform(0, size, (2, n, 2))), 0) for n in COUNTS))


def searches() -> None:
    """Two rows: all of a call but its search, which lasts as long as it is told to."""

    def call(solve: Any, *shapes: tuple[int, ...]) -> float:
        return milliseconds(functools.partial(solve, *(RNG.integers(0, 100, x) for x in shapes), seconds=0), 0)

    row("solve_qap, seconds=0", *(call(gmtr_jax.solve_qap, (n, n), (n, n)) for n in COUNTS))
    row("solve_lawler, seconds=0", *(call(gmtr_jax.solve_lawler, (n,) * 4) for n in COUNTS[:2]), "past its limit")


def main(folder: Path) -> None:
    usual, match, transfer = itertools.cycle(photos(folder, USUAL, 20)), gmtr_jax.match, gmtr_jax.transfer
    heading("The API, warm, in ms", "Call", *(f"{n} points" for n in COUNTS))
    calls("match", match, None, usual, USUAL)
    calls("match, 50-megapixel photos", match, None, itertools.cycle(photos(folder, HUGE, 17)), HUGE)
    calls("transfer", transfer, None, usual, USUAL)
    calls("transfer, from a photo it has seen", transfer, None, usual, USUAL, known=True)
    for name in "spair", "match_best", "partial_best", "chm_willow", "transfer_best":
        model = random_model(name)
        function = match if model.settings.name == "matcher" else transfer
        calls(f"{function.__name__}, with the model of {name}", function, model, usual, USUAL)
    searches()

    heading("Whole commands, first / second run, in s", "Command", *(f"{n} points" for n in COUNTS))
    a, b, points, problem = next(usual), next(usual), folder / "points.csv", folder / "problem.dat"
    for name, *arguments in (
        ("match", a, points, b, points),
        ("transfer", a, points, b),
        ("transfer --plot", folder / "plot.png", a, points, b),
        ("qap --seconds 0", problem),
    ):
        cells = []
        for count in COUNTS:
            np.savetxt(points, RNG.uniform(0, USUAL, (count, 2)), delimiter=",")
            np.savetxt(problem, RNG.integers(0, 100, (2 * count, count)), "%d", header=str(count), comments="")
            os.environ["GMTR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)  # no compiled program yet
            cells.append(" / ".join(f"{command(*name.split(), *arguments)[0]:.1f}" for _ in range(2)))
        row(f"gmtr {name}", *cells)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
