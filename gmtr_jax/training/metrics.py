"""How well confidence tells right answers from wrong ones."""

import numpy as np


def auroc(confidence: np.ndarray, right: np.ndarray) -> float | None:
    """The chance that a right answer is more confident than a wrong one. None if either kind is absent."""
    if right.all() or not right.any():
        return None
    wrong = np.sort(confidence[~right])
    below = sum(np.searchsorted(wrong, confidence[right], side).mean() for side in ("left", "right")) / 2
    return float(below / len(wrong))
