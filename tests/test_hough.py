"""The Hough convolution against SciPy, and CHMNet's other parts against brute force."""

import itertools

import jax
import numpy as np
import pytest
from scipy import signal

from gmtr_jax import ops
from gmtr_jax.hough.flow import Transfer, cell_positions, soft_sample, transfer_loss
from gmtr_jax.hough.kernels import HoughLayer, expand_kernel, kernel_classes
from gmtr_jax.hough.pck import correct, reference_lengths
from gmtr_jax.hough.voting import global_votes
from gmtr_jax.ops.hough_conv import folded_form
from tests.reference import assert_close, assert_relatively_close


@pytest.mark.parametrize("form", [ops.hough_conv, folded_form], ids=["fft", "folded"])
@pytest.mark.parametrize(
    ("grid", "window"),
    [
        ((7, 4, 9, 5), (3, 5, 1, 3)),
        ((2, 1, 3, 2), (5, 3, 7, 5)),
        ((2, 4, 5, 3, 6, 7), (3, 1, 3, 5, 3, 5)),
        ((3, 1, 4, 4, 2, 5), (5, 3, 1, 3, 3, 3)),
    ],
)
def test_hough_conv_and_its_gradients_are_scipys_correlation(form, grid, window):
    rng = np.random.default_rng(0)
    x, dx, probe = rng.normal(size=(3, 2, *grid)).astype(np.float32)
    kernel, dk = rng.normal(size=(2, *window)).astype(np.float32)

    def expected(x, kernel):
        return np.stack([signal.correlate(one.astype(float), kernel, "same", "direct") for one in x])

    found, pull_back = jax.vjp(jax.jit(form), x, kernel)
    assert_relatively_close(found, expected(x, kernel))
    slopes = [np.vdot(gradient, step) for gradient, step in zip(pull_back(probe), (dx, dk), strict=True)]
    assert_relatively_close(slopes, [np.vdot(probe, expected(dx, kernel)), np.vdot(probe, expected(x, dk))])


def test_hough_conv_takes_integers_batch_axes_and_vmap():
    x, kernel = np.arange(2 * 3 * 16).reshape(2, 3, 2, 2, 2, 2), np.ones((3,) * 4, int)
    expected = np.broadcast_to(x.sum((2, 3, 4, 5), keepdims=True), x.shape)
    assert_relatively_close(ops.hough_conv(x, kernel), expected)
    assert_relatively_close(jax.vmap(ops.hough_conv, (0, None))(x, kernel), expected)
    for bad in np.ones((3, 3)), np.ones((3, 3, 3, 2)):
        with pytest.raises(ValueError, match="4 or 6 axes of odd size"):
            ops.hough_conv(x, bad)


def test_a_layer_with_channels_sums_over_its_inputs():
    x, layer = np.random.default_rng(1).normal(size=(3, 1, 4, 4, 4, 4)), HoughLayer("iso", 3, 4, channels=2)
    found, variables = jax.jit(layer.init_with_output)(jax.random.key(0), x)
    kernels = np.asarray(expand_kernel(variables["params"]["weights"], kernel_classes("iso", 3, 4)))
    expected = [sum(signal.correlate(x[i, 0], row[i], "same") for i in range(3)) for row in kernels]
    assert_relatively_close(found[:, 0] - variables["params"]["bias"].reshape(2, 1, 1, 1, 1), expected)


def test_global_voting_is_the_sum_over_matches_of_a_similar_offset():
    rng = np.random.default_rng(2)
    scores, kernel, expected = rng.random((3,) * 4), rng.random((3, 3)), np.zeros((3,) * 4)
    for (y, x, v, u), other in itertools.product(np.ndindex(scores.shape), repeat=2):
        dy, dx = other[2] - other[0] - (v - y), other[3] - other[1] - (u - x)
        if abs(dy) <= 1 and abs(dx) <= 1:
            expected[y, x, v, u] += scores[other] * kernel[dy + 1, dx + 1]
    assert_relatively_close(global_votes(scores[None], kernel)[0], expected)


def test_a_point_beyond_every_cell_takes_the_flow_of_the_nearest():
    identity = Transfer(cell_positions(25), np.ones(25))
    assert_close(
        soft_sample(identity, np.array([[-3.0, -1e9], [0.3, 0.7], [5, 0.1]])).points, [[-1, -1], [0.5, 0.5], [1, 0]]
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"model.channels": 2},
        {"model.voting": "global", "model.share_backbone": True},
        {"model.voting": "none", "model.kernel_size": 5},
    ],
)
def test_awkward_points_give_finite_gradients_and_padding_changes_nothing(untrained, changes):
    fresh = untrained("chm_quickstart", *changes.items())
    model, variables = fresh.module, fresh.variables
    images = np.random.default_rng(3).integers(0, 256, (3, 2, 32, 32, 3), np.uint8)
    points = np.array([[[0, 0], [32, 32], [-40, 1e6]], [[5, 7], [0, 0], [0, 0]], np.zeros((3, 2))], np.float32)
    mask = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]], bool)

    @jax.jit
    @jax.value_and_grad
    def loss(params, points):
        found, _ = model.apply(variables | {"params": params}, images, points, mask, True, mutable="batch_stats")
        return transfer_loss(found.points, points.clip(0, 32), mask)

    clean = loss(variables["params"], points)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(clean))
    assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(clean[1]["voting"]))
    jax.tree.map(
        np.testing.assert_array_equal, loss(variables["params"], np.where(mask[..., None], points, np.nan)), clean
    )


def test_pck_thresholds_ignore_padding():
    targets, mask = np.array([[[100.0, 50], [160, 90], [-500, 900]]]), np.array([[True, True, False]])
    lengths = reference_lengths(targets, mask, np.array([[80.0, 120]]), 240)
    assert {name: x.item() for name, x in lengths.items()} == {
        "box": 120,
        "image": 240,
        "extent": 60,
        "authors_extent": 162,
    }
    assert correct(np.array([[6, 6.1, 0]]), mask, lengths["extent"], 0.1).tolist() == [[True, False, False]]
