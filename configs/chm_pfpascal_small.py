"""CHMNet with ResNet-50 on PF-PASCAL, short enough for a CPU. It reports the best checkpoint on validation.

    python -m experiments.main --config=configs/chm_pfpascal_small.py

For results, see docs/results.md. The paper's own settings are in chm_pfpascal.py.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import chm


def get_config() -> ConfigDict:
    config = chm("pf_pascal")
    config.model.backbone.weights = "timm/resnet50.tv_in1k"
    config.train.update(steps=1100, batch_size=8, validate_every=100, checkpoint_every=100)
    return config
