"""GMTR on SPair-71k with the paper's rates and schedule, reporting the best checkpoint on validation.

    python -m experiments.main --config=configs/spair.py[:published]

Published: 83.2% accuracy. `:published` sets what that figure came from: MAE's weights, the released code's
arithmetic and the sampled test pairs. It needs this file in the current folder:
https://dl.fbaipublicfiles.com/mae/finetune/mae_finetuned_vit_base.pth

Without it, the weights download by name, the arithmetic is the paper's text, and all test pairs count.
Neither has been run here on the full data.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching, published
from gmtr_jax.config.loading import choices


def get_config(argument: str = "") -> ConfigDict:
    config = matching("spair")
    config.seed = 123
    config.train.update(steps=12_500, halve_after=(1000, 2000, 3000, 4000), validate_every=500)
    return published(config) if argument and choices(argument, ["published"]) else config
