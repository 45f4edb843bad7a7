"""Finds pretrained weights, by Hugging Face name or on disk, and reads a backbone from them."""

import json
import re
from pathlib import Path
from typing import Any

from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.catalogue import Backbone
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.errors import InputError
from gmtr_jax.io.tensor_files import read_tensors

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# Files that shipped configs name, and that are not on Hugging Face.
_ORIGINS = {"mae_finetuned_vit_base.pth": "https://dl.fbaipublicfiles.com/mae/finetune/mae_finetuned_vit_base.pth"}


def load_backbone(backbone: Backbone, image_size: int) -> tuple[Backbone, dict[str, Any]]:
    """The complete settings, and the pretrained variables if the settings name any."""
    if not backbone.weights:
        return backbone.completed(), {}
    if backbone.module is not None and not backbone.weights.endswith(".safetensors"):
        raise InputError(
            f'For your own backbone, model.backbone.weights must be "" or a .safetensors file, not {backbone.weights}.'
        )
    weights = read_weights(backbone.weights)
    complete = backbone.completed(weights)
    return complete, complete.network(Compute()).convert(weights, image_size)


def read_weights(source: str) -> Pretrained:
    """`source` is a Hugging Face name, a folder laid out like such a repository, or a weights file."""
    path, config = _locate(source), {}
    # Only the standard file names belong to the JSON beside them: a download folder holds strangers.
    if path.name in _WEIGHT_FILES:
        config = _read_json(path.with_name("preprocessor_config.json")) | _read_json(path.with_name("config.json"))
    return Pretrained(source, read_tensors(path), config)


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        for name in _WEIGHT_FILES:
            if (path / name).is_file():
                return path / name
        raise InputError(f"The folder {source} holds neither {' nor '.join(_WEIGHT_FILES)}.")
    if path.name in _ORIGINS:
        raise InputError(
            f"No weights at {source}. Download {_ORIGINS[path.name]} to there, or give its path as "
            "--config.model.backbone.weights."
        )
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(f"No weights at {source}. Give a file, a folder or a Hugging Face 'owner/name'.")
    return _download(source)


def _download(repository: str) -> Path:
    import huggingface_hub  # slow to import

    def fetch(*names: str) -> Path:
        """The first of these files that the repository has."""
        for name in names:
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name), str):  # needs no network
                return Path(cached)
        for name in names:
            try:
                return Path(huggingface_hub.hf_hub_download(repository, name))
            except huggingface_hub.errors.LocalEntryNotFoundError as error:  # also an EntryNotFoundError
                raise _unreachable(repository, name, error) from error
            except huggingface_hub.errors.EntryNotFoundError:
                continue
            except OSError as error:
                raise _unreachable(repository, name, error) from error
        raise InputError(f"The Hugging Face repository {repository} has no {' and no '.join(names)}.")

    if "architecture" not in _read_json(fetch("config.json")):  # timm keeps everything in that one file
        fetch("preprocessor_config.json")
    return fetch(*_WEIGHT_FILES)


def _unreachable(repository: str, name: str, error: Exception) -> InputError:
    return InputError(
        f"Could not get {name} of {repository} from Hugging Face, and there is no such local path. "
        f"Check the name and the connection, or give a downloaded copy.\n{error}"
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
