"""CHMNet on SPair-71k with the paper's settings, reporting the best checkpoint on validation.

    python -m experiments.main --config=configs/chm_spair.py

Published: 46.3% PCK@0.1 by box. Not yet run here on the full data. The paper gives no length of
training; this is 20 passes' worth of pairs, validated after each.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import chm


def get_config() -> ConfigDict:
    config = chm("spair")
    config.train.update(steps=20 * 2667, validate_every=2667, checkpoint_every=1000)
    return config
