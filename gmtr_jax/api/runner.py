"""Runs a model on users' photos: in batches, with few compilations, and encoding no image twice."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from gmtr_jax.api.traced import TracedPrograms
from gmtr_jax.data.framing import Frame, Preprocessing
from gmtr_jax.data.images import opened
from gmtr_jax.errors import InputError
from gmtr_jax.hardware import Runtime, choose_compute, keep_freed_memory, tuned_jit
from gmtr_jax.io.photos import Box, Photo, choose_frames, file_name, read_photo
from gmtr_jax.io.pictures import ImageLike, as_pil
from gmtr_jax.io.points import Points
from gmtr_jax.io.weights import load_backbone
from gmtr_jax.models.family import Family, Variables
from gmtr_jax.models.problems import ImageFamily
from gmtr_jax.models.registry import name_of

_REMEMBERED = 16  # images whose encodings a model keeps unasked


class Sight(NamedTuple):
    """A view of a photo, with whatever the model has computed of it so far."""

    frame: Frame
    pixels: np.ndarray
    encodings: dict[Hashable, Any]

    def posed(self, quarters: int, mirrored: bool = False) -> "Sight":
        """Turned, and then perhaps mirrored. Its encodings last as long as these."""
        if not quarters and not mirrored:
            return self
        pixels, encodings = np.rot90(self.pixels, quarters), self.encodings.setdefault((quarters, mirrored), {})
        return Sight(self.frame.posed(quarters, mirrored), pixels[:, ::-1] if mirrored else pixels, encodings)


class Opened(NamedTuple):
    photo: Photo
    sights: list[Sight]  # the model's frame, then any windows of a panorama
    content: ImageLike  # for a closer look


@dataclasses.dataclass(eq=False, repr=False)
class Encoded:
    """What `Model.encode` gives. It stands for its image and its box in any call."""

    model: "Runner"
    file: str | None  # the image's path, if it came as one
    box: Box
    _opened: Opened  # with a copy of the content, in case other points, another box or another model need that

    def __repr__(self) -> str:
        return f"<encoded {self._opened.photo.name}>"


class Runner:
    """A model's weights on the device, its compiled programs and its recent encodings. Threads may share it."""

    def __init__(self, family: Family, variables: Variables | None = None, runtime: Runtime | None = None) -> None:
        """Without `variables` it has only its pretrained backbone, which is read once the inputs have proved usable."""
        self.family, self._given, self._runtime = family, variables, runtime or Runtime()
        self._loaded: tuple[Any, Variables, Family] | None = None
        self._lock = threading.Lock()
        self._encodings: Callable[[bytes], dict[Hashable, Any]] = functools.lru_cache(_REMEMBERED)(lambda pixels: {})

    def __repr__(self) -> str:
        return f"<gmtr_jax model: {name_of(self.family)}>"

    @property
    def module(self) -> Any:
        """The Flax module."""
        return self._load()[0]

    @property
    def variables(self) -> Variables:
        """Its variables, as `module.apply` takes them."""
        return self._load()[1]

    @property
    def preprocessing(self) -> Preprocessing:
        if not isinstance(self.family, ImageFamily):
            raise InputError(f"A {name_of(self.family)} model takes no images.")
        return self.family.preprocessing

    @property
    def searches(self) -> bool:
        return isinstance(self.family, ImageFamily) and self.family.searches

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        """Made on first use, since it looks at the devices, which starts JAX."""
        return tuned_jit(self._on_rows, static_argnums=0)

    def keep_traced_programs(self, folder: Path) -> None:
        """For a command, which has no modules of the user's own. cuDNN's calls on a GPU cannot be stored."""
        if jax.default_backend() == "cpu":
            self._compiled = TracedPrograms(self._on_rows, folder, lambda: self.module)

    def complete(self) -> tuple[Family, Variables]:
        """Its settings, with those that its weights settle, and its variables."""
        _, variables, family = self._load()
        return family, variables

    def _load(self) -> tuple[Any, Variables, Family]:
        with self._lock, jax.ensure_compile_time_eval():  # the first use may be inside a user's `jit`
            if self._loaded is None:
                keep_freed_memory()
                family, variables = self.family, self._given
                if variables is None:
                    family, variables = family.with_pretrained(load_backbone)
                self._loaded = family.build(choose_compute(self._runtime)), jax.device_put(variables), family
                self._given = None
            return self._loaded

    def open(self, image: ImageLike | Encoded, argument: str, box: Box, points: Points | None) -> Opened:
        """The image as this model sees it."""
        if not isinstance(image, Encoded):
            photo, views = read_photo(image, argument, self.preprocessing, box, points)
            return Opened(photo, [self.sight(*view) for view in views], image)

        known, box = image._opened, image.box if box is None else box
        frames = choose_frames(known.photo.name, known.photo.size, self.preprocessing, box, points)
        if image.model is self and frames == [sight.frame for sight in known.sights]:
            return known
        anew = self.open(known.content, known.photo.name, box, points)
        if image.model is self:
            image._opened = anew
        return anew

    def sight(self, frame: Frame, pixels: np.ndarray) -> Sight:
        return Sight(frame, pixels, self._encodings(pixels.tobytes()))

    def keep(self, image: ImageLike | Encoded, box: Box, points: Points | None) -> Encoded:
        """An `Encoded` that has yet to be filled. Later changes to the file or the array do not reach it."""
        if isinstance(image, Encoded):
            box = image.box if box is None else box
            return Encoded(self, image.file, box, self.open(image, "image", box, points))
        file, content = file_name(image), _copy(image)
        return Encoded(self, file, box, self.open(content, file or "image", box, points))

    def each(self, function: Callable[..., Any], rows: Sequence[tuple[Any, ...]], batch_size: int) -> list[Any]:
        """`function(bound module, *batch)` for each row of arguments. The results stay on the device.

        Fewer rows than a batch go one at a time, so that only two batch sizes are ever compiled.
        """
        size, results = batch_size if len(rows) >= batch_size else 1, []
        for start in range(0, len(rows), size):
            batch = list(rows[start : start + size])
            filler = batch[:1] * (size - len(batch))
            results += self._compiled(function, self.variables, batch + filler)[: len(batch)]
        return results

    def fill(self, sights: Sequence[Sight], function: Callable[..., Any], batch_size: int) -> None:
        """Gives each sight `encodings[function]`, from its pixels, unless it has that already."""
        lacking = {id(sight.encodings): sight for sight in sights if function not in sight.encodings}.values()
        results = self.each(function, [(sight.pixels,) for sight in lacking], batch_size)
        for sight, result in zip(lacking, results, strict=True):
            sight.encodings[function] = result

    def _on_rows(self, function: Callable[..., Any], variables: Variables, rows: list[tuple[Any, ...]]) -> list[Any]:
        batch = jax.tree.map(lambda *x: jnp.stack(x), *rows)
        output = self.module.apply(variables, *batch, method=function)
        return [jax.tree.map(lambda x, row=row: x[row], output) for row in range(len(rows))]


def _copy(image: ImageLike) -> ImageLike:
    """A file stays compressed."""
    if isinstance(image, bytes):
        return image
    if file := file_name(image):
        with opened(Path(file).expanduser(), file):  # for its messages
            return Path(file).expanduser().read_bytes()
    with as_pil(image, "image") as picture:
        copy: Image.Image = picture.copy()
        return copy
