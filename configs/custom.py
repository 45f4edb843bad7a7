"""GMTR with ViT-S on your own CSV or COCO annotations.

    python -m experiments.main --config=configs/custom.py --config.data.annotations=points.csv

To go on from a trained model, add --config.model.start_from=EXPORT. See docs/own-data.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching


def get_config() -> ConfigDict:
    config = matching("custom")
    config.model.backbone.weights = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
    config.train.update(steps=500, halve_after=(200, 300, 400), checkpoint_every=100, validate_every=100)
    return config
