"""The TFDS builder that every data set extends: it stores `Record`s, and needs no TensorFlow."""

import abc
import contextlib
import errno
import hashlib
import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import filelock
import numpy as np
import tensorflow_datasets as tfds

from gmtr_jax.data.images import as_shown, check_geometry, opened
from gmtr_jax.data.record import DIFFICULTIES, Record
from gmtr_jax.data.source import Layout, Source, reading
from gmtr_jax.errors import InputError

_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]

tfds.disable_progress_bar()
# TFDS warns of each folder that it has not prepared yet.
logging.getLogger("absl").addFilter(lambda record: "has no dataset_info.json" not in record.getMessage())


class Prepared:
    """A prepared data set in a local folder."""

    def __init__(self, folder: Path) -> None:
        self._builder = tfds.builder_from_directory(folder)
        info = self._builder.info
        self.name: str = info.name
        self.splits: list[str] = list(info.splits)
        self.lists_pairs: bool = info.metadata["lists_pairs"]
        self.threshold: str = info.metadata["threshold"]
        self.digest: str = info.metadata["digest"]
        self._annotations: dict[str, list[dict[str, Any]]] = {}

    def annotations(self, split: str) -> list[dict[str, Any]]:
        """A split's examples without their images."""
        if split not in self._annotations:
            examples = self.examples(split)
            self._annotations[split] = [{**examples[i], "image": None} for i in range(len(examples))]
        return self._annotations[split]

    def examples(self, split: str) -> Sequence[dict[str, Any]]:
        """Random access to a split. Images stay encoded."""
        if split not in self.splits:
            raise InputError(f"{self.name} has no '{split}' split here, only: {', '.join(self.splits)}.")
        return self._builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})


class KeypointBuilder(tfds.core.GeneratorBasedBuilder, abc.ABC):
    """Prepares a data set from its original files, once for each state of those files."""

    VERSION = tfds.core.Version("1.2.0")  # raise it when the readers change, so that older copies are not trusted
    LAYOUT: ClassVar[Layout | None] = None
    LISTS_PAIRS: ClassVar[bool] = False  # otherwise any two records of a category are a pair
    THRESHOLD: ClassVar[str] = "box"  # what its PCK is usually relative to

    def __init__(self, root: Path, cache: Path, variant: str = "") -> None:
        """Reads under `root` and writes under `cache`. `variant` names all else that shapes the records."""
        self._source = Source(self.LAYOUT, root.resolve()) if self.LAYOUT else None
        self.key = f"{self.VERSION}-{self._source.fingerprint() if self._source else ''}{variant}"
        self._parts: dict[str, Path] = {}
        self._digest = hashlib.sha256()
        super().__init__(data_dir=cache / self.name / self.key, file_format="array_record")

    @abc.abstractmethod
    def read(self, parts: Mapping[str, Path]) -> Mapping[str, Iterable[Record]]:
        """The records of each split, from the paths of the layout's parts."""

    def prepare(self) -> Path:
        """The folder of the prepared data. Any number of processes may ask at once."""
        folder, top = Path(self.data_dir), Path(self.data_dir_root)
        if folder.exists():  # TFDS renames it into place when it is whole, and deletes it otherwise
            return folder
        try:
            top.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(top / "lock"):
                if not folder.exists():
                    self._write(top)
        except (OSError, RuntimeError) as error:  # ArrayRecord reports a failed write only in a RuntimeError's words
            raise OSError(f"Cannot prepare {self.name} in {top}: {_cause(error)}") from error
        return folder

    def _write(self, top: Path) -> None:
        print(f"Preparing {self.name} in {top}", file=sys.stderr)
        with contextlib.ExitStack() as stack:
            if self._source:
                self._parts = stack.enter_context(self._source.open(top))
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # TFDS speaks of downloading
            self.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))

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
            "difficulty": array(np.int32, None, len(DIFFICULTIES)),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=type(self).__doc__,
            features=tfds.features.FeaturesDict(features),
            metadata=tfds.core.MetadataDict(lists_pairs=self.LISTS_PAIRS, threshold=self.THRESHOLD),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {split: self._generate_examples(split, records) for split, records in self.read(self._parts).items()}

    def _generate_examples(self, split: str, records: Iterable[Record]) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, record in enumerate(records):
            with reading(Path(record.category, record.name)):
                example = _checked(record)
            # A digest of the content, by which a workdir knows its data wherever that has moved.
            self._digest.update(repr((split, record.category, list(record.labels))).encode() + record.image)
            self._digest.update(b"".join(example[key].tobytes() for key in ("points", "box", "partners")))
            self.info.metadata["digest"] = self._digest.hexdigest()[:16]
            yield index, example


def _cause(error: Exception) -> str:
    for words in _NO_ROOM:
        if words in str(error):
            return f"{words}. Free some space, or set $GMTR_CACHE_DIR to a folder on another disk."
    return str(error)


def _checked(record: Record) -> dict[str, Any]:
    points = np.asarray(record.points, np.float32).reshape(-1, 2)
    if len(set(record.labels)) != len(points):
        raise ValueError(f"its {len(points)} points do not each have a label of their own")
    if np.isnan(points).any():
        raise ValueError(f"point {np.isnan(points).any(1).argmax() + 1} is not finite")
    with opened(io.BytesIO(record.image), f"{record.category}/{record.name}") as image:
        size = as_shown(image).size  # decoded in full, so that a damaged photo stops the preparation, not the training
    check_geometry(points, record.box, size, slack=np.inf)  # the published protocols keep points anywhere
    return vars(record) | {
        "size": np.array(size, np.int32),
        "points": points,
        "box": np.asarray(record.box, np.float32),
        "partners": np.asarray(record.partners, np.int32),
        "difficulty": np.asarray(record.difficulty, np.int32).reshape(-1, len(DIFFICULTIES)),
    }
