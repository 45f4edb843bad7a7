"""GMTR on Pascal VOC-Keypoint with the paper's settings, up to the step at which its authors evaluate.

    python -m experiments.main --config=configs/voc.py

Published: 83.6% accuracy, from the MAE weights (docs/weights.md). Not yet run here on the full data.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching


def get_config() -> ConfigDict:
    config = matching("voc")
    config.seed = 235
    config.train.update(steps=8000, loss="entropy_permutation", checkpoint_every=2000)
    config.train.halve_after = (4000, 8000, 12_000, 16_000, 20_000, 24_000)
    return config
