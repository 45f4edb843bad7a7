"""DINOv2-S on one image, beside PyTorch and OpenVINO: `python -m benchmarks.backbone`.

All run in turns in one process, with the same weights, so that a busy machine slows them alike.
"""

import functools
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.timing import heading, peer, row
from gmtr_jax.backbones.base import normalise
from gmtr_jax.hardware import Runtime, choose_compute, keep_freed_memory, tuned_jit
from gmtr_jax.io.weights import load_backbone
from gmtr_jax.models.frozen.base import DINOV2

SIZES, ROUNDS = (448, 224), 7
PAUSE = 0.2  # seconds, in which the last library's threads stop spinning
HAS_BFLOAT16 = choose_compute(Runtime()).cpu_bfloat16  # without the instructions, it is slower for everyone

Calls = dict[str, Callable[[], Any]]  # each gives the patches' features


def ours(image: np.ndarray) -> Calls:
    backbone, variables = load_backbone(DINOV2, image.shape[1])
    calls: Calls = {}
    for dtype in ["float32"] + ["auto"] * HAS_BFLOAT16:
        compute = backbone.frozen(choose_compute(Runtime(dtype)))
        network = backbone.network(compute)
        cells = tuned_jit(lambda variables, image, network=network: network.apply(variables, image).last.cells)
        calls[f"gmtr-jax, {np.dtype(compute.dtype)}"] = functools.partial(cells, jax.device_put(variables), image)
    return calls


def theirs(image: np.ndarray, torch: Any, transformers: Any, openvino: Any) -> Calls:
    def load() -> Any:
        return transformers.AutoModel.from_pretrained(DINOV2.weights).eval()

    @torch.inference_mode()
    def in_pytorch(model: Any) -> Any:
        return model(pixels.to(model.dtype)).last_hidden_state[:, 1:].float().numpy()

    backbone, _ = load_backbone(DINOV2, image.shape[1])
    assert backbone.mean and backbone.std
    pixels = torch.tensor(np.array(normalise(jax.numpy.asarray(image), backbone.mean, backbone.std)))
    pixels, calls = pixels.permute(0, 3, 1, 2).contiguous(), {}
    if openvino:
        with warnings.catch_warnings(action="ignore"):
            converted = openvino.convert_model(torch.export.export(load(), (pixels,)), input=list(pixels.shape))
    for dtype, hint in [("float32", "f32")] + [("bfloat16", "bf16")] * HAS_BFLOAT16:
        calls[f"PyTorch, {dtype}"] = functools.partial(in_pytorch, load().to(getattr(torch, dtype)))
        if openvino:
            compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": hint})
            calls[f"OpenVINO, {dtype}"] = functools.partial(lambda model: model(pixels.numpy())[0][:, 1:], compiled)
    return dict(calls)


def compare(size: int, calls: Calls) -> None:
    features = {name: np.asarray(call()).ravel() for name, call in calls.items()}
    reference, times = features["gmtr-jax, float32"], {name: np.zeros(ROUNDS) for name in calls}
    for number in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(PAUSE)
            start = time.perf_counter()
            np.asarray(call())
            times[name][number] = 1000 * (time.perf_counter() - start)
    for name in calls:
        difference = np.linalg.norm(features[name] - reference) / np.linalg.norm(reference)
        row(size, name, float(np.median(times[name])), float(times[name].min()), float(difference))


if __name__ == "__main__":
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing OpenVINO would call home
    torch, transformers, openvino = map(peer, ["torch", "transformers", "openvino"])
    keep_freed_memory()
    heading("DINOv2-S, one image", "Pixels", "Library", "Median ms", "Least ms", "Relative difference from the first")
    for size in SIZES:
        image = np.random.default_rng(0).integers(0, 256, (1, size, size, 3), np.uint8)
        compare(size, ours(image) | (theirs(image, torch, transformers, openvino) if torch and transformers else {}))
