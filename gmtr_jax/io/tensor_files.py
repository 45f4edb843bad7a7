"""Reads named tensors from safetensors and PyTorch files, without PyTorch and without running any of it."""

import argparse
import collections
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from gmtr_jax.errors import InputError

_STORAGE_TYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """All tensors of a `.safetensors` file, or the state dictionary of a file written by `torch.save`."""
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.numpy.load_file(path)
        return _read_torch(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path} is not a readable safetensors or PyTorch weights file: {error}") from error


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, data: bytes) -> np.ndarray:
        dtype = self.storage.dtype
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)  # checks bounds


class _Unpickler(pickle.Unpickler):
    """Builds plain containers and descriptions of tensors. Any other class or function is refused."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "argparse", "Namespace":  # training scripts save their flags beside the weights
                return argparse.Namespace
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *fields: _Tensor(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return np.dtype(_STORAGE_TYPES[name])
        raise InputError(f"loading it would run {module}.{name}. Save only the state dictionary.")

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, *_ = pid
        self.dtypes[key] = dtype
        return _Storage(key, dtype)


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
        file.seek(0)
        content, storages = _read_zip(file) if zipped else _read_legacy(file)
    for wrapper in "model", "state_dict":
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping) or not all(isinstance(x, _Tensor) for x in content.values()):
        raise InputError("it holds no state dictionary, at the top or under 'model' or 'state_dict'.")
    # DataParallel puts "module." before every name.
    return {name.removeprefix("module."): x.view(storages[x.storage.key]) for name, x in content.items()}


def _read_zip(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].split("/")[0]
        unpickler = _Unpickler(archive.open(f"{folder}/data.pkl"))
        return unpickler.load(), {key: archive.read(f"{folder}/data/{key}") for key in unpickler.dtypes}


def _read_legacy(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    """Before PyTorch 1.6: five pickles, then each storage as its length and its bytes."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise InputError("it was not written by torch.save.")
    _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
    unpickler = _Unpickler(file)
    content, storages = unpickler.load(), {}
    for key in _Unpickler(file).load():
        storages[key] = file.read(int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize)
    return content, storages
