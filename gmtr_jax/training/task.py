"""What the trainer needs to know about a kind of problem."""

import dataclasses
from typing import Any, Protocol

from etils import epath
from jax import Array

from gmtr_jax.models import Variables


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of an evaluation, as `results.json` holds it."""

    metric: str
    value: float  # percent
    per_class: dict[str, float]
    pairs: int
    protocol: str
    details: dict[str, Any]


class Task(Protocol):
    def init(self, key: Array) -> Variables:
        """Random variables for the model."""

    def splits(self) -> list[str]:
        """The splits that the data has."""

    def batch(self, step: int) -> Any:
        """A step's batch as a pytree of NumPy arrays: a pure function of the seed and the step."""

    def loss(
        self, variables: Variables, batch: Any, step: Array
    ) -> tuple[Array, dict[str, Array], Variables]:
        """The loss, other figures to log, and the updated variables that are not parameters."""

    def evaluate(self, variables: Variables, split: str) -> Result:
        """The task's metric, for which higher is better."""

    def plot(self, variables: Variables, split: str, workdir: epath.Path) -> None:
        """Leaves pictures of the model's answers."""
