"""CHMNet with ResNet-50, trained on the Willow photos that are not in PF-WILLOW, and tested there.

    python -m experiments.main --config=configs/chm_willow.py

For results, beside those of the authors' code, see docs/results.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import chm


def get_config() -> ConfigDict:
    config = chm("willow")
    config.data.update(train_split="not_in_pf_willow", test_name="pf_willow")
    config.model.backbone.weights = "timm/resnet50.a1_in1k"
    config.train.update(steps=600, batch_size=8, balance_classes=True, checkpoint_every=150)
    return config
