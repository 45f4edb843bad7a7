"""Finds a data set's original files, unpacked or still in their archives. Never writes beside them."""

import contextlib
import dataclasses
import fnmatch
import gzip
import hashlib
import itertools
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from gmtr_jax.errors import InputError

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_CHUNK_BYTES = 2**20
# zipfile raises RuntimeError where a header claims encryption or an unknown compression.
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError, UnicodeError)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a data set looks like on disk."""

    folders: tuple[str, ...]  # its folder under the data root: the documented name, then other usual ones
    parts: tuple[str, ...]  # files and folders inside it that must exist; "a|b" accepts either name
    archives: tuple[str, ...]  # lower-case patterns for the names of its archives
    tree: str  # the layout, for people
    origin: str  # where to obtain it
    optional: tuple[str, ...] = ()  # parts that may be absent


class MissingDataError(InputError):
    """The original files are not where they were looked for."""


class Source:
    """A data set's files under one data root."""

    def __init__(self, layout: Layout, root: Path) -> None:
        self.layout, self.root = layout, root
        # The root itself counts too: people point it at the data set as often as at the folder above.
        self._places = [path for name in layout.folders if (path := _descend(root, name))] + [root]
        self._found = _search(self._places, layout)
        self._archives = []
        if not self._found.keys() >= {*layout.parts}:
            self._archives = [
                path
                for place in self._places
                for path in _children(place)
                if path.name.lower().endswith(_ARCHIVE_SUFFIXES)
                and any(fnmatch.fnmatch(path.name.lower(), pattern) for pattern in layout.archives)
            ]
            if not self._archives:
                raise self._missing(self._found)

    def fingerprint(self) -> str:
        """Changes whenever a file is added, removed or modified."""
        files = [*self._archives]
        for top in self._found.values():
            files += [Path(at, name) for at, _, names in os.walk(top, followlinks=True) for name in names]
            files += [top] if top.is_file() else []
        return fingerprint(files)

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[dict[str, Path]]:
        """The path of each of the layout's parts. Archives are unpacked under `scratch` for the while."""
        with tempfile.TemporaryDirectory(dir=scratch) as temporary:
            top = Path(temporary)
            for archive in self._archives:
                _unpack(archive, top)
            nested = [grandchild for child in _children(top) for grandchild in _children(child)]
            found = _search([top, *_children(top), *nested], self.layout) | self._found
            if not found.keys() >= {*self.layout.parts}:
                raise self._missing(found)
            yield found

    def _missing(self, found: dict[str, Path]) -> InputError:
        layout = self.layout
        missing = ", ".join(part.split("|")[0] for part in layout.parts if part not in found)
        problem = f"found no {missing}" if self.root.is_dir() else "there is no such folder"
        return MissingDataError(
            f"Looked for {layout.folders[0]} in {self.root}, but {problem}. Expected, unpacked or with the "
            f"archive in its place:\n\n{self.root / layout.folders[0]}/\n{layout.tree}\n\n"
            f"Obtain it from {layout.origin}\nSet the data folder with --config.data.root or $GMTR_DATA_DIR."
        )


def fingerprint(files: Iterable[Path], content: bytes = b"") -> str:
    """A digest of the files' names, sizes and times, and of `content`."""
    digest = hashlib.sha256(content)
    for name in sorted(map(str, files)):
        info = os.stat(name)  # noqa: PTH116 - pathlib would double the time for SPair-71k's 70,000 files
        digest.update(repr((name, info.st_size, info.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def _children(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.name != "__MACOSX") if folder.is_dir() else []


def _descend(folder: Path, relative: str) -> Path | None:
    """`folder / relative` in any letter case, if it exists."""
    for name in relative.split("/"):
        matches = [path for path in _children(folder) if path.name.lower() == name.lower()]
        if not matches:
            return None
        folder = folder / name if folder / name in matches else matches[0]
    return folder


def _search(places: list[Path], layout: Layout) -> dict[str, Path]:
    """Each part at the first place that has it."""
    found: dict[str, Path] = {}
    for place, part in itertools.product(places, layout.parts + layout.optional):
        for path in filter(None, (_descend(place, name) for name in part.split("|"))):
            found.setdefault(part, path)
    return found


def _unpack(archive: Path, folder: Path) -> None:
    """Refuses an archive that fails its checksum. A full disk is left to raise its OSError."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
                if archive.suffix.lower() == ".tar":  # tarfile takes a damaged or cut header for the end
                    tar.fileobj.seek(tar.offset)
                    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                        raise EOFError("it does not end as a tar file does")
                while tar.fileobj.read(_CHUNK_BYTES):  # gzip's checksum comes after the last file, where tar stops
                    pass
    except _DAMAGED as error:
        raise InputError(f"Cannot unpack {archive}; its download may be damaged or incomplete: {error}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns any failure to make sense of a data file into a message that names it."""
    try:
        yield path
    except InputError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Cannot read {path}: {cause}") from error
