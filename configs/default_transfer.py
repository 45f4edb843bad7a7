"""Evaluates what `gmtr_jax.transfer` uses without a model. Nothing is trained.

    python -m experiments.main --config=configs/default_transfer.py

For another data set, add --config.data.name=spair or pf_pascal. For results, see docs/results.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import training_free_transfer


def get_config() -> ConfigDict:
    return training_free_transfer("pf_willow")
