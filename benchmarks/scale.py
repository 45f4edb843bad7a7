"""Whole runs on generated data in SPair-71k's layout, at its size and at ten times that, with a tiny model."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import command, heading, row
from gmtr_jax.data.creatures import SKELETONS, draw_creature

SPLITS = {"trn": (1000, 53_340), "val": (320, 5384), "test": (480, 12_234)}  # images and pairs


def write(top: Path, factor: float) -> None:
    rng, kinds = np.random.default_rng(0), list(SKELETONS)
    for folder in "Layout/large", *(f"{part}/{kind}" for part in ("JPEGImages", "ImageAnnotation") for kind in kinds):
        (top / folder).mkdir(parents=True)
    for split, (images, pairs) in SPLITS.items():
        each = round(images * factor) // len(kinds)
        for kind, index in np.ndindex(len(kinds), each):
            image, points, names = draw_creature(kinds[kind], rng)
            image.save(top / f"JPEGImages/{kinds[kind]}/{split}{index}.jpg")
            annotation = {"bndbox": [0, 0, *image.size], "kps": dict(zip(names, points.tolist(), strict=True))}
            (top / f"ImageAnnotation/{kinds[kind]}/{split}{index}.json").write_text(json.dumps(annotation))
        listed = enumerate(rng.integers(each, size=(round(pairs * factor), 2)).tolist())
        lines = [f"{i}-{split}{a}-{split}{b}:{kinds[i % len(kinds)]}\n" for i, (a, b) in listed]
        (top / f"Layout/large/{split}.txt").write_text("".join(lines))


if __name__ == "__main__":
    heading("Prepare, train 50 steps, evaluate every test pair", "Images", "Pairs", "Seconds", "GiB", "Prepared MB")
    for factor in 1, 10:
        with tempfile.TemporaryDirectory() as root:
            write(Path(root, "SPair-71k"), factor)
            settings = {"data.name": "spair", "data.root": root, "data.cache": f"{root}/cache", "train.steps": 50}
            flags = [f"--config.{key}={value}" for key, value in settings.items()]
            figures = command("train", "--config=quickstart", f"--workdir={root}/run", *flags)
            prepared = sum(path.stat().st_size for path in Path(root, "cache/data").rglob("*")) / 1e6
            row(*(f"{factor * total:,}" for total in np.sum([*SPLITS.values()], 0)), *figures, prepared)
