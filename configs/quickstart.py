"""A small GMTR, from scratch, on the generated data. Downloads nothing.

    python -m experiments.main --config=configs/quickstart.py

Reaches over 90% accuracy in under 3 minutes on 2 CPU cores.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching


def get_config() -> ConfigDict:
    config = matching("generated")
    config.model.image_size = 64
    config.model.backbone.update(weights="", width=48, depth=2, heads=2, patch_size=8)
    config.train.update(steps=200, rate=2e-3, backbone_rate=1e-3, halve_after=(150,))
    return config
