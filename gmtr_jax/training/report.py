"""What a run says of itself: what it runs on, `results.json`, and the table of classes."""

import importlib.metadata
import json
import platform
from typing import Any

import jax
import numpy as np
from etils import epath

from gmtr_jax.backbones.base import Compute
from gmtr_jax.files import write_whole
from gmtr_jax.hardware import idle_accelerator
from gmtr_jax.models.family import Family
from gmtr_jax.training.hosts import say
from gmtr_jax.training.task import Result

_PACKAGES = ("gmtr-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def devices_in_words() -> str:
    hosts = f" of {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.local_devices()[0].device_kind}{hosts}"


def announce(model: Family, compute: Compute) -> dict[str, Any]:
    """Says what the run uses, and returns that with the versions."""
    used = {
        "devices": devices_in_words(),
        "platform": jax.local_devices()[0].platform,
        "precision": np.dtype(model.precision(compute)).name,
        "attention": model.attention(compute),
    }
    say(f"Devices: {used['devices']}. Precision: {used['precision']}. Attention: {used['attention']}.")
    if message := idle_accelerator():
        say(message)
    return used | {"versions": {"python": platform.python_version(), **dict(map(_version, _PACKAGES))}}


def _version(package: str) -> tuple[str, str | None]:
    try:
        return package, importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a clone
        return package, None


def results(result: Result, **facts: Any) -> dict[str, Any]:
    """The content of `results.json`."""
    keys = "metric", "value", "per_class", "pairs", "protocol"
    return {key: getattr(result, key) for key in keys} | facts | result.details


def write_report(workdir: epath.Path, result: Result, content: dict[str, Any]) -> None:
    """Writes `results.json` and the result's files in place of the last evaluation's, and prints its table."""
    write_whole(workdir / "results.json", json.dumps(content, indent=2) + "\n")
    for name, write in result.files.items():
        write(workdir / name)

    rows = [*result.per_class.items(), (result.metric, result.value)]
    width = max(len(name) for name, _ in rows)
    *classes, total = (f"{name:<{width}}  {value:6.2f}" for name, value in rows)
    print(*classes, "-" * len(total), total, sep="\n")
    print(f"Step {content['step']}, {result.pairs:,} pairs: {result.protocol}.")
    if protocols := content.get("protocols"):
        print("; ".join(f"{name}: {x['value']:.2f} on {x['pairs']:,} pairs" for name, x in protocols.items()))
    if content.get("partial"):
        print(f"The data is partial: {content['partial']}.")
    print(f"Results are in {workdir}")
