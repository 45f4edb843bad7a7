"""GMTR with ViT-S on WILLOW-ObjectClass: real photographs in minutes on a laptop.

    python -m experiments.main --config=configs/willow_small.py

Expect 87 to 96% accuracy, by seed, in about 5 minutes on 2 CPU cores; see docs/results.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching


def get_config() -> ConfigDict:
    config = matching("willow")
    config.model.backbone.weights = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
    config.train.update(steps=100, checkpoint_every=50)
    config.eval.pairs_per_class = 100
    return config
