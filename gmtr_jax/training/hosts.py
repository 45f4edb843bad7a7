"""Several processes as one run: joining, agreeing, and leaving when another has died."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from gmtr_jax.errors import InputError

HEARTBEAT_SECONDS = 30  # a host that is silent for this long counts as dead


@contextlib.contextmanager
def joined(coordinator: str | None, processes: int | None, process_id: int | None) -> Iterator[None]:
    """Runs the block as one process of many: as the flags say, or else as a TPU pod's or Slurm's environment does."""
    explicit = (coordinator, processes, process_id)
    if None in explicit and any(value is not None for value in explicit):
        raise InputError("--coordinator, --processes and --process-id go together.")
    loopback = coordinator is not None and coordinator.startswith(("127.", "localhost:"))
    jax.config.update("jax_enable_preemption_service", False)  # the training loop handles SIGTERM itself
    try:
        jax.distributed.initialize(
            *explicit,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if loopback else None,  # by default, every interface
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except ValueError as error:
        raise InputError(f"Cannot join a cluster ({error}) Give --coordinator, --processes and --process-id.") from None
    try:
        yield
    except BaseException as error:
        # An ordinary exit would wait for the other processes, which may be dead or waiting for this one.
        if isinstance(error, InputError | OSError):
            print(f"error: {error}", file=sys.stderr, flush=True)
        else:
            traceback.print_exc()
        os._exit(1)


def is_chief() -> bool:
    """Whether this is the one process that writes logs and results."""
    return jax.process_index() == 0


def say(message: str) -> None:
    if is_chief():
        print(message, file=sys.stderr)


def progress_bar(title: str, total: int, unit: str, initial: int = 0, shown: bool = True) -> tqdm:
    pause = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every redraw
    return tqdm(
        desc=title, total=total, unit=unit, initial=initial, mininterval=pause, disable=not (shown and is_chief())
    )


def all_agree(text: str) -> bool:
    """Whether every process passed the same text, of at most 64 bytes. Also a barrier."""
    if jax.process_count() == 1:
        return True
    own = np.frombuffer(text.encode().ljust(64), np.uint8)
    return bool((multihost_utils.process_allgather(own) == own).all())


def from_chief(number: int) -> int:
    """The first process's number, which must be below 2^31."""
    return number if jax.process_count() == 1 else int(multihost_utils.broadcast_one_to_all(np.int32(number)))
