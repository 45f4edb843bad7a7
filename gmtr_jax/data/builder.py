"""The TFDS builder that every data set extends: it stores `Record`s, and needs no TensorFlow."""

import abc
import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import filelock
import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from gmtr_jax.data.record import Record
from gmtr_jax.data.source import Layout, Source, reading
from gmtr_jax.errors import InputError


class KeypointBuilder(tfds.core.GeneratorBasedBuilder, abc.ABC):
    """Prepares a data set from its original files, once for each state of those files."""

    VERSION = tfds.core.Version("1.0.0")
    LAYOUT: ClassVar[Layout | None] = None
    LISTS_PAIRS: ClassVar[bool] = False  # otherwise any two records of a category are a pair

    def __init__(self, root: Path, cache: Path, variant: str = "") -> None:
        """Reads under `root` and writes under `cache`. `variant` names any options that change the records."""
        self._source = Source(self.LAYOUT, root.resolve()) if self.LAYOUT else None
        self._folder = cache / ((self._source.fingerprint() if self._source else self.name) + variant)
        self._parts: dict[str, Path] = {}
        super().__init__(data_dir=self._folder, file_format="array_record")

    @abc.abstractmethod
    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        """The records of each split, from the paths of the layout's parts."""

    def prepare(self) -> None:
        if self.is_prepared():
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._folder / "lock"), contextlib.ExitStack() as stack:
            if self.is_prepared():  # by another process, while this one waited
                self.info.read_from_directory(self.data_dir)
                return
            if self._source:
                self._parts = stack.enter_context(self._source.open(self._folder))
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # TFDS speaks of downloading
            stack.enter_context(tfds.core.utils.tqdm_utils.disable_progress_bar() or contextlib.nullcontext())
            self.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))

    def examples(self, split: str) -> Sequence[dict[str, Any]]:
        """Random access to a prepared split. Images stay encoded."""
        if split not in self.info.splits:
            raise InputError(f"{self.name} has no '{split}' split here, only: {', '.join(self.info.splits)}.")
        return self.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})

    def _info(self) -> tfds.core.DatasetInfo:
        def array(dtype: type, *shape: int | None) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=shape, dtype=dtype)

        features = {
            "name": tfds.features.Text(),
            "category": tfds.features.Text(),
            "image": tfds.features.Image(),
            "size": array(np.int32, 2),
            "points": array(np.float32, None, 2),
            "labels": tfds.features.Sequence(tfds.features.Text()),
            "box": array(np.float32, None),
            "partners": array(np.int32, None),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=type(self).__doc__,
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {split: self._generate_examples(records) for split, records in self.read(self._parts).items()}

    def _generate_examples(self, records: Iterable[Record]) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, record in enumerate(records):
            with reading(Path(record.category, record.name)):
                example = _checked(record)
            yield index, example


def _checked(record: Record) -> dict[str, Any]:
    points, box = np.asarray(record.points, np.float32).reshape(-1, 2), np.asarray(record.box, np.float32)
    if not np.isfinite(points).all():
        raise ValueError("it has a point that is not finite")
    if len(set(record.labels)) != len(points):
        raise ValueError(f"its {len(points)} points do not each have a label of their own")
    if len(box) and not (len(box) == 4 and np.isfinite(box).all() and (box[2:] > box[:2]).all()):
        raise ValueError(f"its box {box.tolist()} has no area")
    size = np.array(Image.open(io.BytesIO(record.image)).size, np.int32)
    partners = np.asarray(record.partners, np.int32)
    return vars(record) | {"points": points, "box": box, "size": size, "partners": partners}
