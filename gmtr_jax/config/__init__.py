"""Configs: their defaults, and loading them from files and flags."""

from gmtr_jax.config.defaults import adapted, chm, fixed_hough, matching, qap, training_free_matching

__all__ = ["adapted", "chm", "fixed_hough", "matching", "qap", "training_free_matching"]
