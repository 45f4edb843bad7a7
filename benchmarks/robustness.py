"""The default `match` on Willow's photos in other poses, beside its features alone. Labels follow their pixels.

python -m benchmarks.robustness [train|test]
"""

import io
import itertools
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image

import gmtr_jax
from benchmarks.timing import heading, row
from gmtr_jax.api.calls import Model
from gmtr_jax.data import catalogue
from gmtr_jax.training.metrics import auroc
from gmtr_jax.training.resolve import without_workdir

PHOTOS = 7  # a class, first by name: few enough that a model remembers their encodings
Posed = tuple[Image.Image, np.ndarray, np.ndarray]  # a photo, its points and their labels
Change = Callable[[Posed, np.random.Generator], Posed]


def mirrored(posed: Posed, rng: np.random.Generator) -> Posed:
    image, points, labels = posed
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), points * [-1, 1] + [image.width, 0], labels


def turned(posed: Posed, rng: np.random.Generator) -> Posed:
    (image, points, labels), angle = posed, rng.uniform(-np.pi / 3, np.pi / 3)
    new = image.rotate(np.degrees(angle), Image.Resampling.BILINEAR, expand=True, fillcolor="grey")
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return new, (points - np.divide(image.size, 2)) @ turn + np.divide(new.size, 2), labels


def kept(count: int) -> Change:
    def change(posed: Posed, rng: np.random.Generator) -> Posed:
        chosen = rng.permutation(len(posed[1]))[:count]
        return posed[0], posed[1][chosen], posed[2][chosen]

    return change


CHANGES: dict[str, tuple[Change, Change]] = {
    "as they are": (kept(10), kept(10)),
    "second image mirrored": (kept(10), mirrored),
    "second image turned by up to 60 degrees": (kept(10), turned),
    "a third of the first image's points missing": (kept(7), kept(10)),
    "a third of the second image's points missing": (kept(10), kept(7)),
    "a third missing on both sides": (kept(7), kept(7)),
}


def main(split: str) -> None:
    default = without_workdir("default_match", {})
    features_alone = without_workdir("default_match", {"model.geometry_weight": 0})
    models = [Model(default.model), Model(features_alone.model)]
    examples = catalogue.prepare(default.data, "willow").examples(split)
    classes: dict[bytes, list[Posed]] = {}
    for x in (examples[i] for i in range(len(examples))):
        classes.setdefault(x["category"], []).append((Image.open(io.BytesIO(x["image"])), x["points"], np.arange(10)))

    heading(
        f"Willow's {split} photos: points with a partner that get it, %", "Pairs", "Default", "Features alone", "AUROC"
    )
    for name, changes in CHANGES.items():
        rng, outcomes = np.random.default_rng(0), {model: ([], []) for model in models}  # type: ignore[var-annotated]
        for photos in classes.values():
            firsts, seconds = ([change(x, rng) for x in photos[:PHOTOS]] for change in changes)
            for (i, j), model in itertools.product(itertools.permutations(range(PHOTOS), 2), models):
                (a, p, labels), (b, q, others) = firsts[i], seconds[j]
                found, partnered = gmtr_jax.match(a, p, b, q, model), np.isin(labels, others)
                outcomes[model][0].extend(((found.indices >= 0) & (others[found.indices] == labels))[partnered])
                outcomes[model][1].extend(found.confidence[partnered])
        right, confidence = map(np.array, outcomes[models[0]])
        row(name, *(100 * float(np.mean(outcomes[model][0])) for model in models), auroc(confidence, right))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "test")
