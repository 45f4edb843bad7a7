"""The training state, and the one jitted step that advances it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from ml_collections import FrozenConfigDict

from gmtr_jax.config.experiment import Experiment
from gmtr_jax.errors import InputError
from gmtr_jax.models.family import Family, Loss, Step, Variables
from gmtr_jax.training.sharding import Devices

_ADAM = optax.scale_by_adam()
_HALVING_SHARES = (0.4, 0.65, 0.8, 0.9)  # of the steps, where `train.halve_after` is None


class State(NamedTuple):
    """All that a run needs to go on: a batch is a function of the seed and the step."""

    step: Array  # steps taken
    variables: Variables
    adam: optax.ScaleByAdamState


def initial_state(model: Family, seed: int, pretrained: Variables) -> State:
    """Random variables, with the pretrained ones in their places. Under `jit` those are never drawn."""
    variables = flatten_dict(model.init(jax.random.key(seed)))
    for path, value in flatten_dict(pretrained).items():
        if value.shape != variables[path].shape:
            raise InputError(f"The weights' {'/'.join(path)} has shape {value.shape}, not {variables[path].shape}.")
        variables[path] = value
    variables = unflatten_dict(variables)
    return State(jnp.zeros((), jnp.int32), variables, _ADAM.init(variables["params"]))


def placed_initial_state(model: Family, seed: int, pretrained: Variables, devices: Devices, split: bool) -> State:
    def initialise(seed: int, pretrained: Variables) -> State:
        state = initial_state(model, seed, pretrained)
        return jax.lax.with_sharding_constraint(state, devices.spread(state, split))

    return jax.jit(initialise)(seed, pretrained)


def halving_schedule(train: FrozenConfigDict) -> optax.Schedule:
    """The factor on the rates, by the number of steps taken."""
    after = train.halve_after
    if after is None:
        after = tuple(max(1, round(share * train.steps)) for share in _HALVING_SHARES)
    return optax.piecewise_constant_schedule(1.0, {step: 0.5 ** after.count(step) for step in after})


def make_train_step(
    experiment: Experiment, module: Any, devices: Devices
) -> Callable[[State, Any], tuple[State, dict[str, Array]]]:
    """One step of Adam, with the backbone at its own rate. A step that is not finite changes nothing."""
    train, schedule = experiment.train, halving_schedule(experiment.train)

    def rate_setting(part: str) -> str:
        return "backbone_rate" if part.endswith("backbone") and train.backbone_rate is not None else "rate"

    def train_step(state: State, batch: Any) -> tuple[State, dict[str, Array]]:
        shardings, params = devices.spread(state, train.shard_parameters), state.variables["params"]
        # Gathering the parameters here keeps the compiler from gathering the examples instead.
        whole = jax.lax.with_sharding_constraint(state.variables, devices.replicated)
        number = state.step + 1
        step = Step(number, jax.random.fold_in(jax.random.key(experiment.seed), number), experiment.settings)
        compute_loss = functools.partial(experiment.model.loss, module, step=step)
        loss, gradients = loss_and_gradients(compute_loss, whole, batch, train.microbatches)
        gradients = jax.lax.with_sharding_constraint(gradients, shardings.variables["params"])

        labels = {part: rate_setting(part) for part in params}
        rates = {name: train[name] * schedule(state.step) for name in set(labels.values())}
        descend = optax.partition({name: optax.scale_by_learning_rate(rate) for name, rate in rates.items()}, labels)
        directions, adam = _ADAM.update(gradients, state.adam)
        updates, _ = descend.update(directions, descend.init(params))
        advanced = {**state.variables, **loss.updated, "params": optax.apply_updates(params, updates)}

        norm = _norm(gradients)
        finite = jnp.isfinite(loss.value + norm + _norm(loss.updated))
        variables, adam = optax.tree.where(finite, (advanced, adam), (state.variables, state.adam))
        state = jax.lax.with_sharding_constraint(State(number, variables, adam), shardings)
        metrics = {"loss": loss.value, **loss.metrics, "gradient_norm": norm, **rates, "finite": finite}
        return state, jax.lax.with_sharding_constraint(jax.tree.map(jnp.asarray, metrics), devices.replicated)

    return train_step


def _norm(tree: Variables) -> Array:
    """Vectors are joined first: a GPU would launch one kernel for each of the hundreds."""
    leaves = jax.tree.leaves(tree)
    vectors = jnp.concatenate([jnp.zeros(1), *(x for x in leaves if x.ndim == 1)])
    return optax.tree.norm([vectors, *(x for x in leaves if x.ndim != 1)])


def loss_and_gradients(
    compute_loss: Callable[[Variables, Any], Loss], variables: Variables, batch: Any, parts: int = 1
) -> tuple[Loss, Variables]:
    """The loss and gradient of the whole batch, computed in `parts`."""

    def differentiate(updated: Variables, batch: Any) -> tuple[Variables, Loss]:
        def objective(params: Variables) -> tuple[Array, Loss]:
            loss = compute_loss({**variables, **updated, "params": params}, batch)
            return loss.value, loss

        return jax.grad(objective, has_aux=True)(variables["params"])

    if parts == 1:
        gradients, loss = differentiate({}, batch)
        return loss, gradients

    def add(carry: tuple[Variables, Variables], part: Any) -> tuple[tuple[Variables, Variables], Loss]:
        total, updated = carry
        gradients, loss = differentiate(updated, part)
        return (optax.tree.add_scale(total, loss.weight, gradients), loss.updated), loss._replace(updated={})

    # Part k is rows k, k + parts, ..., so every row stays on its device.
    split = jax.tree.map(lambda x: x.reshape(len(x) // parts, parts, *x.shape[1:]).swapaxes(0, 1), batch)
    others = {name: tree for name, tree in variables.items() if name == "batch_stats"}
    (total, updated), losses = jax.lax.scan(add, (optax.tree.zeros_like(variables["params"]), others), split)
    count = jnp.maximum(jnp.sum(losses.weight), 1)
    value, metrics = jax.tree.map(lambda x: (x * losses.weight).sum() / count, (losses.value, losses.metrics))
    return Loss(value, count, metrics, updated), optax.tree.scale(1 / count, total)
