"""CHMNet with ResNet-50 on your own CSV or COCO annotations.

    python -m experiments.main --config=configs/chm_custom.py --config.data.annotations=points.csv

To go on from a trained model, add --config.model.start_from=EXPORT. See docs/own-data.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import chm


def get_config() -> ConfigDict:
    config = chm("custom")
    config.model.backbone.weights = "timm/resnet50.a1_in1k"
    config.train.update(steps=600, batch_size=8, checkpoint_every=100, validate_every=100)
    return config
