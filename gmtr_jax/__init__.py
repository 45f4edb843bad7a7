"""Keypoint matching in JAX."""

from gmtr_jax import ops

__all__ = ["ops"]
