"""The three calls for users' own photos."""

import functools
import os

from gmtr_jax import config
from gmtr_jax.api.model import Model
from gmtr_jax.api.results import Answer, Matches
from gmtr_jax.io.export import read_export
from gmtr_jax.io.photos import Box, ImageLike
from gmtr_jax.io.points import PointsLike
from gmtr_jax.models import load_backbone

ModelLike = Model | str | os.PathLike[str] | None


def load(folder: str | os.PathLike[str]) -> Model:
    """The model of an export, or of a workdir's export. It needs neither the data nor the network."""
    return Model(*read_export(folder))


def match(
    image_a: ImageLike,
    points_a: PointsLike,
    image_b: ImageLike,
    points_b: PointsLike,
    model: ModelLike = None,
    *,
    box_a: Box = None,
    box_b: Box = None,
) -> Matches:
    """Finds each point of `points_a` a partner among `points_b`, one to one.

    An image is a path, a PIL image or an array. Points are (x, y) in pixels of the picture as shown: an [n, 2]
    array, a dictionary by name, or a CSV or JSON file. A box (left, top, right, bottom) limits the model's view
    to the object. Without a `model`, the training-free one is used.
    """
    return (_training_free(True) if model is None else as_model(model)).match(
        image_a, points_a, image_b, points_b, box_a, box_b
    )


def transfer(
    image_a: ImageLike,
    points_a: PointsLike,
    image_b: ImageLike,
    model: ModelLike = None,
    *,
    box_a: Box = None,
    box_b: Box = None,
) -> Answer:
    """Finds each point of `points_a` its place in `image_b`. The arguments are as in `match`."""
    return (_training_free(False) if model is None else as_model(model)).transfer(
        image_a, points_a, image_b, box_a, box_b
    )


def as_model(model: Model | str | os.PathLike[str]) -> Model:
    return model if isinstance(model, Model) else load(model)


@functools.cache
def _training_free(matching: bool) -> Model:
    settings = (config.training_free_matching if matching else config.fixed_hough)("").model
    return Model(settings, functools.partial(load_backbone, settings))
