"""The array functions against plain NumPy, SciPy and finite differences."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from gmtr_jax import ops
from gmtr_jax.matching.losses import permutation_loss
from gmtr_jax.matching.normalise import log_sinkhorn
from gmtr_jax.ops.hough_conv import folded_form
from tests import dense_gmtr

BOTH_FORMS = pytest.mark.parametrize("hungarian", [ops.hungarian, jax.jit(ops.hungarian)], ids=["host", "device"])
LOWEST = float(np.finfo(np.float32).min)
STAND_INS = [-1e4, -1e9, -1e30, LOWEST]
SMALL = 5, 6  # for brute force and slow references; tests share shapes, and so compiled programs


@pytest.fixture(autouse=True)
def compiler():
    """These small programs take far longer to compile than to run, so LLVM's optimisations are skipped."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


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
    gradient = jax.grad(lambda x: (ops.sinkhorn(x, tau=0.5, steps=20) * probe).sum())(scores)
    ahead, behind = ((dense_gmtr.sinkhorn(scores + h * direction, 0.5) * probe).sum() for h in (1e-6, -1e-6))
    assert np.vdot(gradient, direction) == pytest.approx((ahead - behind) / 2e-6, rel=1e-4)


def test_confident_errors_have_the_same_gradient_however_the_matrix_is_padded():
    """Beyond 32 x 32, and on accelerators, the steps take another form."""
    scores, mask = np.random.default_rng(0).normal(size=(400, 40, 40)).astype(np.float32), np.arange(40) < 6

    def largest_gradient(n):
        masks, target = np.tile(mask[:n], (2, 400, 1)), np.eye(n, dtype=bool)
        slopes = jax.jit(jax.grad(lambda x: permutation_loss(log_sinkhorn(x, *masks), target, *masks)))
        return np.abs(slopes(scores[:, :n, :n])).max()

    assert largest_gradient(40) < 2 * largest_gradient(6)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e4, 1e20, 3e38, np.inf])
@pytest.mark.parametrize(("shape", "steps"), [(SMALL, 20), ((37, 41), 20), (SMALL, None)])
def test_sinkhorn_survives_extreme_scores_and_empty_masks(scale, shape, steps):
    scores, rows, cols = masked_problems(2, shape)
    scores = (np.sign(scores) if np.isinf(scale) else np.tanh(scores)) * np.float32(scale)
    rows[0], cols[1] = False, False
    probs, pull_back = jax.vjp(lambda x: ops.sinkhorn(x, rows, cols, steps=steps), scores)
    assert ((probs >= 0) & (probs <= 1 + 1e-6)).all()
    assert np.isfinite(pull_back(probs)[0]).all()


@pytest.mark.parametrize(("size", "steps"), [(5, 20), (37, 20), (100, None)])
def test_a_nan_score_leaves_the_masked_entries_zero(size, steps):
    mask = np.arange(size) < 3
    found = np.asarray(ops.sinkhorn(np.diag(np.full(size, np.nan)), mask, mask, steps=steps))
    assert np.isnan(found[:3, :3]).all() and not found[3:].any() and not found[:, 3:].any()


def hard_scores(n):
    rng, i = np.random.default_rng(6), np.arange(n)[:, None]
    noise = rng.normal(size=(n, n))
    return {
        "noise": noise,
        "heavy tails": noise / noise.T[::-1],
        "ties": noise.round(),
        "rank one": i * i.T / n**2,
        "rows plus columns": noise[0] + noise[:, :1],
        "blocks that nearly fit": 1.0 * ((i < n // 2) == (n // 2 - 1 > i.T)),
        "triangle": np.where(i <= i.T, noise, -np.inf),
        "chain": np.where((i == i.T) | (i == i.T + 1), i - i.T, -np.inf),
        "too few allowed": np.where(noise > 2, noise, -np.inf),
    }


@pytest.mark.parametrize("kind", hard_scores(4))
def test_sinkhorn_converges_at_any_scale(kind):
    scores, index = hard_scores(100)[kind], np.arange(100)
    scales = [(scale, 0.05) for scale in (1e-3, 0.3, 1, 10, 1e4, 1e30)] + [(1, 1e-30), (1e9, 1e7)]
    for (scale, tau), (height, width) in itertools.product(scales, [(100, 100), (99, 100), (100, 60)]):
        probs = np.float64(ops.sinkhorn(scale * scores, index < height, index < width, tau=tau))[:height, :width]
        probs = probs if height <= width else probs.T
        np.testing.assert_allclose(probs.sum(1), 1, atol=1e-4)
        assert probs.sum(0).max() < 1 + 1e-4


def test_sinkhorn_finds_a_planted_optimum_behind_large_offsets():
    """Any matrix with the right sums is the optimum of its own logarithm, plus constants for its rows and columns."""
    rng, mask = np.random.default_rng(7), np.ones(100, bool)
    probs = sum(weight * np.eye(100)[rng.permutation(100)] for weight in (0.9, 0.09, 0.009, 0.001))
    for stand_in in [*STAND_INS, -np.inf]:
        scores = np.log(probs, where=probs > 0, out=np.full_like(probs, stand_in))
        scores += rng.uniform(-200, 200, 100) + rng.uniform(-200, 200, (100, 1))
        np.testing.assert_allclose(ops.sinkhorn(scores, mask, mask, tau=1.0), probs, atol=1e-4)


def limit(scores, rows, cols, tau):
    """Thousands of plain steps in float64, on a batch whose temperature is high enough for them."""
    found = np.zeros(scores.shape)
    for score, row, col, out in zip(scores, rows, cols, found, strict=True):
        if row.any() and col.any():
            block, size = np.ix_(row, col), max(row.sum(), col.sum())
            matrix = np.ones((size, size))
            matrix[: row.sum(), : col.sum()] = np.exp(np.float64(score[block]) / tau)
            factors = np.ones(size)
            for _ in range(2000):
                factors = 1 / (1 / (matrix @ factors) @ matrix)
            out[block] = (matrix * factors / (matrix @ factors)[:, None])[: row.sum(), : col.sum()]
    return found


@pytest.mark.parametrize("stand_in", [0, *STAND_INS])
def test_sinkhorn_keeps_small_scores_beside_huge_ones_that_cannot_be_avoided(stand_in):
    scores, rows, cols = masked_problems(8, SMALL)
    rows[:, :2] = cols[:, :2] = True
    given, same = scores.copy(), scores.copy()
    # On the shorter side, a point that is forbidden every match is as one that does not mind.
    wide = rows.sum(1) <= cols.sum(1)
    given[wide, 1] = given[~wide, :, 1] = stand_in
    same[wide, 1] = same[~wide, :, 1] = 0
    expected = limit(same, rows, cols, 0.7)
    np.testing.assert_allclose(ops.sinkhorn(given, rows, cols, tau=0.7), expected, atol=1e-4)

    if stand_in:  # and a forced match takes its two points out
        given[:, 0, 0], rest = -stand_in, (rows & (np.arange(5) > 0), cols & (np.arange(6) > 0))
        given[wide, 1, 0] = given[~wide, 0, 1] = stand_in
        expected = limit(same, *rest, 0.7)
        expected[:, 0, 0] = 1
        np.testing.assert_allclose(ops.sinkhorn(given, rows, cols, tau=0.7), expected, atol=1e-4)


@pytest.mark.parametrize("log", [False, True])
def test_the_converged_gradient_matches_finite_differences(log):
    scores, cols, rows = masked_problems(9, SMALL, count=12)
    scores, rng = np.float64(scores.mT), np.random.default_rng(9)
    scores[:, 0, 0] = np.where((rows.sum(1) > 2) & (cols.sum(1) > 2), -1e9, 0)
    probe, direction = rng.normal(size=(2, *scores.shape))
    used = rows[:, :, None] & cols[:, None] & (scores > -1e9)

    def ours(x, row, col, tau, weights, used):
        return (jnp.where(used, (ops.log_sinkhorn if log else ops.sinkhorn)(x, row, col, tau=tau), 0) * weights).sum()

    def slope(d_scores, d_tau):
        ahead, behind = (limit(scores + h * d_scores, rows, cols, 0.7 + h * d_tau) for h in (1e-5, -1e-5))
        if log:
            ahead, behind = (np.log(np.where(used, x, 1)) for x in (ahead, behind))
        return ((ahead - behind) * probe).sum((1, 2)) / 2e-5

    gradients = jax.jit(jax.vmap(jax.grad(ours, (0, 3)), (0, 0, 0, None, 0, 0)))
    by_scores, by_tau = gradients(scores, rows, cols, 0.7, probe, used)
    np.testing.assert_allclose((by_scores * direction).sum((1, 2)), slope(direction, 0), atol=1e-3)
    np.testing.assert_allclose(by_tau, slope(0, 1), atol=1e-3)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_the_converged_log_likelihood_has_the_textbook_gradient_even_when_confidently_wrong(scale):
    """The potentials of a full assignment sum to the dual objective, whose slope is the probabilities."""
    scores, mask = np.float32(scale * hard_scores(100)["noise"]), np.ones(100, bool)
    log_probs, pull_back = jax.vjp(lambda x: ops.log_sinkhorn(x, mask, mask, tau=0.05), scores)
    target = np.eye(100, dtype=np.float32)
    np.testing.assert_allclose(0.05 * pull_back(target)[0], target - np.exp(log_probs), atol=1e-3)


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


def assert_best_by_brute_force(scores, rows, cols, found):
    """Fractions, because a sum in float64 would lose the small scores too."""
    for score, row, col, partners in zip(scores, rows, cols, np.asarray(found), strict=True):
        exact = np.array([[Fraction(x) for x in line] for line in score.tolist()])
        block = exact[np.ix_(row, col)]
        block = block if row.sum() <= col.sum() else block.T
        choices = itertools.permutations(range(block.shape[1]), len(block))
        (matched,) = np.nonzero(partners >= 0)
        assert len(matched) == len({*partners[matched]}) == len(block)
        assert row[matched].all() and col[partners[matched]].all()
        assert exact[matched, partners[matched]].sum() == max(sum(block[range(len(block)), p]) for p in choices)


@BOTH_FORMS
@pytest.mark.parametrize("share", [0.3, 0.8])
@pytest.mark.parametrize(
    "huge",
    [*([x] for x in STAND_INS), STAND_INS, [1e9, 1e30, -LOWEST], [-1e30, 1e30, -2e30, LOWEST, 1e9], [-1e9, -1e9 - 64]],
    ids=str,
)
def test_hungarian_keeps_small_scores_beside_huge_ones(hungarian, huge, share):
    scores, rows, cols = masked_problems(10, SMALL)
    rng = np.random.default_rng(10)
    scores *= rng.choice([1, 1e-6], (40, 1, 1))
    scores = np.float32(np.where(rng.random(scores.shape) < share, rng.choice(huge, scores.shape), scores))
    assert_best_by_brute_force(scores, rows, cols, hungarian(scores, rows, cols))


@BOTH_FORMS
def test_hungarian_tells_apart_integers_that_float32_does_not(hungarian):
    _, rows, cols = masked_problems(11, SMALL)
    rng, size = np.random.default_rng(11), (40, *SMALL)
    scores = np.int32(rng.choice([-(2**31), 0, 2**30, 2**31 - 9], size) + rng.integers(0, 9, size))
    assert_best_by_brute_force(scores, rows, cols, hungarian(scores, rows, cols))


@BOTH_FORMS
@pytest.mark.parametrize("stand_in", [*STAND_INS, -np.inf])
def test_hungarian_agrees_with_scipy_given_a_mild_stand_in(hungarian, stand_in):
    scores, rows, cols = masked_problems(12, (29, 17))
    forbidden = np.random.default_rng(13).random(scores.shape) < np.linspace(0.1, 0.97, 40)[:, None, None]
    found = np.asarray(hungarian(np.where(forbidden, np.float32(stand_in), scores), rows, cols))
    for mild, row, col, partners in zip(np.where(forbidden, -1e3, np.float64(scores)), rows, cols, found, strict=True):
        block = mild[np.ix_(row, col)]
        best = block[linear_sum_assignment(block, maximize=True)].sum()
        assert mild[partners >= 0, partners[partners >= 0]].sum() == pytest.approx(best, abs=1e-9)


def test_hungarian_and_sinkhorn_export_with_a_symbolic_batch():
    def both(scores):
        return ops.hungarian(scores), ops.sinkhorn(scores)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 3"), np.float32)
    exported = jax.export.export(jax.jit(both), platforms=["cpu", "cuda", "tpu"])(shape)
    scores = [[[0, LOWEST, 9], [9, 0, 0], [0, 9, 0]], [[300, 200, 100], [290, 100, 0], [280, 0, 50]]]
    partners, probs = exported.call(np.float32(scores))
    assert partners.tolist() == [[2, 0, 1], [1, 0, 2]]
    np.testing.assert_allclose(probs, np.eye(3)[partners], atol=1e-4)


@pytest.mark.parametrize(("dtype", "precision"), [(jnp.float32, "HIGHEST"), (jnp.bfloat16, "DEFAULT")])
def test_the_folded_convolution_and_its_gradients_keep_the_precision_of_their_operands(dtype, precision):
    operands = [jax.ShapeDtypeStruct((size,) * 4, dtype) for size in (4, 3)]
    program = jax.jit(jax.value_and_grad(lambda x, kernel: folded_form(x, kernel).sum(), (0, 1))).trace(*operands)
    for platform in "cuda", "tpu":
        lines = program.lower(lowering_platforms=(platform,)).as_text().splitlines()
        found = [line.count(f"precision {precision}") for line in lines if "stablehlo.convolution" in line]
        assert found == [2, 2, 2]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="row_mask has shape"):
        ops.sinkhorn(np.zeros((3, 4)), np.ones(4, bool))
    with pytest.raises(ValueError, match="tau"):
        ops.sinkhorn(np.zeros((3, 4)), tau=0)
    with pytest.raises(ValueError, match="rows, columns"):
        ops.hungarian(np.zeros(3))
