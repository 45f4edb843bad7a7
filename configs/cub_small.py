"""GMTR with ViT-S on CUB-200-2011: birds in any pose, which geometry alone cannot match.

    python -m experiments.main --config=configs/cub_small.py

For results, see docs/results.md. The full data set has 17 million test pairs, so 12,000 are sampled.
"""

from ml_collections import ConfigDict

from gmtr_jax.config.loading import shipped


def get_config() -> ConfigDict:
    config = shipped("willow_small")
    config.data.name = "cub"
    config.train.update(steps=200, halve_after=(100, 150), checkpoint_every=100)
    config.eval.update(protocol="sampled", pairs_per_class=12_000)
    return config
