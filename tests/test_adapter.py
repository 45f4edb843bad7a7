"""Adapters on a frozen backbone, and points without a partner."""

import io

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax

import gmtr_jax
from gmtr_jax.data.creatures import draw_creature
from gmtr_jax.hough.adapted import gaussian_target_loss
from gmtr_jax.inference.export import read_export
from gmtr_jax.inference.model import Model
from gmtr_jax.matching.affinity import Affinities
from gmtr_jax.matching.graph import build_graph, sides
from gmtr_jax.matching.model import decide
from gmtr_jax.matching.partial import PartialSolver
from gmtr_jax.models import load_backbone
from gmtr_jax.ops import bilinear_sample
from gmtr_jax.training.adapter_task import AdapterTask
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.sharding import Devices
from tests.reference import assert_close
from tests.test_discrete import matchings
from tests.tiny import assert_identical, logged, saved, tiny


@pytest.mark.parametrize("name", ["partial_best", "transfer_best"])
def test_only_the_adapter_learns(trained, name):
    folder = trained(name)
    assert logged(folder)[60] < 0.9 * logged(folder)[20]
    early, late = saved(folder, 30), saved(folder, 60)
    assert_identical(early["variables"]["frozen"], late["variables"]["frozen"])
    assert list(late["adam"]["mu"]["backbone"]) == ["adapter"]


def test_the_transfer_export_finds_its_own_points(trained):
    image, points, _ = draw_creature("crab", np.random.default_rng(0))
    found = gmtr_jax.transfer(image, points, image, trained("transfer_best"))
    assert np.linalg.norm(found.points - points, axis=1).max() < image.width / 8  # one cell


def test_f1_is_that_of_the_apis_answers(trained):
    config, (settings, variables) = tiny("partial_best"), read_export(trained("partial_best"))
    config.model.update(settings.to_dict())
    variables["params"]["affinity"]["eagerness"]["bias"] -= 0.4  # so brief a training leaves no point alone yet
    model, task = Model(settings, variables), MatchingTask(config, Devices())
    candidates, examples = task.pairs("test", True), task.data(True).examples("test")
    split, scores, alone = candidates.split, [], 0
    for pair in candidates.all().pairs.tolist():  # one a class
        labels = [split.labels[i][split.labels[i] >= 0] for i in pair]
        images = [Image.open(io.BytesIO(examples[i]["image"])) for i in pair]
        a, b = (split.frames[i].to_image(split.points[i][: len(own)]) for i, own in zip(pair, labels, strict=True))
        assert len(a) == len(examples[pair[0]]["points"]) + 3
        found = gmtr_jax.match(images[0], a, images[1], b, model).indices
        right = ((found >= 0) & (labels[1][found] == labels[0])).sum()
        scores.append(200 * right / ((found >= 0).sum() + len(np.intersect1d(*labels))))
        alone += min(len(a), len(b)) - (found >= 0).sum()
    result = task.evaluate(task.devices.place(variables), "test", held_out=True)
    assert result.metric == "F1" and result.value == pytest.approx(np.mean(scores))
    assert alone > 0 and result.value > 0


def test_rounding_finds_the_best_partial_matching():
    rng = np.random.default_rng(0)
    graphs = build_graph(rng.random((40, 2, 5, 2)), np.arange(5) < np.tile([[4], [5]], (40, 1, 1)))
    nodes = rng.normal(-0.7, 1, (40, 5, 5)).astype(np.float32)
    solution = jax.vmap(lambda x, a, b: PartialSolver().apply({}, Affinities(x, None), a, b))(nodes, *sides(graphs))
    every = matchings(4, 5)
    best = every[np.pad(nodes, [(0, 0), (0, 0), (0, 1)])[:, np.arange(4), every].sum(-1).argmax(1)]
    for rounding in decide, jax.jit(decide):
        np.testing.assert_array_equal(rounding(jax.device_get(solution), graphs.mask)[0][:, :4], best)
    assert (np.exp(solution.log_probs).sum(-1) <= 1 + 1e-6).all()


def test_points_follow_their_cells_through_the_augmentation():
    config = tiny("partial_best", {"data.outliers": 0})
    load_backbone(config.model)
    task = AdapterTask(MatchingTask(config, Devices()))
    split = task._task.training[0].split
    task._maps = np.arange(len(split)).reshape(-1, 1, 1, 1) + np.zeros((8, 8, 1))  # each map tells its image
    batch = task.batch(1, np.arange(6))
    chosen = batch.maps[..., 0, 0, 0].astype(int)
    assert all(len({*row}) == 4 and len({*split.category[row]}) == 1 for row in chosen)
    inside = (abs(batch.points - 4) < 3.5).all(-1)
    read_at = bilinear_sample(batch.sources.reshape(6, 4, 8, 8, 2), batch.points, 1)
    assert_close(read_at[inside], split.points[chosen][inside] / 4)


def test_the_gaussian_loss_is_least_for_its_own_gaussian():
    y, x = np.indices((5, 5)).reshape(2, -1) + 0.5
    logs = log_softmax(-((x - 1.2) ** 2 + (y - 3.4) ** 2) / (2 * 0.6**2))
    loss, gradient = jax.value_and_grad(gaussian_target_loss)(logs, np.array([1.2, 3.4]))
    assert_close(loss, -np.exp(logs) @ logs)
    assert_close(gradient, 0)
