"""A small CHMNet, from scratch, on the generated data. Downloads nothing.

    python -m experiments.main --config=configs/chm_quickstart.py

Reaches over 90% PCK@0.1 in under 3 minutes on 2 CPU cores.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import chm


def get_config() -> ConfigDict:
    config = chm("generated")
    config.data.turn = 40  # Hough voting covers shifts and scales, not rotations
    config.model.update(image_size=64, share_backbone=True)
    config.model.backbone.update(weights="", width=32, blocks=(1, 1), bottleneck=False, stages=2)
    config.train.update(steps=300, batch_size=8, rate=3e-2, backbone_rate=3e-3, halve_after=(200, 250))
    return config
