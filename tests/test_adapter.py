"""Adapters on a frozen backbone, and points without a partner."""

import io

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax

import gmtr_jax
from gmtr_jax import InputError
from gmtr_jax.api.model import Model
from gmtr_jax.backbones.adapter import Adapter, Ensemble, join
from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.data.augment import augmented, random_pose
from gmtr_jax.hough.adapted import AdaptedHough, gaussian_target_loss
from gmtr_jax.hough.flow import cell_indices
from gmtr_jax.io.export import read_export
from gmtr_jax.matching.affinity import Affinities
from gmtr_jax.matching.graph import build_graph, sides
from gmtr_jax.matching.landmarks import LandmarkAffinity, LandmarkSolver, one_to_one
from gmtr_jax.matching.model import decide
from gmtr_jax.matching.partial import PartialSolver
from gmtr_jax.models import load_backbone
from gmtr_jax.ops import bilinear_sample, unit
from gmtr_jax.training import view_cache
from gmtr_jax.training.adapter_task import AdapterTask
from gmtr_jax.training.experiment import run
from gmtr_jax.training.matching_task import MatchingTask
from gmtr_jax.training.sharding import Devices
from gmtr_jax.training.step import initial_state, make_train_step
from gmtr_jax.training.transfer_task import TransferTask
from tests.reference import assert_close
from tests.test_discrete import matchings
from tests.tiny import assert_identical, logged, saved, tiny


@pytest.mark.parametrize(("name", "parts"), [("partial_best", ["adapter"]), ("transfer_best", ["adapter", "adapter2"])])
def test_only_the_adapters_learn(trained, name, parts):
    folder = trained(name)
    assert logged(folder)[60] < 0.9 * logged(folder)[20]
    early, late = saved(folder, 30), saved(folder, 60)
    assert_identical(early["variables"]["frozen"], late["variables"]["frozen"])
    assert list(late["adam"]["mu"]["backbone"]) == parts


def test_an_ensembles_members_differ_learn_alone_and_share_the_score():
    config, rng = tiny("transfer_best"), np.random.default_rng(0)
    load_backbone(config.model)
    task = AdapterTask(TransferTask(config, Devices()))
    split = task._task.training[0].split
    maps = rng.normal(size=(len(split), 1, 4, 4, 32)).astype(np.float32) / 6
    task._views = view_cache.Views(maps, split.points[:, None])
    members, variables = jax.jit(Ensemble(16, 2).init_with_output)(jax.random.key(0), maps[0, 0])
    first, second, both = (np.einsum("yxc,vuc->yxvu", x, x) for x in (*members, join(members)))
    assert_close(both, (first + second) / 2)
    assert abs(first - second).max() > 0.1

    def loss(*adapters):
        config.model.ensemble, named = len(adapters), dict(zip(("adapter", "adapter2"), adapters, strict=False))
        return task.loss({"params": {"backbone": named}}, task.batch(1, np.arange(2)), 1).value

    together, alone = jax.jit(lambda a, b: (loss(a, b), (loss(a) + loss(b)) / 2))(*variables["params"].values())
    assert_close(together, alone)


@pytest.mark.parametrize("votes", [0, 2])
def test_transfer_follows_a_shift_and_doubts_a_stranger(votes):
    source, stranger = unit(np.random.default_rng(0).normal(size=(2, 1, 12, 12, 64)).astype(np.float32))
    points, model = np.array([[[2.5, 3.5], [7.5, 1.5], [5.5, 8.5]]]) * 10, AdaptedHough(None, 120, votes, 5)
    transfer = jax.jit(lambda target: model.locate(model.field(source, target), points, np.ones((1, 3), bool)))
    found = transfer(np.roll(source, (1, 2), (1, 2)))
    np.testing.assert_allclose(found.points, points + np.array([20, 10]), atol=0.01)
    assert (found.confidence > 0.99).all() and (transfer(stranger).confidence < 0.6).all()


def test_f1_is_that_of_the_apis_answers(stored):
    config, (settings, variables) = tiny("partial_best"), read_export(stored("0.1.0") / "partial_best")
    config.model.update(settings.to_dict())
    variables["params"]["affinity"]["eagerness"]["bias"] -= 0.52  # so brief a training leaves no point alone yet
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


def test_one_to_one_probabilities_are_near_the_enumerated_ones():
    odds, every = np.exp(np.random.default_rng(0).normal(-1, 2, (20, 3, 4))).astype(np.float32), matchings(3, 4)
    weights = np.pad(odds, [(0, 0), (0, 0), (0, 1)], constant_values=1)[:, np.arange(3), every].prod(-1)
    exact = np.einsum("bm,mrc->brc", weights / weights.sum(1, keepdims=True), every[..., None] == np.arange(4))
    alone = odds / (1 + odds.sum(-1, keepdims=True))
    assert abs(one_to_one(odds) - exact).mean() < abs(alone - exact).mean() / 3
    assert_close(one_to_one(odds[:, :1]), alone[:, :1])  # exact without loops


def test_landmarks_pair_the_best_claimants_and_leave_the_rest_alone():
    marks, affinity = np.eye(5, dtype=np.float32), LandmarkAffinity(3, 5)
    beside = marks[0] + 0.8 * marks[4]  # an outlier near landmark 0, the same in both images
    local = np.array(
        [[[beside, marks[0], marks[1], marks[3], marks[2]], [marks[1], marks[3], marks[0], beside, marks[2]]]]
    )
    graphs = build_graph(np.zeros((1, 2, 5, 2)), np.tile(np.arange(5) < 4, (1, 2, 1)))
    weights = {"params": {"descriptors": marks[:3], "bias": np.float32(-1)}}
    chances = affinity.apply(weights, *sides(PointFeatures(local, None)), *sides(graphs))
    partners, confidence = decide(LandmarkSolver().apply({}, chances, *sides(graphs)), graphs.mask)
    assert partners.tolist() == [[-1, 2, 0, -1, -1]] and (confidence[0, 1:3] > 0.9).all()


def test_training_ties_each_landmark_to_its_keypoint():
    """The maps stand in for a good backbone's: each keypoint lights up channels of its own."""
    config, devices = tiny("partial_best", {"train.halve_after": ""}), Devices()
    load_backbone(config.model)
    task, rng = AdapterTask(MatchingTask(config, devices)), np.random.default_rng(0)
    split, looks = task._task.training[0].split, rng.normal(size=(64, 32))
    bumps = np.exp(-np.square(2 * cell_indices(16**2)[:, None] + 1 - split.points[:, None]).sum(-1) / 4)
    maps = bumps * (split.landmarks[:, None] >= 0) @ looks[split.landmarks] + 0.1 * looks[-1]
    maps = np.asarray(unit(maps.reshape(-1, 16, 16, 32)))
    task._views = view_cache.Views(maps[:, None], split.points[:, None])
    state = devices.place(jax.jit(lambda: initial_state(config.model, 0, {}))())
    step = jax.jit(make_train_step(task, config.train, devices))
    for number in range(150):
        state = jax.block_until_ready(step(state, devices.assemble(task.batch(number, np.arange(4))))[0])

    params = jax.device_get(state.variables["params"])
    local = bilinear_sample(
        jax.jit(Adapter(16).apply)({"params": params["backbone"]["adapter"]}, maps), split.points, 2
    )
    odds = LandmarkAffinity(512, 16).apply({"params": params["affinity"]}, local, split.labels >= 0, method="log_odds")
    images, points = np.nonzero(split.landmarks >= 0)
    own = np.asarray(odds)[images, split.landmarks[images, points]]
    assert ((own.argmax(-1) == points) & (own.max(-1) > 0)).mean() > 0.8


def test_more_keypoint_names_than_landmarks_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"keypoint names in all\. Raise model\.landmarks"):
        run(tiny("partial_best", {"model.landmarks": 5}), tmp_path)


@pytest.mark.parametrize(
    ("name", "changes"), [("quickstart", {}), ("partial_best", {"model.solver": "alignment"})], ids=["GMTR", "solver"]
)
def test_another_kind_of_config_does_not_train_an_adapters_export(trained, tmp_path, name, changes):
    with pytest.raises(InputError, match="holds an adapter with the landmarks solver, but this config"):
        run(tiny(name, changes | {"model.start_from": trained("partial_best")}), tmp_path)


def test_landmarks_are_numbered_by_class_and_name():
    task = MatchingTask(tiny("partial_best"), Devices())
    split, examples = task.pairs("test", True).split, task.data(True).examples("test")
    names = [[(examples[i]["category"], label) for label in examples[i]["labels"]] for i in range(len(split))]
    order = sorted({name for own in names for name in own})
    for own, numbers in zip(names, split.landmarks, strict=True):
        assert sorted(numbers[numbers >= 0]) == sorted(map(order.index, own))


def test_points_follow_their_pixels_into_any_pose_and_stay_inside():
    rng, (y, x) = np.random.default_rng(0), np.indices((64, 64)) + 0.5
    for _ in range(20):
        points = np.r_[rng.uniform(12, 52, (1, 2)), rng.uniform(0, 64, (3, 2))]
        spot = np.exp(-((x - points[0, 0]) ** 2 + (y - points[0, 1]) ** 2) / 8)
        pose = random_pose(points, 64, rng)
        moved, image = (
            (np.c_[points, np.ones(4)] @ pose)[:, :2],
            augmented(np.uint8(np.dstack([200 * spot] * 3)), pose, rng),
        )
        assert ((moved > 0) & (moved < 64)).all()
        near = (np.hypot(x - moved[0, 0], y - moved[0, 1]) < 6) & (np.ptp(image, axis=-1) < 3)  # grey, unlike the fill
        bright = np.maximum(image[..., 0][near] - 0.5 * image[..., 0][near].max(), 0)
        assert np.hypot(*(np.average([x[near], y[near]], 1, bright) - moved[0])) < 0.35


def test_points_follow_their_cells_through_views_and_warps(monkeypatch):
    config, devices = tiny("partial_best", {"data.outliers": 0}), Devices()
    load_backbone(config.model)
    task = AdapterTask(MatchingTask(config, devices))
    split, encode = task._task.training[0].split, devices.jit(lambda images: images[:, ::4, ::4])
    monkeypatch.setattr(view_cache, "CACHE_BYTES", int(3.5 * len(split) * 8 * 8 * 3))
    views = view_cache.encode_views(split, 4, 0, encode, devices)
    assert views.maps.shape == (len(split), 3, 8, 8, 3)  # as many as fit
    assert_identical((views.maps[:, 0], views.points[:, 0]), (encode(split.images(range(len(split)))), split.points))

    numbers = np.arange(3 * len(split)).reshape(-1, 3, 1, 1, 1)
    task._views = views._replace(maps=numbers + np.zeros((8, 8, 1)))  # each map tells its image and view
    batch = task.batch(1, np.arange(6))
    chosen, view = np.divmod(batch.maps[..., 0, 0, 0].astype(int), 3)
    assert all(len({*row}) == 4 and len({*split.category[row]}) == 1 for row in chosen) and {*view.flat} == {0, 1, 2}
    assert (abs(batch.points[batch.mask] - 4) <= 4).all() and (batch.landmarks[~batch.mask] == -1).all()
    assert batch.mask.sum() < (split.labels[chosen] >= 0).sum()
    inside = (abs(batch.points - 4) < 3.5).all(-1) & batch.mask
    read_at = bilinear_sample(batch.sources.reshape(6, 4, 8, 8, 2), batch.points, 1)
    assert_close(read_at[inside], views.points[chosen, view][inside] / 4)


def test_the_gaussian_loss_is_least_for_its_own_gaussian():
    y, x = np.indices((5, 5)).reshape(2, -1) + 0.5
    logs = log_softmax(-((x - 1.2) ** 2 + (y - 3.4) ** 2) / (2 * 0.85**2))
    loss, gradient = jax.value_and_grad(gaussian_target_loss)(logs, np.array([1.2, 3.4]))
    assert_close(loss, -np.exp(logs) @ logs)
    assert_close(gradient, 0)
