"""Row and column masks of a padded matrix."""

from types import ModuleType
from typing import Any

from jax.typing import ArrayLike


def matrix_masks(
    xp: ModuleType, shape: tuple[int, ...], row_mask: ArrayLike | None, col_mask: ArrayLike | None
) -> tuple[Any, Any]:
    """Both masks as boolean `xp` arrays with the batch axes of `shape`. None means all valid."""
    if len(shape) < 2:
        raise ValueError(f"scores must have shape [..., rows, columns], not {shape}")

    def expand(name: str, mask: ArrayLike | None, size: int) -> Any:
        if mask is None:
            return xp.ones((*shape[:-2], size), bool)
        array = xp.asarray(mask, bool)
        if array.shape[-1:] != (size,):
            raise ValueError(f"{name} has shape {array.shape}, but scores {shape} need [..., {size}]")
        return xp.broadcast_to(array, (*shape[:-2], size))

    return expand("row_mask", row_mask, shape[-2]), expand("col_mask", col_mask, shape[-1])
