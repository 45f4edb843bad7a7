"""Configs: their defaults, and loading them from files and flags."""

from gmtr_jax.config.defaults import matching

__all__ = ["matching"]
