"""The training state, and the one jitted step that advances it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from ml_collections import ConfigDict

from gmtr_jax.models import Variables
from gmtr_jax.training.task import Task

_ADAM = optax.scale_by_adam()


class State(NamedTuple):
    """All that a checkpoint holds."""

    step: Array  # steps taken
    variables: Variables
    adam: optax.ScaleByAdamState


def initial_state(task: Task, seed: int, pretrained: Variables) -> State:
    """Random variables, with the pretrained ones in their places. Under `jit` the former are never drawn."""
    variables = flatten_dict(task.init(jax.random.key(seed)))
    for path, value in flatten_dict(pretrained).items():
        variables[path] = value.reshape(variables[path].shape)
    variables = unflatten_dict(variables)
    return State(jnp.zeros((), jnp.int32), variables, _ADAM.init(variables["params"]))


def rate_factor(train: ConfigDict, steps_taken: Array | int) -> Array:
    return 0.5 ** (steps_taken >= jnp.array(train.halve_after)).sum()


def make_train_step(task: Task, train: ConfigDict) -> Callable[[State, Any], tuple[State, dict[str, Array]]]:
    """One step of Adam, with the backbone at its own rate."""

    def train_step(state: State, batch: Any) -> tuple[State, dict[str, Array]]:
        def objective(params: Variables) -> tuple[Array, Any]:
            loss, metrics, updated = task.loss({**state.variables, "params": params}, batch, state.step + 1)
            return loss, (metrics, updated)

        params = state.variables["params"]
        (loss, (metrics, updated)), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        directions, adam = _ADAM.update(gradients, state.adam)
        factor = rate_factor(train, state.step)

        def descend(path: Any, param: Array, direction: Array) -> Array:
            rate = train.backbone_rate if path[0].key.endswith("backbone") else train.rate
            return param - factor * rate * direction

        params = jax.tree.map_with_path(descend, params, directions)
        state = State(state.step + 1, {**state.variables, **updated, "params": params}, adam)
        return state, {"loss": loss, **metrics, "rate": factor * train.rate}

    return train_step
