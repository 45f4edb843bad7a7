"""GMTR on SPair-71k with the paper's settings, reporting the best checkpoint on validation.

    python -m experiments.main --config=configs/spair.py

Published: 83.2% accuracy, from the MAE weights (docs/weights.md). Not yet run here on the full data.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching


def get_config() -> ConfigDict:
    config = matching("spair")
    config.seed = 123
    config.train.update(steps=12_500, halve_after=(1000, 2000, 3000, 4000), validate_every=500)
    return config
