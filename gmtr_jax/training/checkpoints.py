"""Orbax checkpoints: the newest states for resuming, and the best variables on validation.

A checkpoint is a nested dictionary with a checksum. Every host reads it whole, so the hosts that resume
a run need not resemble those that saved it.
"""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint.checkpoint_managers import BestN, LatestN

from gmtr_jax.errors import InputError
from gmtr_jax.io.migration import give_best_its_metrics
from gmtr_jax.models.family import Variables
from gmtr_jax.training.hosts import all_agree, is_chief, say
from gmtr_jax.training.step import State


def _checksum(tree: Any) -> Any:
    """The sum of all 32-bit words: the same however the arrays are sharded, in NumPy and under `jit`."""
    xp = np if isinstance(jax.tree.leaves(tree)[0], np.ndarray) else jnp
    return xp.stack([x.view(np.uint32).sum(dtype=np.uint32) for x in jax.tree.leaves(tree)]).sum(dtype=np.uint32)


def saved_steps(folder: epath.Path) -> list[int]:
    """Those of the finished checkpoints, newest first."""
    steps = ocp.step.standard_name_format().find_all(folder) if folder.exists() else ()
    return sorted((metadata.step for metadata in steps), reverse=True)


def read(folder: epath.Path) -> dict[str, Any]:
    """One checkpoint as NumPy arrays, checked."""
    try:
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            layout = handler.metadata(folder / "default").tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
            tree = handler.restore(folder / "default", args=ocp.args.PyTreeRestore(restore_args=as_numpy))
        tree = jax.tree.map(np.asarray, tree)
        if tree.pop("checksum") != _checksum(tree):
            raise ValueError("its checksum is wrong")
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore report damage in many ways
        raise InputError(f"The checkpoint {folder} is damaged: {str(error)[:300]}") from error
    return tree


def newest_state(workdir: epath.Path, tidy: bool) -> State | None:
    """The newest whole checkpoint. With `tidy`, damaged ones after it are moved to `damaged/`."""
    folder = workdir / "checkpoints"
    tree, damaged = _newest(folder)
    if tree is None and damaged:
        raise InputError(
            f"No checkpoint in {folder} is whole. Nothing was changed; to start again, use another --workdir."
        )
    if tidy:
        _set_aside(damaged)
    return None if tree is None else State(tree["step"], tree["variables"], optax.ScaleByAdamState(**tree["adam"]))


def best_variables(workdir: epath.Path) -> tuple[int, Variables] | None:
    """The step and variables that were best on validation, if the run validated and they are whole."""
    tree, _ = _newest(workdir / "best")  # each beat the one before
    return None if tree is None else (int(tree["step"]), tree["variables"])


def _newest(folder: epath.Path) -> tuple[dict[str, Any] | None, list[epath.Path]]:
    """The newest checkpoint that can be read, and those after it that cannot."""
    tree, damaged = None, []
    for path in (folder / str(step) for step in saved_steps(folder)):
        try:
            tree = read(path)
            break
        except InputError as error:
            say(f"{error}\nGoing on without it.")
            damaged.append(path)
    if not all_agree(str(tree and tree["step"])):
        raise InputError(f"The hosts see different checkpoints in {folder}. They must share the workdir.")
    return tree, damaged


def _set_aside(damaged: list[epath.Path]) -> None:
    for path in damaged if is_chief() else ():
        folder = path.parent.parent / "damaged"
        folder.mkdir(exist_ok=True)
        (folder / "README").write_text("Checkpoints that could not be read.\n")  # a bucket has no empty folders
        path.rename(folder / f"{path.parent.name}-{path.name}-{uuid.uuid4().hex[:8]}")
    all_agree("moved")


def _score(metrics: Any) -> float:
    return metrics["score"]


class Checkpoints:
    """Saves in the background, atomically. Leaving the `with` block waits for that."""

    def __init__(self, workdir: epath.Path, keep: int) -> None:
        def manager(name: str, **options: Any) -> ocp.CheckpointManager:
            return ocp.CheckpointManager(
                workdir / name, options=ocp.CheckpointManagerOptions(cleanup_tmp_directories=True, **options)
            )

        self._workdir, self._checksum = workdir, jax.jit(_checksum)
        _, damaged = _newest(workdir / "best")
        _set_aside(damaged)
        for step in saved_steps(workdir / "best") if is_chief() else ():
            give_best_its_metrics(workdir / "best" / str(step), read)
        all_agree("ranked")
        self._recent = manager("checkpoints", preservation_policy=LatestN(keep))
        self._best = manager("best", best_fn=_score, preservation_policy=BestN(get_metric_fn=_score, n=1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None or jax.process_count() == 1:  # after an error, other hosts may never answer
            with self._writing():
                self._recent.close()
                self._best.close()

    def save(self, step: int, state: State) -> None:
        self._save(self._recent, step, {"step": state.step, "variables": state.variables, "adam": state.adam._asdict()})

    def offer_best(self, step: int, state: State, score: float) -> None:
        """Keeps the state's variables if they beat the best so far. Orbax would first write them, then compare."""
        record = self._best.best_step()
        if record is None or (step > record and score > _score(self._best.metrics(record))):
            self._save(self._best, step, {"step": state.step, "variables": state.variables}, {"score": score})
            with self._writing():
                self._best.wait_until_finished()  # before a later checkpoint can put this step in the past

    def _save(self, manager: ocp.CheckpointManager, step: int, tree: dict[str, Any], metrics: Any = None) -> None:
        content = ocp.args.StandardSave({**tree, "checksum": self._checksum(tree)})
        with self._writing():
            manager.save(step, args=content, metrics=metrics, force=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as ValueError
            raise OSError(
                f"Could not write a checkpoint in {self._workdir}. Is the disk full? Earlier checkpoints are "
                f"whole, and the same command resumes from them. Cause: {str(error)[:300]}"
            ) from error
