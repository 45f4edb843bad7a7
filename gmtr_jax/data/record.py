"""The one record type that every data set is read into."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

MAX_POINTS = 512  # of one object

# How hard a pair is, as SPair-71k labels it.
DIFFICULTIES = ("viewpoint_variation", "scale_variation", "truncation", "occlusion")


@dataclasses.dataclass
class Record:
    """One annotated object. Points of two records of a category correspond when their labels are equal."""

    name: str
    category: str
    image: bytes  # an encoded image file
    points: Float[np.ndarray, "n 2"]  # (x, y) in pixels
    labels: Sequence[str]
    box: Sequence[float] = ()  # left, top, right, bottom; or nothing
    # Where a data set lists its pairs: the position in the split of each record paired with this one.
    partners: Int[np.ndarray, " pairs"] | Sequence[int] = ()
    difficulty: Sequence[Sequence[int]] = ()  # for each of those pairs, its `DIFFICULTIES`; or nothing
