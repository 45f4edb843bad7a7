"""What a run reports: `metrics.jsonl`, TensorBoard events, `results.json` and the table of classes."""

import json
from collections.abc import Mapping
from typing import Any, Self

import tensorboardX
from etils import epath

from gmtr_jax.files import write_whole
from gmtr_jax.training.hosts import is_chief
from gmtr_jax.training.task import Result


class Log:
    """Writes figures by step, on the chief only. Those beyond `start` were lost with their steps."""

    def __init__(self, workdir: epath.Path, start: int) -> None:
        self._path = workdir / "metrics.jsonl"
        self._board = (
            tensorboardX.SummaryWriter(str(workdir / "tensorboard"), purge_step=start + 1) if is_chief() else None
        )
        if self._board:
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
        for name, value in figures.items():
            self._board.add_scalar(name, value, step)
        self._lines.append(json.dumps({"step": step, **figures}) + "\n")
        if "://" not in str(self._path):
            with self._path.open("a") as file:
                file.write(self._lines.pop())

    def flush(self) -> None:
        """A bucket cannot append, so there the file is written anew, with each checkpoint."""
        if self._board and "://" in str(self._path):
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
