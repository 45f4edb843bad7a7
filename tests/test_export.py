"""Exports: the same answers as the run that wrote them, strict loading, StableHLO, and the authors' checkpoints."""

import dataclasses
import io
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import gmtr_jax
from gmtr_jax import InputError, cli
from gmtr_jax.matching.graph import build_graph
from gmtr_jax.training.experiment import TASKS
from gmtr_jax.training.sharding import Devices
from tests.reference import FIXTURES
from tests.tiny import tiny

STANDALONE = """
import sys, jax, numpy as np, safetensors.numpy
program = jax.export.deserialize(bytearray(open("export/model.stablehlo", "rb").read()))
weights, inputs = safetensors.numpy.load_file("export/model.safetensors"), [*np.load(sys.argv[1]).values()]
assert program.platforms == ("cpu", "cuda", "tpu") and "gmtr_jax" not in sys.modules
assert len(program.call(weights, *(x[:1] for x in inputs))[0]) == 1
np.savez(sys.argv[1], *program.call(weights, *inputs))
"""


@pytest.mark.parametrize("name", ["quickstart", "chm_quickstart"])
def test_the_api_and_the_stablehlo_program_answer_as_the_evaluation_does(trained, name, tmp_path):
    model, devices = gmtr_jax.load(trained(name) / "export"), Devices()
    task = TASKS[model.family.PROBLEM](dataclasses.replace(tiny(name), model=model.family), devices)
    split, pairs = task.pairs("test", True).split, task.pairs("test", True).all().pairs
    variables, examples = devices.place(jax.device_get(model.variables)), task.datasets.get(True).examples("test")
    photos = [[Image.open(io.BytesIO(examples[int(i)]["image"])) for i in pair] for pair in pairs]
    shared, frame = split.shared_points(pairs, split.max_points), split.frames[0]
    valid = shared.mask[:, 0]
    given = [
        [frame.to_image(x[real]) for x, real in zip(*pair, strict=True)]
        for pair in zip(shared.points, shared.mask, strict=True)
    ]
    points, mask = (np.pad(x, [(0, 0), (0, 0), (0, 32 - split.max_points), (0, 0)][: x.ndim]) for x in shared[1:3])
    if name == "quickstart":
        places, _, confidence = task.predict(variables, split, pairs)
        answers = [gmtr_jax.match(a, p, b, q, model) for (a, b), (p, q) in zip(photos, given, strict=True)]
        found, inputs = np.concatenate([x.indices for x in answers]), build_graph(points, mask)
    else:
        places, confidence = task.predict(variables, split, pairs)
        answers = [gmtr_jax.transfer(a, p, b, model) for (a, b), (p, _) in zip(photos, given, strict=True)]
        found, inputs = frame.to_model(np.concatenate([x.points for x in answers])), (points[:, 0], mask[:, 0])
    np.testing.assert_allclose(found, places[valid], atol=1e-4)
    np.testing.assert_allclose(np.concatenate([x.confidence for x in answers]), confidence[valid], atol=1e-4)

    np.savez(tmp_path / "arrays.npz", split.images(pairs), *inputs)
    subprocess.run([sys.executable, "-c", STANDALONE, tmp_path / "arrays.npz"], cwd=trained(name), check=True)
    for x, expected in zip(np.load(tmp_path / "arrays.npz").values(), (places, confidence), strict=True):
        np.testing.assert_allclose(x[mask[:, 0]], expected[valid], atol=1e-4)
    assert b"gmtr_jax" not in (trained(name) / "export/model.stablehlo").read_bytes()  # no paths of the exporter's


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config, _: config.update(format_version=3), "needs a newer gmtr-jax"),
        (lambda config, _: config["model"].update(colour=1), "unknown key"),
        (lambda config, _: config["preprocessing"].update(size=3), "preprocessing"),
        (lambda _, tensors: tensors.pop("params/solver/readout/bias"), "readout/bias it has nothing"),
        (lambda _, tensors: tensors.update(extra=np.zeros(1)), "the model needs nothing"),
        (lambda _, tensors: tensors["params/solver/readout/bias"].fill(7), "damaged"),
    ],
)
def test_loading_is_strict(trained, tmp_path, change, message):
    folder = shutil.copytree(trained("quickstart") / "export", tmp_path / "export")
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        safetensors.numpy.load_file(folder / "model.safetensors"),
    )
    change(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        gmtr_jax.load(folder)


def test_a_loaded_model_runs_as_its_settings_say(trained):
    module = gmtr_jax.load(trained("quickstart"), settings={"model.dtype": "bfloat16", "model.tuned": "false"}).module
    assert (module.backbone.compute.dtype, module.backbone.compute.attention) == (jax.numpy.bfloat16, "xla")
    with pytest.raises(InputError, match=r"must be one of model\.dtype"):
        gmtr_jax.default_model("match", settings={"model.image_size": 64})


def test_the_wrong_folder_or_model_is_named(trained, tmp_path):
    with pytest.raises(InputError, match="is not an export"):
        gmtr_jax.load(tmp_path)
    with pytest.raises(InputError, match="A gmtr model cannot transfer points"):
        gmtr_jax.transfer(np.zeros((9, 9)), [[1, 1]], np.zeros((9, 9)), trained("quickstart"))


@pytest.mark.slow
def test_the_authors_checkpoint_layout_is_imported(tmp_path, monkeypatch):
    """Every name in their files, with a sixteenth of the channels. The real files' values were not at hand."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in json.loads((FIXTURES / "chm/chm_checkpoint_layout.json").read_text()).items():
        tensors[name] = rng.random([n // 16 if n >= 64 else n for n in shape]).astype(np.float32)
    safetensors.numpy.save_file(tensors, tmp_path / "x.safetensors")
    monkeypatch.setattr("gmtr_jax.io.export.serialise", lambda *_: b"")
    assert cli.main(["import-chm", str(tmp_path / "x.safetensors"), str(tmp_path / "export")]) == 0

    model = gmtr_jax.load(tmp_path / "export")
    assert (model.family.kernel, model.family.backbone.blocks) == ("psi", (3, 4, 23, 3))
    for half, name in enumerate(["backbone", "target_backbone"]):
        kernel = model.variables["params"][name]["layer3.22"]["conv2"]["kernel"]
        np.testing.assert_array_equal(
            kernel.transpose(3, 2, 0, 1), np.split(tensors["backbone.layer3.22.conv2.weight"], 2)[half]
        )
        variance = model.variables["batch_stats"][name]["bn1"]["var"]
        np.testing.assert_array_equal(variance, np.split(tensors["backbone.bn1.running_var"], 2)[half])
    assert cli.main(["import-chm", str(FIXTURES / "weights/mae.pth"), str(tmp_path / "other")]) == 1

    tensors["learner.chm4d.bias"] += 1  # another model, which must not take the first one's place
    safetensors.numpy.save_file(tensors, tmp_path / "x.safetensors")
    before = (tmp_path / "export/model.safetensors").read_bytes()
    assert cli.main(["import-chm", str(tmp_path / "x.safetensors"), str(tmp_path / "export")]) == 1
    assert (tmp_path / "export/model.safetensors").read_bytes() == before
