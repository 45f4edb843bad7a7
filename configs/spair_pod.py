"""GMTR on SPair-71k with 512 pairs a step, for a TPU slice or a GPU cluster of about 8 to 32 devices.

    python -m experiments.main --config=configs/spair_pod.py --distributed --workdir=gs://BUCKET/spair

Not yet run, and its rates are untuned: twice the paper's, for 64 times its batch. See docs/pods.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config.loading import shipped


def get_config() -> ConfigDict:
    config = shipped("spair")
    config.train.update(batch_size=512, shard_parameters=True, rate=2e-3, backbone_rate=2e-5)
    config.train.update(steps=2000, halve_after=(400, 800, 1200, 1600), validate_every=200, checkpoint_every=200)
    return config
