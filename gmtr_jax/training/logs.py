"""What a run logs as it trains: `metrics.jsonl` and TensorBoard events."""

import json
import time
from collections.abc import Mapping
from typing import Self

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from gmtr_jax.errors import InputError
from gmtr_jax.files import in_bucket, write_whole
from gmtr_jax.training.hosts import is_chief


class Log:
    """Writes figures by step, on the chief only. Those beyond `start` were lost with their steps."""

    def __init__(self, workdir: epath.Path, start: int) -> None:
        self._path = workdir / "metrics.jsonl"
        self._board = None
        if is_chief():
            self._lines = _lines_up_to(self._path, start)
            (workdir / "tensorboard").mkdir(exist_ok=True)
            # Not SummaryWriter: a failed write kills its thread, and then it blocks for good.
            self._board = EventsWriter(str(workdir / "tensorboard" / "events"), f".{start}")
            self._board.write_event(Event(step=start + 1, session_log=SessionLog(status=SessionLog.START)))
            write_whole(self._path, "".join(self._lines))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._board:
            self._board.close()

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        if not self._board:
            return
        scalars = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in figures.items()])
        self._board.write_event(Event(wall_time=time.time(), step=step, summary=scalars))
        self._lines.append(json.dumps({"step": step, **figures}) + "\n")
        if not in_bucket(self._path):
            with self._path.open("a") as file:
                file.write(self._lines.pop())
            self._board.flush()

    def flush(self) -> None:
        """A bucket cannot append, so there the files are written anew, with each checkpoint."""
        if self._board and in_bucket(self._path):
            self._board.flush()
            write_whole(self._path, "".join(self._lines))


def _lines_up_to(path: epath.Path, step: int) -> list[str]:
    """Without a last line that a crash cut short."""
    try:
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is not this run's log, and would be replaced. Move it away.") from None
