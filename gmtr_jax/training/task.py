"""What the trainer needs to know about a kind of problem."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array
from matplotlib.figure import Figure

from gmtr_jax.models import Variables


class Loss(NamedTuple):
    value: Array
    weight: Array | int  # the number of things that `value` is a mean over, so that microbatches add up exactly
    metrics: dict[str, Array]
    updated: Variables  # variables that are not parameters, such as BatchNorm's averages


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of an evaluation, as `results.json` holds it."""

    metric: str
    value: float  # percent
    per_class: dict[str, float]
    pairs: int
    protocol: str
    details: dict[str, Any]
    lower_is_better: bool = False


class Task(Protocol):
    def require(self, split: str, held_out: bool) -> None:
        """Raises `InputError` unless the split exists: in the evaluation's data if `held_out`, else the training's."""

    def identity(self) -> str:
        """A digest of the training data."""

    def batch(self, step: int, rows: np.ndarray) -> Any:
        """Those rows of a step's batch, as a pytree of NumPy arrays: a pure function of the seed and the step."""

    def loss(self, variables: Variables, batch: Any, step: Array) -> Loss: ...

    def evaluate(self, variables: Variables, split: str, held_out: bool) -> Result: ...

    def plots(self, variables: Variables, split: str) -> dict[str, Figure]:
        """Pictures of the model's answers on held-out data, by file name."""
