"""A prepared split, ready for a model: annotations in memory, pixels decoded on demand."""

import functools
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from gmtr_jax.data.builder import Prepared
from gmtr_jax.data.framing import Frame, Preprocessing, decode
from gmtr_jax.data.images import opened

CACHE_BYTES = 2 * 2**30
FIRST_OUTLIER = 2**24  # labels from here on are those of added points, each its own


class PairPoints(NamedTuple):
    """The points that each pair's two images share, padded."""

    slots: Int[np.ndarray, "pairs 2 n"]  # where each stands among its image's points
    points: Float[np.ndarray, "pairs 2 n 2"]
    mask: Bool[np.ndarray, "pairs 2 n"]
    partners: Int[np.ndarray, "pairs n"]  # for each point of the first image, its place in the second, or -1


class Split:
    """The images of one split, with their points in the model's frame, padded to the longest."""

    def __init__(
        self, data: Prepared, name: str, preprocessing: Preprocessing, blank: bool = False, outliers: int = 0
    ) -> None:
        """`blank` replaces every image by grey. Each image gets `outliers` more points, at seeded random places."""
        self.name, self.preprocessing, self._blank = name, preprocessing, blank
        self._examples = data.examples(name)
        examples = data.annotations(name)

        self.names = [example["name"].decode() for example in examples]
        categories, self.category = np.unique([x["category"].decode() for x in examples], return_inverse=True)
        self.categories: list[str] = categories.tolist()
        cropping = preprocessing.crop_to_box
        self.frames = [preprocessing.frame(x["size"], x["box"] if cropping else (), x["points"]) for x in examples]
        self._boxes = np.array([frame.box for frame in self.frames])
        self.aspects = np.array([frame.aspect for frame in self.frames])
        self.box_sides = np.array([_sides(frame, x["box"]) for frame, x in zip(self.frames, examples, strict=True)])
        self.difficulty = [example["difficulty"] for example in examples]
        self.listed_partners = [example["partners"] for example in examples] if data.lists_pairs else None

        self.max_points = max(1, *(len(example["points"]) for example in examples)) + outliers
        self.points = np.zeros((len(examples), self.max_points, 2), np.float32)
        self.labels = np.full((len(examples), self.max_points), -1, np.int32)
        label_numbers: dict[bytes, int] = {}
        for i, example in enumerate(examples):
            rng, count = np.random.default_rng(i), len(example["points"]) + outliers
            order = rng.permutation(count)  # so that a model that cannot tell points apart gains nothing from it
            numbers = [label_numbers.setdefault(label, len(label_numbers)) for label in example["labels"]]
            added = rng.uniform(0, preprocessing.size, (outliers, 2))
            self.points[i, :count] = np.concatenate([self.frames[i].to_model(example["points"]), added])[order]
            self.labels[i, :count] = np.r_[numbers, FIRST_OUTLIER + i * outliers + np.arange(outliers)][order]
        self.label_names = [name.decode() for name in label_numbers]
        self._label_ranks = np.argsort([label_numbers[name] for name in sorted(label_numbers)])
        self._pixels = functools.lru_cache(CACHE_BYTES // (3 * preprocessing.size**2))(self.picture)

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def landmarks(self) -> Int[np.ndarray, "images n"]:
        """A number from 0 up for each class's labels, in the order of their names; -1 for padding and outliers."""
        real, numbers = (self.labels >= 0) & (self.labels < FIRST_OUTLIER), np.full_like(self.labels, -1)
        keys = self.category[real.nonzero()[0]] * FIRST_OUTLIER + self._label_ranks[self.labels[real]]
        numbers[real] = np.unique(keys, return_inverse=True)[1]
        return numbers

    def to_image(self, indices: Int[np.ndarray, " k"], points: Float[np.ndarray, "k n 2"]) -> np.ndarray:
        """Points of those images, from the model's frame to the images' own pixels."""
        corner, far_corner = self._boxes[indices, None, :2], self._boxes[indices, None, 2:]
        return corner + points * (far_corner - corner) / self.preprocessing.size

    def images(self, indices: Int[np.ndarray, "*batch"] | Sequence[int]) -> UInt8[np.ndarray, "*batch h w 3"]:
        pixels = np.stack([self._pixels(index, self.preprocessing.size) for index in np.ravel(indices).tolist()])
        return pixels.reshape(*np.shape(indices), *pixels.shape[1:])

    def shared_counts(self, pairs: Int[np.ndarray, "pairs 2"]) -> Int[np.ndarray, " pairs"]:
        """The number of labels that both images of each pair have."""
        chunks = np.array_split(pairs, 1 + len(pairs) * self.max_points**2 // 2**24)
        return np.concatenate([_same(self.labels[chunk]).sum((1, 2)) for chunk in chunks])

    def shared_points(self, pairs: Int[np.ndarray, "pairs 2"], length: int, unfiltered: bool = False) -> PairPoints:
        """The "intersection" protocol: each pair keeps the points that both its images have. Or else all."""
        same = _same(self.labels[pairs])
        shared = self.labels[pairs] >= 0 if unfiltered else np.stack([same.any(2), same.any(1)], 1)
        slots = np.argsort(~shared, axis=-1, kind="stable")[..., :length]
        mask = np.take_along_axis(shared, slots, -1)
        same = _same(self.labels[pairs[..., None], slots])
        partners = np.where(same.any(2), same.argmax(2), -1)
        points = self.points[pairs[..., None], slots] * mask[..., None]
        return PairPoints(slots.astype(np.int32), points, mask, partners.astype(np.int32))

    def picture(self, index: int, size: int) -> UInt8[np.ndarray, "size size 3"]:
        """An image's frame at any resolution."""
        if self._blank:
            return np.full((size, size, 3), 128, np.uint8)
        name = f"{self.categories[self.category[index]]}/{self.names[index]}"
        with opened(io.BytesIO(self._examples[index]["image"]), name) as image:
            shown, (frame,) = decode(image, [Frame(self.frames[index].box, size)])
            return self.preprocessing.pixels(shown, frame)


def _sides(frame: Frame, box: np.ndarray) -> np.ndarray:
    return np.ptp(frame.to_model(box.reshape(2, 2)), axis=0) if len(box) else np.full(2, np.nan)


def _same(labels: Int[np.ndarray, "pairs 2 n"]) -> Bool[np.ndarray, "pairs n n"]:
    first, second = labels[:, 0, :, None], labels[:, 1, None, :]
    return (first == second) & (first >= 0)
