"""What a run reports: `metrics.jsonl`, TensorBoard events, `results.json` and the table of classes."""

import json
from collections.abc import Mapping
from typing import Any, Self

import tensorboardX
from etils import epath

from gmtr_jax.training.task import Result


class Log:
    """Writes figures by step. Those beyond `start` were lost with their steps, and are dropped."""

    def __init__(self, workdir: epath.Path, start: int) -> None:
        self._path = workdir / "metrics.jsonl"
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= start]
        write_whole(self._path, "".join(kept))
        self._board = tensorboardX.SummaryWriter(str(workdir / "tensorboard"), purge_step=start + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._board.close()

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **figures}) + "\n")
        for name, value in figures.items():
            self._board.add_scalar(name, value, step)


def write_whole(path: epath.Path, text: str) -> None:
    """Replaces a file at one stroke, so that no reader and no crash meets half of it."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


def report(workdir: epath.Path, result: Result, **facts: Any) -> dict[str, Any]:
    """Writes `results.json`, prints its table and returns its content."""
    content = {key: value for key, value in vars(result).items() if key != "details"} | facts | result.details
    write_whole(workdir / "results.json", json.dumps(content, indent=2) + "\n")
    rows = [*result.per_class.items(), (result.metric, result.value)]
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:<{width}}  {value:6.2f}" for name, value in rows]
    print(*lines[:-1], "-" * (width + 8), lines[-1], sep="\n")
    print(f"Step {content['step']}, {result.pairs:,} pairs: {result.protocol}.\nResults are in {workdir}")
    return content
