"""What would go wrong only on a GPU or TPU, tested on the simulated CPU devices."""

import dataclasses
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from jax._src import compiler
from jax._src import config as jax_config
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.extend.core import jaxprs_in_params

from benchmarks.programs import tracing_for
from gmtr_jax import InputError, hardware
from gmtr_jax.backbones.attention import attention
from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.catalogue import NETWORKS, Backbone
from gmtr_jax.backbones.resnet import ResNet, ResNetSpec
from gmtr_jax.compilation import keep_compiled_programs
from gmtr_jax.config.defaults import default_settings
from gmtr_jax.config.experiment import Experiment, model_settings
from gmtr_jax.hardware import Runtime, choose_compute
from gmtr_jax.io.stablehlo import serialise
from gmtr_jax.models.chmnet import CHMNetFamily
from gmtr_jax.models.frozen.match_family import FrozenMatch
from gmtr_jax.models.frozen.transfer_family import FrozenTransfer
from gmtr_jax.models.gmtr import GMTRFamily
from gmtr_jax.models.qap import QAPFamily
from gmtr_jax.models.registry import FAMILIES, name_of
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.sharding import Devices, in_ring_order
from gmtr_jax.training.step import initial_state, make_train_step, placed_initial_state
from tests.reference import assert_close, assert_relatively_close

VIT = Backbone("vit", width=16, depth=1, heads=2, patch_size=8)
QUERYTRANS = dataclasses.replace(VIT, name="querytrans")
RESNET = Backbone("resnet", width=4, blocks=(1, 1), stages=2)


def experiment_of(model, changes=()):
    return Experiment.of(default_settings(name_of(model)) | model_settings(model) | dict(changes))


@dataclasses.dataclass(frozen=True)
class GPU:
    id: int
    slice_index: int
    process_index: int
    platform = "gpu"
    device_kind = "NVIDIA H100"


def test_gpus_of_several_machines_make_one_mesh(monkeypatch):
    gpus = [GPU(number, number // 2, number // 2) for number in (2, 3, 0, 1)]
    with pytest.raises(ValueError, match="slice"):
        jax.make_mesh((4,), ("data",), devices=gpus)
    assert [gpu.id for gpu in in_ring_order(gpus)] == [0, 1, 2, 3]
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    devices = Devices()
    assert devices.count == 4 and [gpu.id for gpu in devices.mesh.devices] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("platform", "devices", "runtime", "expected"),
    [
        ("cpu", 1, Runtime(), Compute(jnp.float32, "cpu", store_residuals=True)),
        ("cpu", 2, Runtime(), Compute(jnp.float32, "cpu_sharded", store_residuals=True)),
        ("cpu", 1, Runtime(dtype="bfloat16"), Compute(jnp.bfloat16, "cpu", store_residuals=True)),
        ("cuda", 8, Runtime(), Compute(jnp.bfloat16, "cudnn", fold_norms=True)),
        ("cuda", 1, Runtime(cudnn_attention=False), Compute(jnp.bfloat16, "xla", fold_norms=True)),
        ("cuda", 1, Runtime(dtype="float32"), Compute(jnp.float32, "xla", fold_norms=True)),
        ("cuda", 1, Runtime(tuned=False, remat=True), Compute(jnp.bfloat16, "xla", remat=True, direct_hough=True)),
        ("older cuda", 1, Runtime(), Compute(jnp.float32, "xla")),
        ("older cuda", 1, Runtime(dtype="bfloat16"), Compute(jnp.bfloat16, "xla")),
        ("gpu", 1, Runtime(), Compute(jnp.bfloat16, "xla")),
        ("tpu", 256, Runtime(remat=True), Compute(jnp.bfloat16, "xla", remat=True)),
    ],
)
def test_each_platform_gets_its_arithmetic(platform, devices, runtime, expected, monkeypatch):
    monkeypatch.setitem(hardware.__cpu_features__, "AVX512BF16", False)
    assert choose_compute(runtime, devices, platform) == expected
    with pytest.raises(InputError, match=r"model\.dtype"):
        choose_compute(Runtime(dtype="float16"), devices, platform)


@pytest.mark.parametrize(
    ("bfloat16", "on_cpu", "by_ynnpack"), [(False, True, False), (True, True, True), (False, False, True)]
)
def test_only_a_cpu_without_bfloat16_leaves_its_products_to_eigen(bfloat16, on_cpu, by_ynnpack, monkeypatch):
    monkeypatch.setitem(hardware.__cpu_features__, "AVX2", True)
    monkeypatch.setitem(hardware.__cpu_features__, "AVX512BF16", bfloat16)
    monkeypatch.setattr(hardware, "_on_cpu", lambda: on_cpu)
    a, b = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(np.float32)
    product = hardware.tuned_jit(jnp.matmul).lower(a, b).compile()
    assert ("__ynn" in product.as_text()) == by_ynnpack
    np.testing.assert_allclose(product(a, b), a.astype(float) @ b, atol=1e-4)


def test_a_compiler_option_that_xla_lacks_is_not_passed(monkeypatch):
    monkeypatch.setitem(hardware.__cpu_features__, "AVX2", True)
    monkeypatch.setitem(hardware.__cpu_features__, "AVX512BF16", False)
    monkeypatch.setattr(hardware, "_EIGEN_PRODUCTS", {"xla_cpu_no_such_option": "1"})
    monkeypatch.setattr(hardware, "_xla_has_the_option", hardware._xla_has_the_option.__wrapped__)
    assert not hardware._xla_has_the_option()
    assert hardware.tuned_jit(jnp.square)(3) == 9


@pytest.mark.optimised
def test_on_a_cpu_no_kernel_of_a_resnet_grows_with_its_depth():
    def most_operands(blocks, compute):
        network = ResNet(ResNetSpec(width=4, blocks=(blocks,), stages=1), compute)
        images = np.zeros((2, 32, 32, 3), np.uint8)
        variables = jax.eval_shape(network.init, jax.random.key(0), images)
        program = hardware.tuned_jit(network.apply).lower(variables, images).compile().as_text()
        return max(line.count("%") for line in program.splitlines() if " fusion(" in line)

    tuned = choose_compute(Runtime())
    assert most_operands(8, tuned) == most_operands(3, tuned) < most_operands(8, Compute())


@pytest.mark.parametrize(
    ("platform", "version", "capability", "expected"),
    [
        ("gpu", "PJRT C API\ncuda 13000", "9.0", "cuda"),
        ("gpu", "cuda 12090", "10.0", "cuda"),
        ("gpu", "cuda 12090", "7.5", "older cuda"),
        ("gpu", "rocm 60400", "gfx942", "gpu"),
        ("tpu", "TFRT TPU v5", None, "tpu"),
    ],
)
def test_the_platform_is_read_from_the_device(monkeypatch, platform, version, capability, expected):
    client = types.SimpleNamespace(platform_version=version)
    device = types.SimpleNamespace(platform=platform, client=client, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert hardware.current_platform() == expected


@pytest.fixture
def kernel_calls(monkeypatch):
    """JAX's route to cuDNN, partitioner and all, with plain attention as the kernel. Lists each kernel's inputs."""
    calls = set()

    def attend(q, k, v, bias, scale):
        logits = scale * jnp.einsum("bthd,bshd->bhts", q, k) + bias
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(logits), v), jax.nn.logsumexp(logits, -1)

    def forward(q, k, v, bias, *_, scale, variadic_args, is_training, **__):
        calls.add(("forward", len(q), len(bias), variadic_args))
        output, statistics = attend(q, k, v, bias[: len(q)], scale)
        return [output, statistics] if is_training else [output]

    def backward(q, k, v, bias, *others, scale, variadic_args, **_):
        calls.add(("backward", len(q), len(bias), variadic_args))
        return list(jax.vjp(lambda *x: attend(*x, bias[: len(q)], scale)[0], q, k, v)[1](others[-1]))

    def check_layout(*arguments, check=cudnn.check_layout):
        """The stand-in takes float32 too, so that values can be compared closely."""
        check(*(jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in arguments[:3]), *arguments[3:])

    monkeypatch.setattr(cudnn, "_dot_product_attention_fwd_p", types.SimpleNamespace(bind=forward))
    monkeypatch.setattr(cudnn, "_dot_product_attention_bwd_p", types.SimpleNamespace(bind=backward))
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(cudnn, "check_layout", check_layout)
    monkeypatch.setattr(cudnn, "get_large_negative_number", lambda dtype: jnp.asarray(-(2.0**41), dtype))
    with jax_config.persistent_cache_min_compile_time_secs(np.inf):  # a stored program would skip the partitioner
        yield calls


@pytest.mark.parametrize(
    "model",
    [
        GMTRFamily(backbone, 16, filter=filtered, refinement=False, solver="none")
        for backbone, filtered in [(VIT, True), (QUERYTRANS, True), (QUERYTRANS, False)]
    ],
    ids=["vit", "querytrans", "no filter"],
)
@pytest.mark.slow
def test_cudnn_gets_masks_that_fit_each_devices_queries(model, kernel_calls):
    devices, pairs = Devices(), 12
    state = placed_initial_state(model, 0, {}, devices, split=False)
    batch = devices.assemble(model.example(np.random.default_rng(0), pairs, 5))

    def assert_fitted(passes, images):
        """The kernel is traced for all the images, and then for one device's."""
        has_mask, wants_its_gradient = True, False
        assert kernel_calls == {
            (
                name,
                count,
                count if model.backbone.has_key_tokens and model.filter else 1,
                (has_mask, wants_its_gradient),
            )
            for name in passes
            for count in (images, images // devices.count)
        }
        kernel_calls.clear()

    def step(form, microbatches):
        experiment = experiment_of(model, {"train.microbatches": microbatches})
        after, metrics = jax.jit(make_train_step(experiment, model.build(Compute(attention=form)), devices))(
            state, batch
        )
        gradient = np.concatenate([np.ravel(x) for x in jax.tree.leaves(after.adam.mu["backbone"])])
        return metrics["loss"], gradient

    def encode(form):
        task = MatchingTask(experiment_of(model), devices)
        task.compute = Compute(attention=form)
        first_images = devices.assemble(jax.tree.map(lambda x: np.asarray(x)[:, 0], (batch.images, batch.graphs)))
        return task._encode(False, state.variables, first_images)

    expected = step("xla", 1)
    for microbatches in 1, 2:
        jax.tree.map(assert_relatively_close, step("cudnn", microbatches), expected)
        assert_fitted(["forward", "backward"], 2 * pairs // microbatches)
    jax.tree.map(assert_close, encode("cudnn"), encode("xla"))
    assert_fitted(["forward"], pairs)


def test_a_program_with_cudnns_attention_is_found_in_the_cache_again(kernel_calls, tmp_path):
    x, mask = Devices().assemble(np.ones((2, 8, 1, 8), np.float32)), np.ones((1, 1, 8, 8), bool)
    setting = "jax_remove_custom_partitioning_ptr_from_cache_key"

    def keys():
        programs = [jax.jit(lambda x: attention(x, x, x, mask, "cudnn")).lower(x) for _ in range(2)]
        options, devices = compiler.get_compile_options(1, 2), np.array(jax.devices())
        return {compiler._get_cache_key(options, devices[0].client, x.compiler_ir(), devices) for x in programs}

    jax.config.update(setting, False)
    try:
        assert len(keys()) == 2
    finally:
        keep_compiled_programs(str(tmp_path))
    assert len(keys()) == 1


BARE = {"refinement": False, "solver": "none"}
MODELS = {
    "gmtr": GMTRFamily(QUERYTRANS, 16),
    "vit, gnn": GMTRFamily(VIT, 16, solver="gnn"),
    "resnet, discrete": GMTRFamily(RESNET, 16, solver="discrete"),
    "vgg": GMTRFamily(Backbone("vgg", width=1), 32, **BARE),
    "ceit": GMTRFamily(Backbone("ceit", width=8, depth=1, heads=2), 32, **BARE),
    "xcit": GMTRFamily(Backbone("xcit", width=8, depth=1, heads=2), 32, **BARE),
    "chmnet": CHMNetFamily(RESNET, 32, share_backbone=True, kernel_size=3),
    "global voting": CHMNetFamily(RESNET, 32, share_backbone=True, voting="global"),
    "alignment": FrozenMatch(VIT, 16, adapter=4),
    "survey": FrozenMatch(VIT, 16, pooling=0.03),
    "partial": FrozenMatch(VIT, 16, adapter=4, solver="partial"),
    "landmarks": FrozenMatch(VIT, 16, adapter=4, solver="landmarks"),
    "voting": FrozenTransfer(VIT, 16),
    "descriptors": FrozenTransfer(VIT, 16, adapter=4),
    "qap": QAPFamily(),
}


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from products(inner)


@functools.cache
def state_shapes(name):
    return jax.eval_shape(lambda: initial_state(MODELS[name], 0, {}))


def test_the_precision_tests_have_every_family_and_backbone():
    assert {name_of(model) for model in MODELS.values()} == {*FAMILIES} - {"frozen_label"}  # which never trains
    assert {model.backbone.name for model in MODELS.values() if model.PROBLEM != "qap"} == {*NETWORKS}


@pytest.mark.parametrize("name", MODELS)
def test_float32_is_true_float32_in_training_and_inference(name):
    model, rng, state = MODELS[name], np.random.default_rng(0), state_shapes(name)
    experiment = experiment_of(model, {"train.loss": "hamming"} if "discrete" in name else {})
    module = model.build(choose_compute(Runtime(dtype="float32"), 2, "cuda"))
    step, batch = make_train_step(experiment, module, Devices()), model.training_example(rng, 2, 4, experiment.settings)
    with tracing_for("cuda"):
        programs = (
            jax.make_jaxpr(step)(state, batch),
            jax.make_jaxpr(module.apply)(state.variables, *model.inputs(model.example(rng, 2, 4))),
        )
    for program in programs:
        found = list(products(program.jaxpr))
        assert found and not [x for x in found if x.params["precision"] != (jax.lax.Precision.HIGHEST,) * 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name != "qap"])
def test_the_exported_program_is_true_float32(name):
    program = serialise(MODELS[name], flatten_dict(state_shapes(name).variables, sep="/"))
    found = re.findall(r"stablehlo\.(?:dot_general|convolution).*", jax.export.deserialize(program).mlir_module())
    assert found and not [line for line in found if line.count("HIGHEST") != 2]
