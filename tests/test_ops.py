"""Sinkhorn and the assignment against plain NumPy, SciPy and finite differences."""

import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from gmtr_jax import ops
from gmtr_jax.matching.losses import permutation_loss
from tests import dense_gmtr

BOTH_FORMS = pytest.mark.parametrize("hungarian", [ops.hungarian, jax.jit(ops.hungarian)], ids=["host", "device"])


def masked_problems(seed, shape, count=40):
    rng = np.random.default_rng(seed)
    masks = (rng.random((count, size)) < rng.uniform(0, 1.3, (count, 1)) for size in shape)
    return rng.normal(size=(count, *shape)).astype(np.float32), *masks


@pytest.mark.parametrize(("shape", "steps"), [((17, 29), 20), ((29, 17), 7), ((6, 6), 1), ((37, 41), 20)])
def test_sinkhorn_is_the_plain_algorithm_on_the_valid_entries(shape, steps):
    scores, rows, cols = masked_problems(0, shape)
    valid = rows[:, :, None] & cols[:, None]
    found = np.asarray(ops.sinkhorn(np.where(valid, scores, np.nan), rows, cols, tau=0.3, steps=steps))
    assert not found[~valid].any()
    for i in np.flatnonzero(valid.any((1, 2))):
        block = np.ix_(rows[i], cols[i])
        np.testing.assert_allclose(found[i][block], dense_gmtr.sinkhorn(scores[i][block], 0.3, steps), atol=1e-5)


@pytest.mark.parametrize("steps", [3, 4, 11, 101])
def test_sinkhorn_revives_entries_far_below_float32(steps):
    """All rows want one column, so every other step lifts the rest of the matrix several hundredfold."""
    scores = -np.random.default_rng(0).uniform(0, 400, (2, 300, 300)).astype(np.float32) - 150
    scores[0, :, 0] = scores[0, 0] = scores[1, :, :2] = scores[1, :2] = 0
    for score, found in zip(scores, ops.sinkhorn(scores, tau=1.0, steps=steps), strict=True):
        np.testing.assert_allclose(found, dense_gmtr.sinkhorn(np.float64(score), 1.0, steps), atol=1e-4)


@pytest.mark.parametrize("shape", [(7, 4), (41, 37)])
def test_sinkhorn_gradient_matches_finite_differences(shape):
    scores, probe, direction = np.random.default_rng(1).normal(size=(3, *shape))
    gradient = jax.grad(lambda x: (ops.sinkhorn(x, tau=0.5) * probe).sum())(scores)
    ahead, behind = ((dense_gmtr.sinkhorn(scores + h * direction, 0.5) * probe).sum() for h in (1e-6, -1e-6))
    assert np.vdot(gradient, direction) == pytest.approx((ahead - behind) / 2e-6, rel=1e-4)


def test_confident_errors_have_the_same_gradient_however_the_matrix_is_padded():
    """Beyond 32 x 32, and on accelerators, the steps take another form."""
    scores, mask = np.random.default_rng(0).normal(size=(400, 40, 40)).astype(np.float32), np.arange(40) < 6

    def largest_gradient(n):
        masks, target = np.tile(mask[:n], (2, 400, 1)), np.eye(n, dtype=bool)
        slopes = jax.jit(jax.grad(lambda x: permutation_loss(ops.log_sinkhorn(x, *masks), target, *masks)))
        return np.abs(slopes(scores[:, :n, :n])).max()

    assert largest_gradient(40) < 2 * largest_gradient(6)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e4, 1e20, 3e38, np.inf])
@pytest.mark.parametrize("shape", [(5, 7), (37, 41)])
def test_sinkhorn_survives_extreme_scores_and_empty_masks(scale, shape):
    scores, rows, cols = masked_problems(2, shape)
    scores = (np.sign(scores) if np.isinf(scale) else np.tanh(scores)) * np.float32(scale)
    rows[0], cols[1] = False, False
    probs, pull_back = jax.vjp(lambda x: ops.sinkhorn(x, rows, cols), scores)
    assert ((probs >= 0) & (probs <= 1 + 1e-6)).all()
    assert np.isfinite(pull_back(probs)[0]).all()


@pytest.mark.parametrize("size", [5, 37])
def test_a_nan_score_leaves_the_masked_entries_zero(size):
    mask = np.arange(size) < 3
    found = np.asarray(ops.sinkhorn(np.diag(np.full(size, np.nan)), mask, mask))
    assert np.isnan(found[:3, :3]).all() and not found[3:].any() and not found[:, 3:].any()


def test_ops_take_batch_axes_shared_masks_lists_and_vmap():
    scores = np.random.default_rng(3).normal(size=(2, 3, 4, 5))
    rows = [True, False, True, True]
    for op in ops.sinkhorn, ops.hungarian:
        mapped = jax.vmap(jax.vmap(lambda x, op=op: op(x, rows)))(scores)
        np.testing.assert_allclose(op(scores.tolist(), rows), mapped, atol=1e-5)
        assert op(np.zeros((0, 3))).size == 0
    assert ops.hungarian(np.zeros((2, 0))).tolist() == [-1, -1]


@BOTH_FORMS
@pytest.mark.parametrize("shape", [(17, 29), (29, 17), (8, 8)])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-20, 0), (1e30, 0), (1, -1000)])
def test_hungarian_finds_scipys_optimum(hungarian, shape, scale, shift):
    scores, rows, cols = masked_problems(4, shape)
    scores = scores * np.float32(scale) + np.float32(shift)
    found = np.asarray(hungarian(np.where(rows[:, :, None] & cols[:, None], scores, np.nan), rows, cols))
    for score, row, col, partners in zip(scores, rows, cols, found, strict=True):
        expected = np.full(len(row), -1)
        i, j = linear_sum_assignment(score[np.ix_(row, col)], maximize=True)
        expected[np.flatnonzero(row)[i]] = np.flatnonzero(col)[j]
        np.testing.assert_array_equal(partners, expected)


@BOTH_FORMS
def test_hungarian_avoids_forbidden_entries_as_brute_force_does(hungarian):
    rng = np.random.default_rng(5)
    scores = np.where(rng.random((30, 4, 4)) < 0.4, -np.inf, rng.normal(size=(30, 4, 4))).astype(np.float32)
    for score, partners in zip(scores, np.asarray(hungarian(scores)), strict=True):
        assert sorted(partners) == [0, 1, 2, 3]
        best = max(score[range(4), p].sum() for p in itertools.permutations(range(4)))
        assert score[range(4), partners].sum() == pytest.approx(best)
    assert sorted(np.asarray(hungarian(np.full((3, 3), np.nan)))) == [0, 1, 2]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="row_mask has shape"):
        ops.sinkhorn(np.zeros((3, 4)), np.ones(4, bool))
    with pytest.raises(ValueError, match="tau"):
        ops.sinkhorn(np.zeros((3, 4)), tau=0)
    with pytest.raises(ValueError, match="rows, columns"):
        ops.hungarian(np.zeros(3))
