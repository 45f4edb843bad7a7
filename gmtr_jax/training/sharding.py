"""Data parallelism: a batch is split over all devices, and `jit` does the rest."""

from collections.abc import Callable, Iterator
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec


class Devices:
    """All devices, as one mesh."""

    def __init__(self) -> None:
        self.count = jax.device_count()
        self.mesh = jax.make_mesh((self.count,), ("data",), (AxisType.Auto,))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_example = NamedSharding(self.mesh, PartitionSpec("data"))

    def stream(self, make_batch: Callable[[Any], Any], keys: Any) -> Iterator[Any]:
        """`make_batch` of each key in turn, made ahead in threads and split over the devices."""
        batches = grain.MapDataset.source(keys).map(
            lambda key: jax.device_put(make_batch(key), self.by_example)
        )
        return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=4, prefetch_buffer_size=8)))

    def map(
        self,
        function: Callable[[Any], Any],
        make_batch: Callable[[np.ndarray], Any],
        items: np.ndarray,
        size: int,
    ) -> Any:
        """One output for each item, on the host, computed in batches of `size` items a device.

        The last batch is filled with repeats, whose outputs are dropped.
        """
        size *= self.count
        filled = items[np.minimum(np.arange(len(items) + -len(items) % size), len(items) - 1)]
        outputs: list[Any] = []
        for batch in self.stream(make_batch, filled.reshape(-1, size, *items.shape[1:])):
            outputs.append(function(batch))
            if len(outputs) > 1:  # one behind, so that the devices never wait for the host
                outputs[-2] = jax.device_get(outputs[-2])
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(items)], *outputs)
