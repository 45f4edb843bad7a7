"""What a run reports: `metrics.jsonl`, TensorBoard events, `results.json` and the table of classes."""

import json
import time
from collections.abc import Mapping
from typing import Any, Self

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from gmtr_jax.files import write_whole
from gmtr_jax.training.hosts import is_chief
from gmtr_jax.training.task import Result


class Log:
    """Writes figures by step, on the chief only. Those beyond `start` were lost with their steps."""

    def __init__(self, workdir: epath.Path, start: int) -> None:
        self._path = workdir / "metrics.jsonl"
        self._board = None
        if is_chief():
            (workdir / "tensorboard").mkdir(exist_ok=True)
            # Not SummaryWriter: a failed write kills its thread, and then it blocks for good.
            self._board = EventsWriter(str(workdir / "tensorboard" / "events"), f".{start}")
            self._board.write_event(Event(step=start + 1, session_log=SessionLog(status=SessionLog.START)))
            lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
            self._lines = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= start]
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
        if "://" not in str(self._path):
            with self._path.open("a") as file:
                file.write(self._lines.pop())
            self._board.flush()

    def flush(self) -> None:
        """A bucket cannot append, so there the files are written anew, with each checkpoint."""
        if self._board and "://" in str(self._path):
            self._board.flush()
            write_whole(self._path, "".join(self._lines))


def results(result: Result, **facts: Any) -> dict[str, Any]:
    """The content of `results.json`."""
    keys = "metric", "value", "per_class", "pairs", "protocol"
    return {key: getattr(result, key) for key in keys} | facts | result.details


def report(workdir: epath.Path, content: Mapping[str, Any]) -> None:
    """Writes `results.json` and prints its table."""
    write_whole(workdir / "results.json", json.dumps(content, indent=2) + "\n")
    rows = [*content["per_class"].items(), (content["metric"], content["value"])]
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:<{width}}  {value:6.2f}" for name, value in rows]
    print(*lines[:-1], "-" * (width + 8), lines[-1], sep="\n")
    print(f"Step {content['step']}, {content['pairs']:,} pairs: {content['protocol']}.\nResults are in {workdir}")
