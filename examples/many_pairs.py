"""Many pairs of photos with the training-free models, each photo encoded once.

python examples/many_pairs.py
"""

import itertools
from pathlib import Path

import numpy as np

import gmtr_jax

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def main() -> float:
    photos = [IMAGES / "hopper.jpg", IMAGES / "collins.jpg"]

    # An encoded photo stands for the photo in any later call.
    finder = gmtr_jax.default_model("transfer")
    source = finder.encode(photos[0])
    answers = gmtr_jax.transfer_pairs([source, photos[1]], [IMAGES / "hopper.csv", None], pairs=[(0, 0), (0, 1)])
    for name, (x, y) in zip(answers[1].names, answers[1].points, strict=True):
        print(f"{name} is at ({x:.0f}, {y:.0f}) in {photos[1].name}")

    # Both photos now have the same points, in the same order, so each should be matched with its own row.
    points = [answer.points for answer in answers]
    pairs = list(itertools.permutations(range(len(photos)), 2))
    matches = gmtr_jax.match_pairs(photos, points, pairs)
    print("The first pair's soft matching:", matches[0].probabilities.round(2), sep="\n")
    return float(np.mean([found.indices == np.arange(len(found.indices)) for found in matches]))


if __name__ == "__main__":
    main()
