"""Pure array functions. All work under `jit`, `vmap` and `grad`, and accept leading batch axes."""

from gmtr_jax.ops.assignment import hungarian
from gmtr_jax.ops.hough_conv import hough_conv
from gmtr_jax.ops.sampling import bilinear_sample, unit
from gmtr_jax.ops.sinkhorn import log_sinkhorn, sinkhorn

__all__ = ["bilinear_sample", "hough_conv", "hungarian", "log_sinkhorn", "sinkhorn", "unit"]
