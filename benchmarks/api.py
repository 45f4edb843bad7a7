"""`match` and `transfer` with the default models, from Python and as whole commands."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gmtr_jax
from benchmarks.timing import command, heading, milliseconds, row
from gmtr_jax.data.creatures import draw_creature

RNG = np.random.default_rng(0)


def photos(folder: Path, size: tuple[int, int], count: int) -> Iterator[Path]:
    """JPEG files that no model has seen."""
    paths = [folder / f"{i}.jpg" for i in range(count)]
    for path in paths:
        draw_creature("bird", RNG)[0].resize(size).save(path, quality=92)
    return iter(paths)


def main(folder: Path) -> None:
    heading("The API, warm", "Photos", "Points", "match, ms", "transfer, ms", "transfer from a known photo, ms")
    for size, counts in ((1024, 768), (5, 50, 500)), ((8660, 5774), (50,)):
        for count in counts:
            new = functools.partial(next, photos(folder, size, 21))
            a, b = RNG.uniform(0, size, (2, count, 2))
            calls = (
                lambda a=a, b=b, new=new: gmtr_jax.match(new(), a, new(), b),
                lambda a=a, new=new: gmtr_jax.transfer(new(), a, new()),
                lambda a=a, new=new, known=new(): gmtr_jax.transfer(known, a, new()),  # noqa: B008
            )
            row(f"{size[0]} x {size[1]}", count, *(milliseconds(call, 0) for call in calls))

    heading("Whole commands, with the weights cached", "Command", "First run, s", "Second run, s")
    np.savetxt(points := folder / "points.csv", RNG.uniform(0, 768, (20, 2)), delimiter=",")
    a, b = photos(folder, (1024, 768), 2)
    commands: dict[str, list[object]] = {
        "--help": ["--help"],
        "match": ["match", a, points, b, points],
        "transfer": ["transfer", a, points, b],
        "transfer --plot": ["transfer", a, points, b, "--plot", folder / "plot.png"],
    }
    for name, arguments in commands.items():
        os.environ["GMTR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)  # no compiled program yet
        row(f"gmtr {name}", command(*arguments)[0], command(*arguments)[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
