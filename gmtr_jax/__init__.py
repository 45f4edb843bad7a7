"""Keypoint matching in JAX. Each name is imported on first use, so importing the package costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

from gmtr_jax.errors import InputError

if TYPE_CHECKING:
    from gmtr_jax import ops
    from gmtr_jax.api.calls import load, match, transfer
    from gmtr_jax.api.qap import solve_lawler, solve_qap
    from gmtr_jax.graphs.qaplib import read_qaplib

__all__ = ["InputError", "load", "match", "ops", "read_qaplib", "solve_lawler", "solve_qap", "transfer"]

_HOMES = {
    **dict.fromkeys(["load", "match", "transfer"], "api.calls"),
    **dict.fromkeys(["solve_lawler", "solve_qap"], "api.qap"),
    "read_qaplib": "graphs.qaplib",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("gmtr_jax.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'gmtr_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gmtr_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
