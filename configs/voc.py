"""GMTR on Pascal VOC-Keypoint with the paper's rates and schedule, up to the step at which its authors evaluate.

    python -m experiments.main --config=configs/voc.py[:published]

Published: 83.6% accuracy. `:published` sets what that figure came from: MAE's weights, the released code's
arithmetic and the sampled test pairs. It needs this file in the current folder:
https://dl.fbaipublicfiles.com/mae/finetune/mae_finetuned_vit_base.pth

Without it, the weights download by name, the arithmetic is the paper's text, and all test pairs count.
Neither has been run here on the full data.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import matching, published
from gmtr_jax.config.loading import choices


def get_config(argument: str = "") -> ConfigDict:
    config = matching("voc")
    config.seed = 235
    config.train.update(steps=8000, loss="entropy_permutation", checkpoint_every=2000)
    config.train.halve_after = (4000, 8000, 12_000, 16_000, 20_000, 24_000)
    return published(config) if argument and choices(argument, ["published"]) else config
