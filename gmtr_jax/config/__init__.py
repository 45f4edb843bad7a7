"""Configs: their defaults, reading them from files and flags, and the value that they resolve to."""

from gmtr_jax.config.defaults import (
    adapted,
    chm,
    default_config,
    fixed_hough,
    matching,
    published,
    qap,
    training_free_matching,
    training_free_transfer,
)

__all__ = [
    "adapted",
    "chm",
    "default_config",
    "fixed_hough",
    "matching",
    "published",
    "qap",
    "training_free_matching",
    "training_free_transfer",
]
