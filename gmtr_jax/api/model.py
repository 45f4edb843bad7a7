"""A model, ready for single pairs of photos: it pads to a few lengths, and remembers recent encodings."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from gmtr_jax.api.results import Answer, Matches
from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.data.record import MAX_POINTS
from gmtr_jax.errors import InputError
from gmtr_jax.io.photos import Box, ImageLike, Photo, read_photo
from gmtr_jax.io.points import Points, PointsLike, as_points
from gmtr_jax.matching.graph import build_graph
from gmtr_jax.matching.model import decide
from gmtr_jax.models import Variables, build_model, preprocessing

MAX_TRANSFER_POINTS = 16_384
_REMEMBERED = 16  # encodings


class Model:
    """Pass it to `match` or `transfer`. `settings` is its config's `model` section.

    The weights may come as a function, which is first called once the inputs have proved usable.
    """

    def __init__(self, settings: ConfigDict, variables: Variables | Callable[[], Variables]) -> None:
        self.settings, self._source = settings, variables
        self._encode = functools.lru_cache(_REMEMBERED)(self._encode_anew)
        self._apply = jax.jit(self._call, static_argnums=(0, 1))

    def __repr__(self) -> str:
        return f"<gmtr_jax model: {self.settings.name}>"

    @functools.cached_property
    def variables(self) -> Variables:
        source, self._source = self._source, {}
        try:
            return jax.device_put(source() if callable(source) else source)
        except BaseException:
            self._source = source  # a download may succeed next time
            raise

    def match(
        self, image_a: ImageLike, points_a: PointsLike, image_b: ImageLike, points_b: PointsLike, box_a: Box, box_b: Box
    ) -> Matches:
        self.require("match points", "matcher")
        a, b = _points(points_a, "points_a", MAX_POINTS), _points(points_b, "points_b", MAX_POINTS)
        photos = self._photo(image_a, "image_a", box_a, a), self._photo(image_b, "image_b", box_b, b)
        count = len(a.xy)
        indices, confidence = np.full(count, -1, np.int32), np.zeros(count, np.float32)
        if count and len(b.xy):
            length = _bucket(max(count, len(b.xy)), 2)
            points, mask = map(np.stack, zip(_padded(photos[0], a, length), _padded(photos[1], b, length), strict=True))
            graphs = build_graph(points[None], mask[None], np.array([[photo.frame.aspect for photo in photos]]))
            halves = [
                self._features(photo, own[real], length) for photo, own, real in zip(photos, points, mask, strict=True)
            ]
            features = jax.tree.map(lambda *x: np.stack(x, 1), *halves)
            solution = jax.device_get(self._apply("match", (), self.variables, features, graphs).solution)
            indices, confidence = (x[0, :count] for x in decide(solution, graphs.mask))
        places = np.concatenate([b.xy, np.full((1, 2), np.nan)])[indices]
        return Matches(places, confidence.clip(0, 1), photos, a, indices, b.names)

    def transfer(self, image_a: ImageLike, points_a: PointsLike, image_b: ImageLike, box_a: Box, box_b: Box) -> Answer:
        self.require("transfer points", "chm", "fixed_hough")
        given = _points(points_a, "points_a", MAX_TRANSFER_POINTS)
        a, b = photos = self._photo(image_a, "image_a", box_a, given), self._photo(image_b, "image_b", box_b)
        if not (count := len(given.xy)):
            return Answer(np.zeros((0, 2)), np.zeros(0, np.float32), photos, given)
        two_backbones = not self.settings.get("share_backbone", True)
        source, target = self._encode(a.pixels.tobytes(), False), self._encode(b.pixels.tobytes(), two_backbones)
        field = self._apply("field", (), self.variables, source, target)
        points, mask = _padded(a, given, _bucket(count, 4))
        places, confidence = jax.device_get(self._apply("locate", (), self.variables, field, points[None], mask[None]))
        return Answer(b.frame.to_image(places[0, :count]), confidence[0, :count].clip(0, 1), photos, given)

    def require(self, job: str, *names: str) -> None:
        if self.settings.name not in names:
            raise InputError(f"A '{self.settings.name}' model cannot {job}; that takes '{names[0]}'.")

    def _photo(self, image: ImageLike, argument: str, box: Box, points: Points | None = None) -> Photo:
        return read_photo(image, argument, preprocessing(self.settings), box, points)

    def _features(self, photo: Photo, points: np.ndarray, length: int) -> PointFeatures:
        """Padded by the image's own count, not the pair's, so that one encoding serves any partner."""
        # Only QueryTrans pays for points. Any other backbone takes them all, and so compiles once.
        own = _bucket(len(points), 2) if self.settings.backbone.name == "querytrans" else MAX_POINTS
        padded = np.pad(points, [(0, own - len(points)), (0, 0)])
        local, summary = jax.device_get(self._encode(photo.pixels.tobytes(), padded.tobytes()))
        return PointFeatures(np.pad(local[:, :length], [(0, 0), (0, max(0, length - own)), (0, 0)]), summary)

    def _encode_anew(self, pixels: bytes, points_or_role: bytes | bool) -> Any:
        image = np.frombuffer(pixels, np.uint8).reshape(1, self.settings.image_size, -1, 3)
        if isinstance(points_or_role, bool):
            return self._apply("encode", (points_or_role,), self.variables, image)
        points = np.frombuffer(points_or_role, np.float32).reshape(1, -1, 2)
        return self._apply("encode", (), self.variables, image, points)

    def _call(self, method: str, flags: tuple[bool, ...], variables: Variables, *arrays: Any) -> Any:
        return build_model(self.settings).apply(variables, *arrays, *flags, method=method)


def _points(points: PointsLike, argument: str, limit: int) -> Points:
    found = as_points(points, argument)
    if len(found.xy) > limit:
        raise InputError(f"{found.source} has {len(found.xy):,} points; the limit is {limit:,}.")
    return found


def _bucket(count: int, factor: int) -> int:
    """The padded length: 16, times `factor` as often as needed."""
    return 16 if count <= 16 else factor * _bucket(-(-count // factor), factor)


def _padded(photo: Photo, points: Points, length: int) -> tuple[np.ndarray, np.ndarray]:
    count = len(points.xy)
    return np.pad(photo.frame.to_model(points.xy), [(0, length - count), (0, 0)]), np.arange(length) < count
