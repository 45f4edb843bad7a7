"""Full-size training and inference with random weights: `python -m benchmarks.steps gmtr` or `chm`."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from benchmarks import mock_spair
from benchmarks.programs import POINTS, inference, make_task, with_random_weights
from benchmarks.timing import flags, heading, launch, milliseconds, row
from gmtr_jax.compilation import keep_compiled_programs
from gmtr_jax.matching import graph
from gmtr_jax.matching.model import decide
from gmtr_jax.training.check import time_step
from gmtr_jax.training.loop import train
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import State, placed_initial_state

CONFIGS = {"gmtr": "spair", "chm": "chm_spair"}
# On an H100: the authors' PyTorch code, and the lower bound that arithmetic and memory traffic set.
BASELINES: dict[str, dict[str | int, tuple[Any, ...]]] = {
    "gmtr": {"step": (468, 4.8), "memory": (13.2, ""), 8: (271, 0.9), "evaluation": ("about 400", "")},
    "chm": {"step": (396, 3.3), "memory": (8.1, ""), 20: (168, 1.1), 1: (31, "")},
}
NO_BASELINE = "", ""


def first_step(*arguments: str) -> float:
    """Seconds from the command to the end of its first step."""
    with tempfile.TemporaryDirectory() as folder:
        start, log = time.perf_counter(), Path(folder, "metrics.jsonl")
        with launch("train", *arguments, "--config.train.log_every=1", f"--workdir={folder}") as process:
            while not (log.exists() and log.stat().st_size):
                if process.poll() is not None:
                    sys.exit("The run ended before its first step.")
                time.sleep(0.05)
            process.kill()
            return time.perf_counter() - start


def answers(task: Any, state: State, pairs: int) -> float:
    """Milliseconds from images on the device to answers on the host, the assignment included."""
    batch = task.model.example(np.random.default_rng(0), pairs, POINTS)
    infer, inputs = inference(task), jax.device_put(task.model.inputs(batch))

    def answer() -> Any:
        found = jax.device_get(infer(state.variables, *inputs))
        return decide(found, batch.graphs.mask) if task.model.PROBLEM == "matching" else found

    return milliseconds(answer)


def evaluation(task: Any, state: State) -> float:
    """Seconds for the test split, with the programs compiled and the images decoded, but no graph built."""
    candidates = task.pairs("test", True)
    pairs = candidates.all().pairs

    def seconds() -> float:
        start = time.perf_counter()
        task.score(candidates, pairs, task.predict(state.variables, candidates.split, pairs), held_out=True)
        return time.perf_counter() - start

    seconds()
    graph._cached_edges.cache_clear()
    return seconds()


def real_loop(task: Any, state: State) -> float:
    """Milliseconds a step of the trainer, input pipeline included, once it has warmed up."""
    with tempfile.TemporaryDirectory() as folder:
        train(task, state, epath.Path(folder), validating=False)
        rows = [json.loads(line) for line in epath.Path(folder, "metrics.jsonl").read_text().splitlines()]
    return 1000 / float(np.median([x["steps_per_second"] for x in rows[1:]]))


def main(name: str, root: Path) -> None:
    settings = mock_spair.write(root, {"trn": (200, 2000), "val": (8, 8), "test": (8, 8)})
    settings["model.backbone.weights"] = ""
    # Before this process takes the accelerator for itself.
    cold, warm = (first_step(f"--config={CONFIGS[name]}", *flags(settings)) for _ in range(2))

    keep_compiled_programs(settings["data.cache"])
    on_cpu = jax.default_backend() == "cpu"
    images, pairs, log_every = (20, 480, 1) if on_cpu else (500, 12_000, 100)
    settings |= mock_spair.write(root / "larger", {"trn": (200, 2000), "val": (8, 8), "test": (images, pairs)})
    short_run = {"train.steps": 4 * log_every, "train.log_every": log_every, "train.checkpoint_every": 10**6}
    experiment = with_random_weights(CONFIGS[name], {**settings, **short_run})
    baselines, size = BASELINES[name], experiment.train.batch_size

    heading(f"{name} at full size", "Work", "Here", "Authors, H100", "Lower bound, H100")
    step = time_step(experiment)
    row(f"training step, {size} pairs, ms", 1000 * step.seconds, *baselines["step"])
    row("its memory, GiB", step.gibibytes, *baselines["memory"])
    task = make_task(experiment, Devices())
    state = placed_initial_state(experiment.model, 0, {}, task.devices, split=False)
    for count in (key for key in baselines if isinstance(key, int)):
        row(f"inference, {count} pairs, ms", answers(task, state, count), *baselines[count])
    if "evaluation" in baselines:
        beside = NO_BASELINE if on_cpu else baselines["evaluation"]
        row(f"evaluating {pairs:,} pairs over {images} images, s", evaluation(task, state), *beside)
    row("step of the real loop, ms", real_loop(task, state), *NO_BASELINE)
    row("command to the end of the first step, first run, s", cold, *NO_BASELINE)
    row("the same, second run, s", warm, *NO_BASELINE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
