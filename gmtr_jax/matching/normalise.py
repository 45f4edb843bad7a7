"""Sinkhorn as the papers' models use it: a fixed number of steps, converged or not."""

import functools

from gmtr_jax import ops

STEPS = 20

sinkhorn = functools.partial(ops.sinkhorn, steps=STEPS)
log_sinkhorn = functools.partial(ops.log_sinkhorn, steps=STEPS)
