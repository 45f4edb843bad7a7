"""Evaluates what `gmtr_jax.match` uses without a model. Nothing is trained.

    python -m experiments.main --config=configs/default_match.py

For another data set, add --config.data.name=spair or voc. For results, see docs/results.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config import training_free_matching


def get_config() -> ConfigDict:
    return training_free_matching("willow")
