"""Published weights, whose tensors are handed out strictly."""

import copy
import re
from typing import Any

import numpy as np

from gmtr_jax.errors import InputError


class Pretrained:
    """Named tensors and their publisher's settings. Every tensor must be taken, or excused by `finish`."""

    def __init__(self, source: str, tensors: dict[str, np.ndarray], config: dict[str, Any]) -> None:
        """`source` names them in messages."""
        self.source, self._tensors, self.config = source, tensors, config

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

    def finish(self, unused: str | None = None) -> None:
        """Refuses any tensor that was not taken, unless its name starts with the expression `unused`."""
        if left := sorted(name for name in self._tensors if not (unused and re.match(unused, name))):
            names = ", ".join(left[:5]) + (f" and {len(left) - 5} more" if len(left) > 5 else "")
            raise InputError(f"{self.source} has tensors that this backbone has no place for: {names}.")
