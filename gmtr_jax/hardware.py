"""The one place that looks at the devices: it decides the arithmetic and the batch sizes that suit them."""

import dataclasses
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

from gmtr_jax.backbones.attention import Form
from gmtr_jax.backbones.base import Compute
from gmtr_jax.errors import choose

_AMPERE = 8.0  # earlier NVIDIA GPUs have neither quick bfloat16 nor cuDNN's fused attention
# What an accelerator's driver leaves on a machine (a device file or a program), and how JAX learns to use it.
_SIGNS = {
    "an NVIDIA GPU": (("/dev/nvidia0",), "nvidia-smi", 'the extra "cuda" (driver 580 or later) or "cuda12"'),
    "an AMD GPU": (("/dev/kfd",), "rocm-smi", "JAX's ROCm plugin"),
    "a TPU": (("/dev/accel0",), None, 'the extra "tpu"'),
}
# XLA gives reductions, convolutions and matrix products to YNNPACK. This leaves the last two to Eigen.
_EIGEN_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


@dataclasses.dataclass(frozen=True)
class Runtime:
    """The settings under `model` that change how it runs, not what it is."""

    dtype: str = "auto"  # of the large products: bfloat16 on a GPU or TPU, float32 on a CPU (but see `Backbone.frozen`)
    cudnn_attention: bool = True  # where the GPU supports it
    remat: bool = False  # recompute backbone blocks in the backward pass: less memory, more time
    tuned: bool = True  # without, every operation takes its plain form, which is slower


def current_platform() -> str:
    """One of "cpu", "tpu", "cuda", "older cuda" and, for other makers' GPUs, "gpu"."""
    device = jax.local_devices()[0]
    if "cuda" not in device.client.platform_version:
        return device.platform
    return "cuda" if float(device.compute_capability) >= _AMPERE else "older cuda"


def choose_compute(runtime: Runtime, devices: int = 1, platform: str | None = None) -> Compute:
    """For a batch that is split over this many devices of `platform`, by default this machine's."""
    platform = platform or current_platform()
    automatic = jnp.float32 if platform in ("cpu", "older cuda") else jnp.bfloat16
    dtype = choose("model.dtype", runtime.dtype, {"auto": automatic, "bfloat16": jnp.bfloat16, "float32": jnp.float32})
    if not runtime.tuned:
        return Compute(dtype, "xla", runtime.remat, direct_hough=True)
    attention: Form = "xla"
    if platform == "cpu":
        attention = "cpu" if devices == 1 else "cpu_sharded"
    elif platform == "cuda" and runtime.cudnn_attention and dtype == jnp.bfloat16:
        attention = "cudnn"
    cpu_bfloat16 = platform == "cpu" and runtime.dtype == "auto" and _has_bfloat16_instructions()
    return Compute(
        dtype,
        attention,
        runtime.remat,
        fold_norms=platform == "cuda",
        cpu_bfloat16=cpu_bfloat16,
        store_residuals=platform == "cpu",
    )


def _has_bfloat16_instructions() -> bool:
    """Without them, bfloat16 is slower than float32."""
    return __cpu_features__.get("AVX512BF16", False)


def tuned_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a model's programs.

    On x86, Eigen's float32 products are a little quicker than YNNPACK's, and its gradient of a convolution's kernel is
    1.4 to 6 times as quick. Only YNNPACK's products use the bfloat16 instructions, so a CPU that has those keeps them.
    """
    x86_float32 = __cpu_features__.get("AVX2", False) and not _has_bfloat16_instructions()
    eigen = _on_cpu() and x86_float32 and _xla_has_the_option()
    return jax.jit(function, compiler_options=_EIGEN_PRODUCTS if eigen else None, **options)


@functools.cache
def _xla_has_the_option() -> bool:
    """It is experimental, so any release of JAX may drop it."""
    try:
        jax.jit(lambda: None).lower().compile(_EIGEN_PRODUCTS)
    except RuntimeError:
        return False
    return True


def keep_freed_memory() -> None:
    """glibc keeps up to twice the largest block that was ever freed, and gives the rest back to the system.

    Without this block, each attention head's buffers are paged in anew, which can double a CPU's time.
    """
    np.empty(30 * 2**20, np.uint8)


def images_at_once() -> int:
    """How many images a device encodes in one batch outside training."""
    return 4 if _on_cpu() else 32


def matchings_at_once(points: int) -> int:
    """How many pairs a device matches in one batch. A solver's work grows with the square of the points."""
    matches = 2**11 if _on_cpu() else 2**16
    return min(max(matches // points**2, 1), 128)


def transfers_at_once() -> int:
    return 2 if _on_cpu() else 16


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def idle_accelerator() -> str | None:
    """A message, if JAX runs on the CPU of a machine that seems to have something quicker."""
    for name, (files, program, remedy) in _SIGNS.items() if _on_cpu() else ():
        if any(Path(file).exists() for file in files) or (program and shutil.which(program)):
            advice = f"Install {remedy}."
            if os.environ.get("JAX_PLATFORMS") == "cpu":
                advice = "JAX_PLATFORMS=cpu says so."
            return f"This machine seems to have {name}, but JAX is using only the CPU, which is far slower. {advice}"
    return None
