"""CHMNet on PF-PASCAL with the paper's settings, reporting the best checkpoint on validation.

    python -m experiments.main --config=configs/chm_pfpascal.py

Published: 91.6% PCK@0.1 by image. Not yet run here on the full data. The paper gives no length of
training; this is 100 passes' worth of pairs, validated after each. To test the result on another data set,
add --mode=eval --config.data.test_name=pf_willow (or spair).
"""

from ml_collections import ConfigDict

from gmtr_jax.config import chm


def get_config() -> ConfigDict:
    config = chm("pf_pascal")
    config.train.update(steps=100 * 147, validate_every=147)
    return config
