"""What the devices exchange in a full-size training step, compiled for eight simulated devices."""

from unittest import mock

import jax

from benchmarks.programs import collectives, programs, with_random_weights
from benchmarks.timing import heading, row
from gmtr_jax.ops.hough_conv import folded_form
from gmtr_jax.training.sharding import Devices

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    heading("Collectives", "Config", "Parameters", "Collective", "Count", "MB a step")
    for name, sharded in ("spair", False), ("spair", True), ("chm_spair", False):
        experiment = with_random_weights(name, {"train.batch_size": 16, "train.shard_parameters": sharded})
        with mock.patch("gmtr_jax.hough.kernels.hough_conv", folded_form):  # as on an accelerator
            for kind, (count, size) in collectives(*programs(experiment, Devices(), "cpu")["train"]).items():
                row(name, "sharded" if sharded else "replicated", kind, count, size / 1e6)
