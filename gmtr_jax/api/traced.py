"""Traced programs kept on disk. JAX's own cache spares a later command the compiler, but not the tracing."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax
from jax import export

from gmtr_jax.backbones.base import FeatureMap, FeatureMaps, PointFeatures
from gmtr_jax.files import write_whole
from gmtr_jax.hardware import tuned_jit
from gmtr_jax.hough.flow import Transfer
from gmtr_jax.matching.solver import Solution
from gmtr_jax.models.frozen.anchors import Anchors
from gmtr_jax.models.frozen.locating import Located

# All that the programs of `match` and `transfer` return.
for _kind in Anchors, FeatureMaps, Located, PointFeatures, Solution, Transfer:
    export.register_namedtuple_serialization(_kind, serialized_name=f"gmtr_jax.{_kind.__name__}")
export.register_pytree_node_serialization(
    FeatureMap,
    serialized_name="gmtr_jax.FeatureMap",
    serialize_auxdata=lambda stride: json.dumps(stride).encode(),
    deserialize_auxdata=lambda stride: tuple(json.loads(stride)),
)


class TracedPrograms:
    """Stands in for `jax.jit(program, static_argnums=0)`, where that first argument is a function of this library."""

    def __init__(self, program: Callable[..., Any], folder: Path, module: Callable[[], Any]) -> None:
        """`module` gives the Flax module that it runs. A change to that, or to the library, makes a new program."""
        self._program, self._folder, self._module = program, folder, module
        sources = [(path, path.stat().st_mtime_ns) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
        self._identity = repr((sources, jax.__version__, flax.__version__, jax.config.values))
        self._opened: dict[str, Callable[..., Any]] = {}

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        call = repr((function.__module__, function.__qualname__, structure, [(x.shape, x.dtype) for x in leaves]))
        if call not in self._opened:
            path = self._folder / hashlib.sha256(f"{self._identity}{self._module()!r}{call}".encode()).hexdigest()
            try:
                traced = export.deserialize(bytearray(path.read_bytes()))
            except Exception:  # it is missing, or a crash has cut it short
                flat = jax.jit(lambda *leaves: self._program(function, *jax.tree.unflatten(structure, leaves)))
                serialised = export.export(flat)(*leaves).serialize()
                traced = export.deserialize(serialised)  # as later runs will, or they would miss JAX's cache
                with contextlib.suppress(OSError):  # a cache may be read-only
                    self._folder.mkdir(parents=True, exist_ok=True)
                    write_whole(path, bytes(serialised))
            self._opened[call] = tuned_jit(traced.call)
        return self._opened[call](*leaves)
