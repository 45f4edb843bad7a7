"""Finds pretrained weights, by Hugging Face name or on disk, and hands out their tensors strictly."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from gmtr_jax.backbones.base import RGB
from gmtr_jax.errors import InputError
from gmtr_jax.io.tensor_files import read_tensors

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


class Pretrained:
    """A weights file and its publisher's settings. Every tensor must be taken, or excused by `finish`."""

    def __init__(self, source: str) -> None:
        """`source` is a Hugging Face name, a folder laid out like such a repository, or a weights file."""
        self.source = source
        path = _locate(source)
        self._tensors = read_tensors(path)
        # Only the standard file names belong to the JSON beside them: a download folder holds strangers.
        described = path.name in _WEIGHT_FILES
        self.config = _read_json(path.with_name("config.json")) if described else {}
        self._preprocessor = _read_json(path.with_name("preprocessor_config.json")) if described else {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def count(self, pattern: str) -> int:
        """The number of tensors whose whole name matches a regular expression."""
        return sum(re.fullmatch(pattern, name) is not None for name in self._tensors)

    def rename(self, pattern: str, replacement: str) -> None:
        self._tensors = {re.sub(pattern, replacement, name): x for name, x in self._tensors.items()}

    def split(self, pattern: str, replacements: list[str]) -> None:
        """Cuts each tensor whose whole name matches into equal parts along its first axis."""
        for match in filter(None, [re.fullmatch(pattern, name) for name in self._tensors]):
            if (rows := self.shape(match[0])[:1]) == () or rows[0] % len(replacements):
                raise InputError(f"{self.source}: {match[0]} does not divide into {len(replacements)} parts.")
            parts = np.split(self._tensors.pop(match[0]), len(replacements))
            self._tensors.update(zip(map(match.expand, replacements), parts, strict=True))

    def extract(self, prefix: str) -> "Pretrained":
        """Moves the tensors whose names start with `prefix` to weights of their own, without it."""
        part, names = copy.copy(self), [name for name in self._tensors if name.startswith(prefix)]
        part._tensors = {name.removeprefix(prefix): self._tensors.pop(name) for name in names}
        return part

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise InputError(f"{self.source} lacks the tensor {name}. Are these weights for this backbone?")
        return self._tensors[name].shape

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        if (found := self.shape(name)) != shape and shape is not None:
            raise InputError(f"{self.source}: {name} has shape {found}, where {shape} fits.")
        return np.asarray(self._tensors.pop(name), np.float32)

    def finish(self, unused: str) -> None:
        """Refuses any tensor that was not taken, unless its name starts with the expression `unused`."""
        if left := sorted(name for name in self._tensors if not re.match(unused, name)):
            names = ", ".join(left[:5]) + (f" and {len(left) - 5} more" if len(left) > 5 else "")
            raise InputError(f"{self.source} has tensors that this backbone has no place for: {names}.")

    def pixel_statistics(self) -> dict[str, RGB]:
        """`mean` and `std` as published with the weights, or nothing."""
        timm = self.config.get("pretrained_cfg", self.config)
        found = {key: timm.get(key, self._preprocessor.get(f"image_{key}")) for key in ("mean", "std")}
        return {key: tuple(value) for key, value in found.items() if value is not None}


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        for name in _WEIGHT_FILES:
            if (path / name).is_file():
                return path / name
        raise InputError(f"The folder {source} holds neither {' nor '.join(_WEIGHT_FILES)}.")
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(f"No weights at {source}. Give a file, a folder or a Hugging Face 'owner/name'.")
    return _download(source)


def _download(repository: str) -> Path:
    import huggingface_hub  # slow to import

    def fetch(name: str) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)  # needs no network
        try:
            return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, name))
        except OSError as error:
            raise InputError(
                f"Could not get {name} of {repository} from Hugging Face, and there is no such local path. "
                f"Check the name and the connection, or give a downloaded copy.\n{error}"
            ) from error

    if "architecture" not in _read_json(fetch("config.json")):  # timm keeps everything in that one file
        fetch("preprocessor_config.json")
    return fetch(_WEIGHT_FILES[0])


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
