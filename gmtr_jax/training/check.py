"""`gmtr check`: does each family's tuned path give, on these devices, what plain float32 gives?"""

import contextlib
import dataclasses
import functools
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from gmtr_jax.backbones.base import Compute
from gmtr_jax.config.defaults import default_settings
from gmtr_jax.config.experiment import Experiment
from gmtr_jax.errors import InputError
from gmtr_jax.files import in_bucket
from gmtr_jax.hardware import Runtime, choose_compute, tuned_jit
from gmtr_jax.models.family import Family, Step, Variables
from gmtr_jax.models.registry import FAMILIES, name_of
from gmtr_jax.training import checkpoints
from gmtr_jax.training.hosts import all_agree, from_chief, is_chief
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import State, loss_and_gradients, make_train_step, placed_initial_state

PLAIN = Runtime(dtype="float32", tuned=False)
# Of the relative errors, forward and backward. A wrong kernel's are about 1. Emulated on a CPU, those of bfloat16
# reach 0.007 and 0.26, the latter where rounding turns ReLUs on and off.
TOLERANCES = {"float32": (1e-3, 1e-2), "bfloat16": (0.05, 0.5)}
# The settings that avoid a tuned path, from the cheapest to the dearest.
_REMEDIES: tuple[dict[str, Any], ...] = (
    {"cudnn_attention": False},
    {"dtype": "float32"},
    {"tuned": False},
    {"dtype": "float32", "tuned": False},
)
_POINTS, _TIMED_POINTS = 8, 20
_TIMED_STEPS, _TIMED_SECONDS = 2, 2.0  # at least


class Comparison(NamedTuple):
    forward: float  # the relative error on the worst device
    backward: float
    problem: str  # empty if there is none


class Finding(NamedTuple):
    model: str
    precision: str
    attention: str
    comparison: Comparison
    remedy: str | None  # the flags with which it agrees, if it did not and any do
    restored: bool | None  # None if the hosts share no folder

    @property
    def passed(self) -> bool:
        return not self.comparison.problem and self.restored is not False


class Timing(NamedTuple):
    seconds: float  # of a step
    gibibytes: float | None  # on each device


def check_all(runtime: Runtime, folder: str | None) -> Iterator[Finding]:
    """Checkpoints are tried in a new folder within `folder`, by default the system's temporary one."""
    with _scratch(folder) as scratch:
        models = [item for family in FAMILIES.values() for item in family.miniatures().items()]
        for number, (name, model) in enumerate(models):
            yield check_model(name, model, runtime, scratch and scratch / f"model{number}")


def check_model(name: str, model: Family, runtime: Runtime, scratch: epath.Path | None) -> Finding:
    """Every device gets the same example, in one program as in training, and is compared with the host's CPU."""
    devices, host = Devices(), Devices(Mesh(np.array([_host_device()]), ("data",)))
    state = placed_initial_state(model, 0, {}, devices, split=True)
    variables = jax.device_get(devices.gather(state.variables))
    expected = _outputs(model, variables, choose_compute(PLAIN), host)

    @functools.cache
    def compare(compute: Compute) -> Comparison:
        try:
            return _compare(_outputs(model, variables, compute, devices), expected, model.precision(compute))
        except (RuntimeError, TypeError, ValueError) as error:  # a kernel that the device or its compiler refuses
            return Comparison(np.nan, np.nan, f"it fails with {type(error).__name__}: {str(error)[:300]}")

    compute = choose_compute(runtime, devices.count)
    comparison, remedy = compare(compute), None
    for changes in _REMEDIES if comparison.problem else ():
        if not compare(choose_compute(dataclasses.replace(runtime, **changes), devices.count)).problem:
            remedy = " ".join(f"--config.model.{key}={str(value).lower()}" for key, value in changes.items())
            break
    restored = None if scratch is None else _survives_a_checkpoint(state, devices, scratch)
    return Finding(
        name, np.dtype(model.precision(compute)).name, model.attention(compute), comparison, remedy, restored
    )


def _host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return jax.local_devices()[0]


def _outputs(model: Family, variables: Variables, compute: Compute, devices: Devices) -> tuple[Any, Any]:
    """What the model computes outside training, with a row for each device, and its loss's gradient."""
    module, settings, rng = model.build(compute), default_settings(name_of(model)), np.random.default_rng(0)
    examples = model.example(rng, 1, _POINTS), model.training_example(rng, 1, _POINTS, settings)
    copies = len(devices.own_rows(devices.count))
    shown, trained = devices.assemble(jax.tree.map(lambda x: np.repeat(x, copies, axis=0), examples))

    def both(variables: Variables, shown: Any, trained: Any) -> tuple[Any, Any]:
        loss = functools.partial(model.probe_loss, module, step=Step(jnp.ones((), int), jax.random.key(0), settings))
        return model.probe(module, variables, shown), loss_and_gradients(loss, variables, trained)[1]

    return jax.device_get(devices.jit(both)(devices.place(variables), shown, trained))


def _compare(found: tuple[Any, Any], expected: tuple[Any, Any], precision: Any) -> Comparison:
    (outputs, gradients), (true_outputs, true_gradients) = jax.tree.map(np.float64, (found, expected))
    by_device = np.max(
        [[_relative_error(row, true[0]) for row in x] for x, true in zip(outputs, true_outputs, strict=True)], axis=0
    )
    by_part = [_relative_error(_joined(gradients[part]), _joined(true_gradients[part])) for part in gradients]
    forward, backward = float(by_device.max()), float(np.max(by_part))

    most_forward, most_backward = TOLERANCES[np.dtype(precision).name]
    problem = ""
    if not forward <= most_forward:
        wrong = [
            str(device)
            for device, error in zip(Devices().mesh.devices, by_device, strict=True)
            if not error <= most_forward
        ]
        problem = f"its outputs are wrong on {'every device' if len(wrong) == len(by_device) else ', '.join(wrong)}"
    elif not backward <= most_backward:
        problem = "its gradient is wrong"
    return Comparison(forward, backward, problem)


def _joined(tree: Any) -> np.ndarray:
    return np.concatenate([x.ravel() for x in jax.tree.leaves(tree)])


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _survives_a_checkpoint(state: State, devices: Devices, folder: epath.Path) -> bool:
    try:
        with checkpoints.Checkpoints(folder, keep=1) as saver:
            saver.save(0, state)
        restored = checkpoints.newest_state(folder, tidy=False)
    except InputError:
        return False
    saved = jax.device_get(devices.gather(state))
    return restored is not None and jax.tree.all(jax.tree.map(np.array_equal, restored, saved))


@contextlib.contextmanager
def _scratch(parent: str | None) -> Iterator[epath.Path | None]:
    """A new folder that every host sees, or None."""
    parent = parent or tempfile.gettempdir()
    top = epath.Path(parent if in_bucket(parent) else Path(parent).expanduser().absolute())
    folder = top / f"gmtr-check-{from_chief(secrets.randbelow(2**31))}"
    if is_chief():
        folder.mkdir(parents=True)
        (folder / "README").write_text("Checkpoints of `gmtr check`, which deletes them.\n")
    try:
        all_agree("made")
        yield folder if all_agree(str((folder / "README").exists())) else None
        all_agree("done")
    finally:
        if is_chief():
            folder.rmtree()


def time_step(experiment: Experiment) -> Timing:
    """One training step of the full-size model, on a random batch that is already on the devices."""
    devices, train, model = Devices(), experiment.train, experiment.model
    devices.require_even_split(train.batch_size, train.microbatches)
    module = model.build(choose_compute(experiment.runtime, devices.count))
    rows = len(devices.own_rows(train.batch_size))
    batch = devices.assemble(model.training_example(np.random.default_rng(0), rows, _TIMED_POINTS, experiment.settings))
    state = placed_initial_state(model, experiment.seed, {}, devices, train.shard_parameters)
    step = tuned_jit(make_train_step(experiment, module, devices), donate_argnums=0).lower(state, batch).compile()

    def seconds_each(count: int) -> float:
        nonlocal state
        start, previous = time.perf_counter(), None
        for _ in range(count):
            state, metrics = step(state, batch)
            jax.block_until_ready(previous)  # one step behind, as the training loop is
            previous = metrics
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / count

    seconds_each(1)  # the first call sets up what later ones reuse
    count = from_chief(max(_TIMED_STEPS, int(_TIMED_SECONDS / seconds_each(1))))
    memory: Any = step.memory_analysis()
    return Timing(seconds_each(count), memory and (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30)
