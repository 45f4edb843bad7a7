"""The percentage of correct keypoints: a point is right within alpha times a reference length."""

import numpy as np
from jaxtyping import Bool, Float

THRESHOLDS = ("box", "image", "extent", "authors_extent")


def reference_lengths(
    targets: Float[np.ndarray, "pairs n 2"],
    mask: Bool[np.ndarray, "pairs n"],
    boxes: Float[np.ndarray, "pairs 2"],
    size: int,
) -> dict[str, Float[np.ndarray, " pairs"]]:
    """Each convention's length, in the model's square frame. `boxes` are the target boxes' sides, or NaN.

    CHMNet's authors measure the points' extent after padding them with -2 in a 240-pixel frame, which
    inflates it. Their PF-WILLOW figures use that, so it is here as `authors_extent`.
    """
    low, high = (np.where(mask[..., None], targets, fill) for fill in (np.inf, -np.inf))
    lengths = {
        "box": boxes.max(-1),
        "image": np.full(len(mask), float(size)),
        "extent": (high.max(1) - low.min(1)).max(-1),
        "authors_extent": (high.max(1) - np.minimum(low.min(1), -2 * size / 240)).max(-1),
    }
    return {name: length for name, length in lengths.items() if not np.isnan(length).any()}


def correct(
    errors: Float[np.ndarray, "pairs n"],
    mask: Bool[np.ndarray, "pairs n"],
    lengths: Float[np.ndarray, " pairs"],
    alpha: float,
) -> Bool[np.ndarray, "pairs n"]:
    return mask & (errors <= alpha * lengths[:, None])
