"""GMTR with ViT-B on WILLOW-ObjectClass, at SPair-71k's rates.

    python -m experiments.main --config=configs/willow.py

The paper reports no result on this data set. For ours, see docs/results.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching


def get_config() -> ConfigDict:
    config = matching("willow")
    config.train.update(steps=1000, halve_after=(200,), checkpoint_every=200)
    config.eval.pairs_per_class = 100
    return config
