"""`match` and `transfer` with the default models, from Python and as whole commands."""

import functools
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gmtr_jax
from benchmarks.timing import command, heading, milliseconds, row
from gmtr_jax.data.creatures import draw_creature


def photos(folder: Path, size: tuple[int, int], count: int) -> Iterator[Path]:
    """Different JPEG files, over and over: more of them than a model remembers."""
    paths = [folder / f"{size[0]}_{i}.jpg" for i in range(count)]
    for i, path in enumerate(paths):
        draw_creature("bird", np.random.default_rng(i))[0].resize(size).save(path, quality=92)
    return itertools.cycle(paths)


def main(folder: Path) -> None:
    heading("The API, warm", "Photos", "Points", "match, ms", "transfer, ms", "transfer from a known photo, ms")
    for size, counts in ((1024, 768), (5, 50, 500)), ((8660, 5774), (50,)):
        new = functools.partial(next, photos(folder, size, 18))
        for count in counts:
            a, b = np.random.default_rng(0).uniform(0, size, (2, count, 2))
            calls = (
                lambda a=a, b=b, new=new: gmtr_jax.match(new(), a, new(), b),
                lambda a=a, new=new: gmtr_jax.transfer(new(), a, new()),
                lambda a=a, new=new, known=new(): gmtr_jax.transfer(known, a, new()),  # noqa: B008
            )
            row(f"{size[0]} x {size[1]}", count, *(milliseconds(call, 0) for call in calls))

    heading("Whole commands, with the weights cached", "Command", "First run, s", "Second run, s", "GiB")
    np.savetxt(points := folder / "points.csv", np.random.default_rng(0).uniform(0, 768, (20, 2)), delimiter=",")
    a, b = itertools.islice(photos(folder, (1024, 768), 2), 2)
    commands: dict[str, list[object]] = {
        "--help": ["--help"],
        "match": ["match", a, points, b, points],
        "transfer": ["transfer", a, points, b],
        "transfer --plot": ["transfer", a, points, b, "--plot", folder / "plot.png"],
    }
    for name, arguments in commands.items():
        os.environ["GMTR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)  # no compiled program yet
        row(f"gmtr {name}", command(*arguments)[0], *command(*arguments))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
