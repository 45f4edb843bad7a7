"""GMTR with ViT-S on WILLOW-ObjectClass: real photographs in minutes on a laptop.

    python -m experiments.main --config=configs/willow_small.py

For results, see docs/results.md. So short a run varies by several points from seed to seed.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching


def get_config() -> ConfigDict:
    config = matching("willow")
    config.model.backbone.weights = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
    config.train.update(steps=100, checkpoint_every=50)
    config.eval.pairs_per_class = 100
    return config
