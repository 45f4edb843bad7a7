"""The public modules, as a researcher would use them in a loop of their own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gmtr_jax import InputError, nn
from tests.reference import FIXTURES, assert_close, assert_relatively_close, load

KEY, SIZES = jax.random.key(0), [(5, 7), (6, 4)]
MATCHER, SPEC = nn.GraphMatcher(), nn.ViTSpec(width=8, depth=1, heads=2, patch_size=8)
FEATURES, POINTS = (
    [[np.float32(np.random.default_rng([n, width]).normal(size=(n, width))) for n in pair] for pair in SIZES]
    for width in (6, 2)
)


def chains():
    return [[[(i, i + 1) for i in range(n - 1)] for n in pair] for pair in SIZES]


@functools.cache
def variables():
    return jax.jit(MATCHER.init)(KEY, *nn.pad_pairs(FEATURES, POINTS))


@jax.jit
def probs(variables, features, graphs):
    return MATCHER.apply(variables, features, graphs).probs


def matched(*arguments, **options):
    return np.asarray(probs(variables(), *nn.pad_pairs(*arguments, **options)))


def fitted(loss, params, steps, rate):
    """The loss at each step of Adam, and the gradient at the last."""
    optimiser = optax.adam(rate)

    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(params, updates), state, value, gradient

    state, losses = jax.jit(optimiser.init)(params), []
    for _ in range(steps):
        params, state, value, gradient = step(params, state)
        losses.append(float(value))
    return losses, gradient


def assert_learns(loss, params, steps=20, rate=3e-3):
    losses, gradient = fitted(loss, params, steps, rate)
    assert losses[-1] < 0.1 * losses[0]
    for part, tree in gradient.items():
        assert any(np.any(x) for x in jax.tree.leaves(tree)), part


def test_pad_pairs_keeps_each_graph_and_masks_the_rest():
    features, graphs = nn.pad_pairs(FEATURES, POINTS, chains(), max_nodes=9, max_edges=10)
    assert features.shape == (2, 2, 9, 6) and graphs.edges.shape == (2, 2, 20, 2)
    for pair, side in np.ndindex(2, 2):
        mask, edges = graphs.mask[pair, side], graphs.edges[pair, side][graphs.edge_mask[pair, side]]
        np.testing.assert_array_equal(features[pair, side][mask], FEATURES[pair][side])
        np.testing.assert_array_equal(graphs.points[pair, side][mask], POINTS[pair][side])
        assert sorted(map(tuple, edges.tolist())) == sorted(e for x in chains()[pair][side] for e in (x, x[::-1]))
    nothing, alone = nn.pad_pairs(points=POINTS)
    assert nothing is None and alone.mask.sum(-1).tolist() == [[5, 7], [6, 4]]


@pytest.mark.parametrize("graphs", [{"points": POINTS}, {"edges": chains()}], ids=["points", "edges"])
def test_graphs_of_unequal_sizes_get_a_soft_matching_that_padding_does_not_change(graphs):
    found = matched(FEATURES, **graphs)
    for own, (n1, n2) in zip(found, SIZES, strict=True):
        assert not own[n1:].any() and not own[:, n2:].any()
        np.testing.assert_allclose(own.sum(int(n1 < n2))[: min(n1, n2)], 1, atol=0.05)
    alone = matched(FEATURES[1:], **{name: x[1:] for name, x in graphs.items()}, max_nodes=10)
    assert_close(alone[0], np.pad(found[1], (0, 3)))


def test_the_edges_matter_and_the_unit_of_the_points_does_not():
    found = matched(FEATURES, POINTS)
    assert_close(matched(FEATURES, [[300 * x + 50 for x in pair] for pair in POINTS]), found)
    assert abs(matched(FEATURES, POINTS, chains()) - found).max() > 0.01


@pytest.mark.slow
def test_gradients_reach_the_features_through_pad_pairs_and_agree_with_finite_differences():
    rng, weights = np.random.default_rng(0), variables()
    probe = np.float32(rng.normal(size=(2, 7, 7)))

    @jax.jit
    @jax.value_and_grad
    def objective(features):
        return (probe * MATCHER.apply(weights, *nn.pad_pairs(features, POINTS)).probs).sum()

    gradient = objective(FEATURES)[1]
    assert all(np.any(x, axis=1).all() for x in jax.tree.leaves(gradient))

    # The matching jumps where an affinity changes sign, so the steps must be too small for float32.
    (features, graphs), wide = nn.pad_pairs(FEATURES, POINTS), nn.GraphMatcher(nn.SplineRefinement(dtype=jnp.float64))
    slopes = np.float64(nn.pad_pairs(jax.device_get(gradient), POINTS)[0])
    with jax.enable_x64(True):
        precise = jax.jit(lambda features: (probe * wide.apply(weights, features, graphs).probs).sum())
        for direction in rng.normal(size=(5, *features.shape)):
            high, low = (float(precise(features + step * direction)) for step in (1e-8, -1e-8))
            assert np.vdot(slopes, direction) == pytest.approx((high - low) / 2e-8, abs=1e-4 * np.linalg.norm(slopes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Give points, or features and edges"),
        ({"features": FEATURES}, "Give points, or features and edges"),
        ({"edges": chains()}, "Give points, or features and edges"),
        ({"points": []}, "at least one pair"),
        ({"features": FEATURES, "points": POINTS[:1]}, "points must have two arrays for each of the 2 pairs"),
        ({"points": POINTS[0]}, "points must have two arrays"),
        ({"points": [[[1, 2], [3, 4]]]}, r"needs a finite \(x, y\)"),
        ({"points": np.ones((2, 2))}, "points must have two arrays"),
        ({"points": [[1, 2]]}, "points must have two arrays"),
        ({"features": FEATURES, "points": POINTS[::-1]}, r"needs a finite \(x, y\) for each of its 5 nodes"),
        ({"points": np.full((1, 2, 3, 2), np.nan)}, r"needs a finite \(x, y\)"),
        ({"points": POINTS, "max_nodes": 6}, "has 7 nodes, and max_nodes is 6"),
        ({"points": POINTS, "max_edges": 50}, "max_edges is for given edges"),
        ({"features": FEATURES, "edges": chains(), "max_edges": 5}, "has 6 edges, and max_edges is 5"),
        ({"features": FEATURES, "edges": chains()[::-1]}, "numbers below 5"),
        ({"features": FEATURES[:1], "edges": [[[(0, -1)], []]]}, "numbers below 5"),
        ({"features": FEATURES[:1], "edges": [[np.zeros((2, 3)), []]]}, r"shape \[m, 2\]"),
        ({"features": [FEATURES[0], POINTS[1]], "points": POINTS}, "the same channels"),
    ],
)
def test_bad_graphs_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        nn.pad_pairs(**arguments)


@pytest.mark.slow
def test_gmtr_learns_in_a_users_loop():
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (1, 2, 16, 16, 3), np.uint8)
    _, graphs = nn.pad_pairs(points=16 * rng.random((1, 2, 5, 2)))
    model = nn.GMTR(refinement=nn.SplineRefinement(16), backbone=nn.QueryTrans(SPEC))

    def loss(params):
        log_probs = model.apply({"params": params}, images, graphs).log_probs
        return nn.permutation_loss(log_probs, np.eye(5, dtype=bool)[None], graphs.mask[:, 0], graphs.mask[:, 1])

    assert_learns(loss, jax.jit(model.init)(KEY, images, graphs)["params"])


def test_querytrans_learns_in_a_users_loop():
    rng, model = np.random.default_rng(0), nn.QueryTrans(SPEC)
    images, points = rng.integers(0, 256, (1, 16, 16, 3), np.uint8), rng.uniform(0, 16, (1, 4, 2))

    def loss(params):
        local, summary = model.apply({"params": params}, images, points)
        return optax.softmax_cross_entropy(5 * local[0, :, :4] + summary[:, :4], np.eye(4)).mean()

    assert_learns(loss, jax.jit(model.init)(KEY, images, points)["params"])


@pytest.mark.slow
def test_the_solver_learns_on_a_users_own_affinities():
    rng, solver, graphs = np.random.default_rng(0), nn.TransformerSolver(), nn.pad_pairs(points=POINTS)[1]
    graph = jax.tree.map(lambda x: x[0, 1], graphs)
    edges = rng.random((42, 42)) * np.outer(graph.edge_mask, graph.edge_mask)
    inputs = nn.Affinities(np.eye(7) + rng.normal(0, 0.2, (7, 7)), edges), graph, graph

    def loss(params):
        return -jnp.trace(solver.apply({"params": params}, *inputs).log_probs)

    assert_learns(loss, jax.jit(solver.init)(KEY, *inputs)["params"])


@pytest.mark.slow
def test_chmnet_learns_in_a_users_loop():
    source = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    points, mask = np.array([[[4.0, 4], [20, 8], [8, 28]]]), np.ones((1, 3), bool)
    inputs = np.stack([source, np.roll(source, 8, 1)])[None], points, mask
    backbone = nn.ResNet(nn.ResNetSpec(width=8, blocks=(1, 1), bottleneck=False, stages=2))
    model = nn.CHMNet(backbone, None, nn.ConvolutionalVoting(size=3), image_size=32)
    start = jax.jit(model.init)(KEY, *inputs)

    def loss(params):
        found, _ = model.apply(start | {"params": params}, *inputs, train=True, mutable="batch_stats")
        return nn.transfer_loss(found.points / 16, (points + np.array([8, 0])) / 16, mask)

    assert_learns(loss, start["params"], steps=60, rate=0.1)


def parameter_counts(module, *inputs):
    params = jax.eval_shape(module.init, KEY, *inputs)["params"]
    return {part: sum(x.size for x in jax.tree.leaves(tree)) for part, tree in params.items()}


def test_the_defaults_have_the_papers_sizes():
    images, (_, graphs) = np.zeros((2, 2, 224, 224, 3), np.uint8), nn.pad_pairs(points=POINTS)
    vit_b, solver = 85_798_656, 3189
    assert parameter_counts(nn.GMTR(), images, graphs) == {
        "backbone": vit_b,
        "refinement": 122_686_464,
        "affinity": 4_721_664,
        "solver": solver,
    }
    assert sum(parameter_counts(nn.QueryTrans(), images[0], graphs.points[0]).values()) == vit_b
    graph, affinities = jax.tree.map(lambda x: x[0, 0], graphs), nn.Affinities(np.ones((7, 7)), np.ones((42, 42)))
    assert sum(parameter_counts(nn.TransformerSolver(), affinities, graph, graph).values()) == solver

    resnet101_through_stage_3, kernels, biases = 27_535_424, 275, 2
    assert parameter_counts(nn.CHMNet(), np.zeros((2, 2, 240, 240, 3), np.uint8), graphs.points[0], graphs.mask[0]) == {
        "backbone": resnet101_through_stage_3,
        "target_backbone": resnet101_through_stage_3,
        "pyramid": 3 * 3 * 3 * 1024 * 256,
        "voting": kernels + biases,
    }


def test_pretrained_gives_a_backbone_with_its_weights():
    weights, pixels = str(FIXTURES / "weights/timm_vit"), np.random.default_rng(0).normal(size=(1, 12, 12, 3))
    vit, variables = nn.pretrained("vit", weights, image_size=12)
    images, expected = 255 * (0.5 * pixels + np.array(vit.spec.mean)), load("weights/vit_outputs")["timm_vit.12"]
    assert_close(jax.jit(vit.apply)(variables, images).summary, expected[:, 0])

    querytrans, same = nn.pretrained("querytrans", weights, image_size=12)
    assert isinstance(querytrans, nn.QueryTrans)
    assert_close(jax.jit(querytrans.apply)(same, images, np.ones((1, 3, 2))).summary, expected[:, 0])
    with pytest.raises(InputError, match="no such setting"):
        nn.pretrained("vit", weights, stages=3)
    with pytest.raises(InputError, match="has no setting widht"):
        nn.pretrained("vit", weights, widht=3)


def test_pretrained_takes_the_settings_that_a_bare_file_lacks():
    weights = str(FIXTURES / "weights/resnet_basic.safetensors")
    with pytest.raises(InputError, match="does not say its mean and std"):
        nn.pretrained("resnet", weights)
    resnet, variables = nn.pretrained("resnet", weights, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    images = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
    found = jax.jit(resnet.apply)(variables, images).last.cells
    assert_relatively_close(found, load("weights/convolutional_outputs")["resnet_basic.eval.1"])
