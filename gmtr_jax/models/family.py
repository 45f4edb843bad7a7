"""What the rest of the library needs to know about a family of models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.catalogue import Backbone

Variables = dict[str, Any]
Settings = Mapping[str, Any]  # by their dotted keys, such as "train.loss"
BackboneLoader = Callable[[Backbone, int], tuple[Backbone, Variables]]


class Step(NamedTuple):
    """What a loss may depend on besides the batch."""

    number: Array  # counted from 1
    key: Array  # for dropout
    settings: Settings


class Loss(NamedTuple):
    value: Array
    weight: Array | int  # the number of things that `value` is a mean over, so that microbatches add up exactly
    metrics: dict[str, Array]
    updated: Variables  # variables that are not parameters, such as BatchNorm's averages


@dataclasses.dataclass(frozen=True)
class Family:
    """An instance describes one model: a subclass's fields are the settings under `model`.

    Most families extend `MatchingFamily` or `TransferFamily`, and need only fields and `build`.
    """

    PROBLEM: ClassVar[str]  # "matching", "transfer" or "qap": it decides the data, the evaluation and the public call
    SETTINGS: ClassVar[Settings] = {}  # its settings outside `model`, and its own defaults for the common ones

    def build(self, compute: Compute) -> Any:
        """The Flax module."""
        raise NotImplementedError

    def example(self, rng: np.random.Generator, size: int, points: int) -> Any:
        """A random batch of `size` rows, as `inputs` and `loss` take it."""
        raise NotImplementedError

    def inputs(self, batch: Any) -> tuple[Any, ...]:
        """The module's arguments for a batch."""
        raise NotImplementedError

    def loss(self, module: Any, variables: Variables, batch: Any, step: Step) -> Loss:
        raise NotImplementedError

    def training_example(self, rng: np.random.Generator, size: int, points: int, settings: Settings) -> Any:
        """A random batch for `loss`, where that takes another kind than `inputs`."""
        return self.example(rng, size, points)

    def init(self, key: Array) -> Variables:
        """Random variables."""
        return self.build(Compute()).init(key, *self.inputs(self.example(np.random.default_rng(0), 1, 1)))

    def with_pretrained(self, load: BackboneLoader) -> tuple[Self, Variables]:
        """This model with the settings that were left to its weights, and those weights in their places."""
        return self, {}

    def measured(self, examples: Any) -> Self:
        """This model with the settings that were left to its training data."""
        return self

    def unused(self, settings: Settings) -> dict[str, str]:
        """The settings that this model would ignore, each with the reason. To change one is an error."""
        return {}

    def check(self, settings: Settings) -> None:
        """Raises `InputError` for settings that do not go together."""

    def attention(self, compute: Compute) -> str:
        """The form of attention that its backbone runs, for reports."""
        return "none"

    def precision(self, compute: Compute) -> DTypeLike:
        """That of its large products, for reports."""
        return compute.dtype

    def recipe(self) -> str:
        """What is trained, in words. The rates of a config suit an export only if theirs are the same."""
        return "a model without an adapter"

    def probe(self, module: Any, variables: Variables, batch: Any) -> list[Array]:
        """Outputs that change smoothly with rounding, each with a row for each of the batch's, for `gmtr check`."""
        raise NotImplementedError

    def probe_loss(self, module: Any, variables: Variables, batch: Any, step: Step) -> Loss:
        """Likewise a loss, whose gradient is compared."""
        return self.loss(module, variables, batch, step)

    @classmethod
    def miniatures(cls) -> dict[str, Self]:
        """Small models that between them take every tuned path of the family, for `gmtr check`."""
        return {}
