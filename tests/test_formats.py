"""What each release stored still opens, and answers as it did there."""

import json

import numpy as np
import pytest
from etils import epath

import gmtr_jax
from gmtr_jax import InputError
from gmtr_jax.training.experiment import run
from gmtr_jax.training.workdir import check_config
from tests.reference import assert_close
from tests.tiny import assert_identical, logged, saved, tiny


@pytest.mark.parametrize(
    ("version", "name"),
    [("0.1.0", name) for name in ("quickstart", "chm_quickstart", "match_best", "partial_best", "transfer_best")]
    + [("0.2.0", name) for name in ("partial_best", "transfer_best")],
)
def test_exports_answer_as_they_did(stored, version, name):
    folder = stored(version)
    x, model = np.load(folder / "answers.npz"), gmtr_jax.load(folder / name)
    if model.settings.name == "matcher":
        found = gmtr_jax.match(x["a"], x["p"], x["b"], x["q"], model)
    else:
        found = gmtr_jax.transfer(x["a"], x["p"], x["b"], model)
    assert_close(found.points, x[name][:, :2])
    if (version, name) != ("0.1.0", "transfer_best"):  # see CHANGELOG.md
        assert_close(found.confidence, x[name][:, 2])


def test_the_qap_export_opens(stored):
    assert gmtr_jax.load(stored("0.1.0") / "qaplib").variables["params"]["solver"]


def test_settings_that_a_workdir_lacks_are_those_that_its_export_gets(stored):
    folder = epath.Path(stored("0.1.0") / "transfer_best/export")  # its config.json has a workdir's model section
    with pytest.raises(InputError, match=r"(?s)ensemble: 1 there.*vote_weight: 2.0 there.*window: 3 there"):
        check_config(folder, tiny("transfer_best"), None)


def test_a_workdir_resumes_with_the_settings_that_it_names(stored, monkeypatch):
    folder = stored("0.1.0") / "partial_best"
    changes = {"model.adapter": 8, "model.backbone.width": 8, "train.steps": 22}
    digest, before = json.loads((folder / "config.json").read_text())["data_digest"], saved(folder, 20)
    monkeypatch.setattr("gmtr_jax.training.pair_task.PairTask.identity", lambda _: digest)  # it varies with Pillow
    monkeypatch.setattr("gmtr_jax.io.export.serialise", lambda *_: b"")
    with pytest.raises(InputError, match=r"model.solver: 'partial' there.*\n  train.views: 0 there"):
        run(tiny("partial_best", changes), folder)
    changes |= {"model.solver": "partial", "model.geometry_weight": 0.7, "train.views": 0, "data.min_points": 3}
    assert run(tiny("partial_best", changes), folder)["step"] == 22
    after = saved(folder, 22)
    assert list(logged(folder)) == [20, 22] and after["adam"]["count"] == 22
    assert_identical(before["variables"]["frozen"], after["variables"]["frozen"])
    old, new = (x["variables"]["params"]["affinity"]["eagerness"]["kernel"] for x in (before, after))
    assert 0 < np.abs(new - old).max() < 0.02  # two steps of Adam
