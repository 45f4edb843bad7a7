"""Orbax checkpoints: the newest states for resuming, and the best variables on validation."""

from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import epath

from gmtr_jax.models import Variables
from gmtr_jax.training.step import State


class Checkpoints:
    """Saves in the background. Leaving the `with` block waits for that."""

    def __init__(self, workdir: epath.Path) -> None:
        def manager(name: str, **options: Any) -> ocp.CheckpointManager:
            return ocp.CheckpointManager(workdir / name, options=ocp.CheckpointManagerOptions(**options))

        self._recent = manager("checkpoints", max_to_keep=2)
        self._best = manager("best", max_to_keep=1, best_fn=lambda metrics: metrics["score"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._recent.close()
        self._best.close()

    def latest_step(self) -> int | None:
        return self._recent.latest_step()

    def save(self, step: int, state: State) -> None:
        self._recent.save(step, args=ocp.args.StandardSave(state), force=True)

    def restore(self, like: State) -> State:
        return self._recent.restore(self.latest_step(), args=ocp.args.StandardRestore(like))

    def offer_best(self, step: int, variables: Variables, score: float) -> None:
        """Keeps the variables if they beat the best so far."""
        self._best.wait_until_finished()
        best = self._best.best_step()
        if best is None or (step > best and score > self._best.metrics(best)["score"]):
            self._best.save(step, args=ocp.args.StandardSave(variables), metrics={"score": score}, force=True)
            self._best.wait_until_finished()  # before a later checkpoint can put this step in the past

    def restore_best(self, like: Variables) -> tuple[int, Variables] | None:
        step = self._best.best_step()
        like = jax.tree.map(ocp.utils.to_shape_dtype_struct, like)
        return None if step is None else (step, self._best.restore(step, args=ocp.args.StandardRestore(like)))
