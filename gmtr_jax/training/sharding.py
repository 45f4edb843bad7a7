"""Where arrays live. A batch is split over all devices of all hosts, and `jit` does the rest."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from gmtr_jax.errors import InputError
from gmtr_jax.hardware import tuned_jit

_SMALLEST_SHARDED = 2**12  # smaller arrays cost more to gather than to keep whole


def in_ring_order(devices: Sequence[Any]) -> np.ndarray:
    """Neighbours in this order have the quickest links.

    XLA counts each GPU machine as a slice of its own, and `jax.make_mesh` refuses more than one slice.
    """
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform == "tpu" and slices > 1:
        return mesh_utils.create_hybrid_device_mesh((len(devices) // slices,), (slices,), devices)
    return mesh_utils.create_device_mesh((len(devices),), devices)


class Devices:
    """All devices as one mesh. An abstract mesh serves to lower programs for hardware that is not here."""

    def __init__(self, mesh: Mesh | AbstractMesh | None = None) -> None:
        self.mesh = mesh or Mesh(in_ring_order(jax.devices()), ("data",), axis_types=(AxisType.Auto,))
        self.count = self.mesh.size
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_example = NamedSharding(self.mesh, PartitionSpec("data"))

    def spread(self, tree: Any, split: bool) -> Any:
        """A sharding for each array: whole on every device, or `split` along its longest axis that divides."""

        def sharding(x: Any) -> NamedSharding:
            axes = [axis for axis, size in enumerate(x.shape) if size % self.count == 0]
            if not (split and axes and math.prod(x.shape) >= _SMALLEST_SHARDED):
                return self.replicated
            longest = max(axes, key=lambda axis: x.shape[axis])
            return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, "data"))

        return jax.tree.map(sharding, tree)

    def place(self, tree: Any, split: bool = False) -> Any:
        """Puts arrays that every host has in full on the devices."""

        def put(x: Any, sharding: NamedSharding) -> jax.Array:
            whole = np.asarray(x)
            return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])

        return jax.tree.map(put, tree, self.spread(tree, split))

    def gather(self, tree: Any) -> Any:
        """Arrays that may be split, whole on every device.

        This is one program. `device_put` would start one for each array, and hosts that run them in different
        orders wait for each other for good.
        """
        if all(x.sharding.is_fully_replicated for x in jax.tree.leaves(tree)):
            return tree
        return self.jit(_unchanged)(tree)

    def require_even_split(self, batch_size: int, microbatches: int) -> None:
        if batch_size % (multiple := self.count * microbatches):
            raise InputError(
                f"train.batch_size is {batch_size}, which does not divide into {microbatches} microbatches on each "
                f"of {self.count} devices. Make it a multiple of {multiple}."
            )

    def own_rows(self, size: int) -> np.ndarray:
        """The rows of a batch that this host's devices hold, and so the only ones that it loads."""
        parts = self.by_example.addressable_devices_indices_map((size,)).values()
        return np.sort(np.concatenate([np.arange(size)[part] for part in parts]))

    def assemble(self, own: Any) -> Any:
        """A whole batch from each host's own rows."""
        return jax.make_array_from_process_local_data(self.by_example, own)

    def stream(self, make_own_rows: Callable[[Any], Any], keys: Sequence[Any] | np.ndarray) -> Iterator[Any]:
        """A batch for each key in turn, made ahead in threads."""
        batches = grain.MapDataset.source(keys).map(lambda key: self.assemble(make_own_rows(key)))
        return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)))

    def jit(self, function: Callable[..., Any], static_argnums: int | tuple[()] = ()) -> Callable[..., Any]:
        """Compiles a function whose outputs every host may read."""
        return tuned_jit(function, out_shardings=self.replicated, static_argnums=static_argnums)

    def map(
        self,
        function: Callable[[Any], Any],
        make_batch: Callable[[np.ndarray], Any],
        items: np.ndarray,
        per_device: int,
        progress: tqdm | None = None,
    ) -> Any:
        """The output for each item, on every host, computed in batches of `per_device` items a device.

        `make_batch` turns this host's items of a batch into the argument of `function`, which comes from `self.jit`.
        """
        size = per_device * self.count
        filler = np.repeat(items[-1:], -len(items) % size, axis=0)  # completes the last batch
        batches = np.concatenate([items, filler]).reshape(-1, size, *items.shape[1:])
        outputs = (function(batch) for batch in self.stream(make_batch, batches[:, self.own_rows(size)]))

        whole = None
        for start, output in zip(range(0, len(items), size), _fetched_late(outputs), strict=True):
            if whole is None:
                whole = jax.tree.map(lambda x: np.empty((len(items), *x.shape[1:]), x.dtype), output)
            count = min(size, len(items) - start)
            for array, part in zip(jax.tree.leaves(whole), jax.tree.leaves(output), strict=True):
                array[start : start + count] = part[:count]
            if progress is not None:
                progress.update(count)
        return whole


def _unchanged(tree: Any) -> Any:
    return tree


def _fetched_late(outputs: Iterable[Any]) -> Iterator[Any]:
    """Each output on the host, once the next is queued, so that the devices never wait for the host."""
    waiting = None
    for output in outputs:
        if waiting is not None:
            yield jax.device_get(waiting)
        waiting = output
    if waiting is not None:
        yield jax.device_get(waiting)
