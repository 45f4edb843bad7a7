"""Every shipped config and every row of the paper's tables builds, and each part takes a step."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from gmtr_jax import InputError
from gmtr_jax.config.loading import load_config
from gmtr_jax.io.stablehlo import serialise
from gmtr_jax.models import build_model, load_backbone, random_variables
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import initial_state, make_train_step

BACKBONES = ["querytrans", "vit", "vgg16", "resnet34", "ceit", "xcit"]
ROWS = [
    *(f"table3:{backbone},{framework}" for backbone in BACKBONES for framework in ("ngmv2", "bbgm")),
    *(f"table4:{row}" for row in ("gmtr", "gcn", "no_solver", "no_position", "gcn_no_position")),
    *(f"table5:{row}" for row in ("bilinear", "cross", "cross_filter", "bilinear_cross", "gmtr")),
]
PLAIN = [path.stem for path in (Path(__file__).parents[1] / "configs").glob("[!_]*.py") if "table" not in path.stem]


def unweighted(source, **backbone):
    _, config = load_config(source)
    if "backbone" in config.model:
        config.model.backbone.update(weights="", **backbone)
        load_backbone(config.model)
    return config


def test_every_config_builds_and_the_rows_differ():
    for name in [*PLAIN, "match_best:voc", "partial_best:spair", "transfer_best:pf_pascal"]:
        assert callable(build_model(unweighted(name).model).apply)
    for data in "voc", "spair", "willow", "willow_small":
        models = {build_model(unweighted(f"{row},{data}").model) for row in ROWS}
        assert len({*map(repr, models)}) == len(ROWS) - 2  # GMTR and QueryTrans + NGMv2 are each in two tables
    with pytest.raises(InputError, match=r"\{ngmv2\|bbgm\}"):
        load_config("table3:xcit,voc")


def test_the_papers_sizes_and_schedules():
    shapes = jax.eval_shape(lambda: random_variables(unweighted("spair").model, jax.random.key(0)))["params"]
    counts = {name: sum(x.size for x in jax.tree.leaves(tree)) for name, tree in shapes.items()}
    assert counts == {"backbone": 85_798_656, "refinement": 122_686_464, "affinity": 4_721_664, "solver": 3189}
    name, config = load_config("table3:resnet34,ngmv2,voc")
    assert (name, config.model.image_size) == ("table3_resnet34_ngmv2_voc", 256)
    assert (config.train.loss, config.train.rate, config.train.halve_after[0]) == ("permutation", 2.5e-3, 8000)


@pytest.mark.parametrize(
    ("row", "changes"),
    [
        ("table3:vgg16,ngmv2", {}),
        ("table3:resnet34,bbgm", {}),
        ("table3:ceit,ngmv2", {"solver": "none", "remat": True}),
        ("table3:xcit,ngmv2", {"solver": "none", "refinement": False}),
        ("table5:bilinear", {"solver": "none"}),
        ("table5:cross", {"remat": True, "dtype": "bfloat16"}),
    ],
)
def test_each_part_takes_a_step_and_exports(row, changes):
    width = 2 if "vgg" in row or "resnet" in row else 8
    config, devices = (
        unweighted(f"{row},voc", width=width, depth=2, heads=2, blocks=(1,) * 4, bottleneck=False),
        Devices(),
    )
    config.model.update(image_size=32, **changes)
    config.data.update(name="generated", images=128)
    task, state = MatchingTask(config, devices), jax.jit(lambda: initial_state(config.model, 0, {}))()
    batch = devices.assemble(task.batch(1, np.arange(4)))
    after, metrics = jax.jit(make_train_step(task, config.train, devices))(devices.place(state), batch)
    assert metrics["finite"] and metrics["loss"] > 0
    for collection, parts in state.variables.items():
        for part, tree in parts.items():
            moved = jax.tree.map(
                lambda old, new: (np.asarray(old) != new).any(), tree, jax.device_get(after.variables[collection][part])
            )
            assert any(jax.tree.leaves(moved)), part
    assert serialise(config.model, flatten_dict(state.variables, sep="/"))
