"""The training loop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from jax import Array

from gmtr_jax.errors import InputError
from gmtr_jax.hardware import tuned_jit
from gmtr_jax.training.checkpoints import Checkpoints
from gmtr_jax.training.hosts import progress_bar, say
from gmtr_jax.training.logs import Log
from gmtr_jax.training.step import State, make_train_step
from gmtr_jax.training.task import Task

PATIENCE = 10  # this many steps in a row that are not finite end the run


def train(task: Task, state: State, workdir: epath.Path, validating: bool) -> State:
    """Takes the steps that remain, logging, validating and saving on the way. A signal saves and returns early."""
    settings, devices = task.experiment.train, task.devices
    start, last = int(state.step), settings.steps
    train_step = make_train_step(task.experiment, task.module, devices)

    def advance(state: State, batch: Any, stop: Array) -> tuple[State, dict[str, Array]]:
        state, metrics = train_step(state, batch)
        return state, {**metrics, "stop": stop.any()}  # any host's signal stops all hosts at the same step

    advance = tuned_jit(advance, donate_argnums=0)
    flags = {stop: devices.assemble(np.full(jax.local_device_count(), stop)) for stop in (False, True)}
    steps, rows, window = range(start + 1, last + 1), devices.own_rows(settings.batch_size), _Window(start)
    with (
        _stop_signals() as signalled,
        Checkpoints(workdir, settings.keep_checkpoints) as checkpoints,
        Log(workdir, start) as log,
        progress_bar("Training", last, "step", initial=start) as progress,
    ):
        for step, batch in zip(steps, devices.stream(lambda step: task.batch(step, rows), steps), strict=True):
            state, metrics = advance(state, batch, flags[signalled.is_set()])
            window.add(metrics)
            progress.update()

            save = step % settings.checkpoint_every == 0 or step == last or window.stop
            validate = validating and (step % settings.validate_every == 0 or step == last)
            if not (save or validate or step % settings.log_every == 0):
                continue
            figures = window.close()
            if validate:
                figures["validation"] = task.validate(devices.gather(state.variables))
                checkpoints.offer_best(step, state, figures["validation"])
            log.write(step, figures)
            progress.set_postfix(loss=f"{figures.get('loss', np.nan):.3f}", refresh=False)
            if save or window.stop:
                log.flush()
                checkpoints.save(step, state)
            if window.stop:
                break
            window.since = time.perf_counter()
    return state


class _Window:
    """The steps since the last log line. It reads one step behind, so the devices always have work queued."""

    def __init__(self, step: int) -> None:
        self.stop, self.since = False, time.perf_counter()
        self._step, self._failures = step, 0
        self._pending: dict[str, Array] | None = None
        self._rows: list[dict[str, Any]] = []

    def add(self, metrics: dict[str, Array] | None) -> None:
        if self._pending is not None:
            row, self._step = jax.device_get(self._pending), self._step + 1
            self.stop |= bool(row.pop("stop"))
            self._rows.append(row)
            self._failures = 0 if row["finite"] else self._failures + 1
            if self._failures:
                say(f"\nStep {self._step} was skipped: its loss or gradient is not finite.")
            if self._failures == PATIENCE:
                raise InputError(
                    f"{PATIENCE} steps in a row were not finite, up to step {self._step}. None reached the weights or "
                    "a checkpoint. Try --config.model.dtype=float32, or lower rates in another --workdir."
                )
        self._pending = metrics

    def close(self) -> dict[str, float]:
        """The means over the finite steps."""
        self.add(None)
        rows, self._rows = self._rows, []
        finite = [row for row in rows if row.pop("finite")]
        figures = {name: float(np.mean([row[name] for row in finite])) for name in rows[0] if finite}
        speed = len(rows) / (time.perf_counter() - self.since)
        return figures | {"skipped": len(rows) - len(finite), "steps_per_second": speed}


@contextlib.contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """Within the block, SIGTERM and Ctrl-C only set the event. A second Ctrl-C interrupts as usual."""
    event = threading.Event()

    def handle(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield event
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
