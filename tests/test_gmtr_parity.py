"""Every part of GMTR, as released, against the outputs and gradients of the authors' code."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

from gmtr_jax import ops
from gmtr_jax.backbones.base import PointFeatures, normalise
from gmtr_jax.backbones.network import Sampled
from gmtr_jax.backbones.querytrans import QueryTrans, filter_cells, key_patches
from gmtr_jax.backbones.vit import ViT
from gmtr_jax.matching.affinity import GatedAffinity, association_graph
from gmtr_jax.matching.graph import build_graph, delaunay_edges
from gmtr_jax.matching.losses import hamming_loss, permutation_loss
from gmtr_jax.matching.solver import GNNSolver
from gmtr_jax.matching.spline import SplineRefinement, spline_basis
from gmtr_jax.matching.transformer import TransformerSolver
from tests.reference import (
    SPEC,
    assert_close,
    assert_gradients_close,
    assert_relatively_close,
    load,
    output_and_gradients,
    params,
    small_gmtr,
    under,
    unpadded_graph,
)


def prefix_mask(counts, length):
    return np.arange(length) < np.asarray(counts)[:, None]


def row_major(n1, n2):
    """The reference numbers the matches column by column; we do so row by row."""
    return np.arange(n1 * n2).reshape(n2, n1).T.ravel()


def dense_basis(graph):
    basis = spline_basis(graph, 224)
    return (np.eye(25)[basis.knots] * basis.weights[..., None]).sum(1)


def test_key_patches_and_filter():
    ref = load("gmtr/querytrans")
    pixels = normalise(jnp.asarray(ref["image"]), SPEC.mean, SPEC.std)
    assert_close(key_patches(pixels, ref["points"], 16)[0], ref["key_patches"])
    valid = prefix_mask(ref["counts"], 12)
    expected = (ref["filter_cells"][..., None] == np.arange(196)).any(-2)
    np.testing.assert_array_equal(filter_cells(ref["points"], (14, 14), 16, False)[valid], expected[valid])


def test_querytrans():
    ref = load("gmtr/querytrans")
    model = QueryTrans(SPEC, scale_key_logits=False, centre_filter=False)
    valid = prefix_mask(ref["counts"], 12)[..., None]

    def outputs(weights):
        *_, penultimate, last = model.apply({"params": weights}, ref["image"], ref["points"], method="taps")
        found = {"global": last.summary}
        for name, tap in {"penultimate": penultimate, "last": last}.items():
            found[f"key_{name}"], found[f"grid_{name}"] = tap.keys * valid, tap.grid
            found[f"bilinear_{name}"] = ops.bilinear_sample(tap.grid, ref["points"], 16) * valid
        return found

    weights = params(ref)["backbone"]
    probe = {name: np.zeros_like(ref[name]) for name in jax.eval_shape(outputs, weights)}
    probe |= {"key_last": ref["probe_key"], "bilinear_last": ref["probe_bilinear"], "global": ref["probe_global"]}
    found, (gradients,) = output_and_gradients(outputs, probe, weights)
    for name, x in found.items():
        assert_close(x, ref[name])
    assert_gradients_close(gradients, params(ref, "grad.")["backbone"])


def test_plain_vit():
    ref = load("gmtr/querytrans")
    found = jax.jit(Sampled(ViT(SPEC)).apply)({"params": params(ref)["backbone"]}, ref["image"], ref["points"])
    expected = np.concatenate([ref["plain_penultimate"], ref["plain_last"]], -1)
    assert_close(found.local * prefix_mask(ref["counts"], 12)[..., None], expected)


@pytest.mark.parametrize("case", ["grid14", "grid32"])
def test_bilinear_sample(case):
    ref = under(load("gmtr/feature_align"), f"{case}.")
    stride = float(ref["image_size"].flat[0]) / len(ref["map"])
    output, (gradient,) = output_and_gradients(
        lambda x: ops.bilinear_sample(x, ref["points"], stride), ref["probe"], ref["map"]
    )
    assert_close(output, ref["output"])
    assert_relatively_close(gradient, ref["grad_map"])


@pytest.mark.parametrize("case", ["general", "triangle", "outside"])
def test_graph(case):
    ref = under(load("gmtr/graph"), f"{case}.")
    np.testing.assert_array_equal(delaunay_edges(ref["points"]), ref["edges"])
    # B-splines of degree 1 reproduce their argument, which recovers the pseudo-coordinates.
    knots = np.stack(np.meshgrid(*[np.linspace(0, 1, 5)] * 2), -1).reshape(25, 2)
    assert_close(dense_basis(unpadded_graph(ref["points"], ref["edges"])) @ knots, ref["pseudo"])


def test_spline_refinement():
    ref = load("gmtr/spline_conv")
    graph = unpadded_graph(ref["points"], ref["edges"])
    basis = (np.eye(25)[ref["basis_index"]] * ref["basis_weight"][..., None]).sum(1)
    assert_close(dense_basis(graph), basis)

    def refine(weights, x):
        return SplineRefinement(224).apply({"params": weights}, x, graph)

    output, gradients = output_and_gradients(refine, ref["probe"], params(ref)["refinement"], ref["input"])
    assert_close(output, ref["output"])
    assert_gradients_close(gradients[0], params(ref, "grad.")["refinement"])
    assert_relatively_close(gradients[1], ref["grad_input"])


def test_affinity_matrix():
    ref = load("gmtr/affinity")
    graphs = [unpadded_graph(np.zeros((n, 2)), ref[f"edges{i}"]) for i, n in [(1, 5), (2, 6)]]
    order = np.ix_(*[row_major(5, 6)] * 2)

    def matrix(features1, global1, features2, global2):
        a, b = PointFeatures(features1, global1), PointFeatures(features2, global2)
        graph = association_graph(GatedAffinity().apply({"params": params(ref)["affinity"]}, a, b, *graphs), *graphs)
        return jnp.zeros((30, 30)).at[graph.senders, graph.receivers].add(graph.edges)

    names = ["features1", "global1", "features2", "global2"]
    output, gradients = output_and_gradients(matrix, ref["probe"][order], *(ref[name] for name in names))
    assert_close(output, ref["affinity_matrix"][order])
    for name, gradient in zip(names, gradients, strict=True):
        assert_relatively_close(gradient, ref[f"grad_{name}"])


@pytest.mark.parametrize("case", ["square", "wide", "tall", "odd_steps", "sharp", "padded"])
def test_sinkhorn_and_hungarian(case):
    ref = under(load("gmtr/sinkhorn"), f"{case}.")
    _, n1, n2 = ref["scores"].shape
    masks = prefix_mask(ref["rows"], n1), prefix_mask(ref["columns"], n2)
    output, (gradient,) = output_and_gradients(
        lambda x: ops.sinkhorn(x, *masks, tau=float(ref["tau"]), steps=int(ref["steps"])), ref["probe"], ref["scores"]
    )
    assert_close(output, ref["output"])
    assert_relatively_close(gradient, ref["grad_scores"])
    for solve in ops.hungarian, jax.jit(ops.hungarian):
        np.testing.assert_array_equal(solve(ref["output"], *masks)[..., None] == np.arange(n2), ref["assignment"])


def solve_dense(solver, weights, matrix, n1, n2):
    senders, receivers = np.indices(matrix.shape).reshape(2, -1)
    sizes = np.array([len(matrix)]), np.array([matrix.size])
    graph = jraph.GraphsTuple(jnp.diag(matrix)[:, None], matrix.ravel(), receivers, senders, None, *sizes)
    return solver.apply({"params": weights}, graph, np.ones(n1, bool), np.ones(n2, bool), method="scores")


@pytest.mark.parametrize("case", ["square", "wide", "small"])
def test_transformer_solver(case):
    arrays = load("gmtr/transformer_solver")
    ref, weights = under(arrays, f"{case}."), params(arrays)["solver"]
    order = np.ix_(*[row_major(*ref["sizes"])] * 2)

    def solve(weights, matrix):
        released, paper = (
            solve_dense(TransformerSolver(flag), weights, matrix, *ref["sizes"]) for flag in (False, True)
        )
        return {
            "scores": released,
            "output": ops.sinkhorn(released, steps=20),
            "scores_edge_on_key": jax.lax.stop_gradient(paper),
            "output_edge_on_key": jax.lax.stop_gradient(ops.sinkhorn(paper, steps=20)),
        }

    probe = dict.fromkeys(["scores", "scores_edge_on_key", "output_edge_on_key"], 0 * ref["probe"])
    found, gradients = output_and_gradients(
        solve, probe | {"output": ref["probe"]}, weights, ref["affinity_matrix"][order]
    )
    for name, x in found.items():
        assert_close(x, ref[name])
    assert_relatively_close(gradients[1], ref["grad_affinity_matrix"][order])
    if case == "square":
        assert_gradients_close(gradients[0], params(ref, "grad.")["solver"])


@pytest.mark.parametrize("case", ["square", "wide", "small"])
def test_gnn_solver(case):
    arrays = load("gmtr/gnn_solver")
    ref = under(arrays, f"{case}.")
    order = np.ix_(*[row_major(*ref["sizes"])] * 2)

    def solve(weights, matrix):
        return ops.sinkhorn(solve_dense(GNNSolver(), weights, matrix, *ref["sizes"]), steps=20)

    found, gradients = output_and_gradients(
        solve, ref["probe"], params(arrays)["solver"], ref["affinity_matrix"][order]
    )
    assert_close(found, ref["output"])
    assert_relatively_close(gradients[1].T, ref["grad_affinity_matrix"][order])  # there a row is a receiver
    if case == "square":
        assert_gradients_close(gradients[0], params(ref, "grad.")["solver"])


def test_hamming_loss():
    ref = load("gmtr/losses")
    value, gradient = jax.value_and_grad(hamming_loss)(ref["assignment"].astype(float), ref["target"] > 0)
    assert_close(value, ref["hamming.loss"])
    assert_close(gradient, ref["hamming.grad_assignment"])


@pytest.mark.parametrize("name", ["permutation", "entropy_permutation"])
def test_losses(name):
    ref = load("gmtr/losses")
    mask, weight = prefix_mask(ref["counts"], 6), ref["entropy_weight"] if "entropy" in name else 0
    valid = mask[:, :, None] & mask[:, None]

    def loss(probs):
        log_probs = jnp.where(valid, jnp.log(jnp.where(valid, probs, 1)), -jnp.inf)
        return permutation_loss(log_probs, ref["target"] > 0, mask, mask, weight)

    value, gradient = jax.value_and_grad(loss)(ref["prediction"])
    assert_close(value, ref[f"{name}.loss"])
    assert_relatively_close(gradient, ref[f"{name}.grad_prediction"])


def test_saturated_loss():
    ref, mask = under(load("gmtr/losses"), "saturated."), np.ones((1, 2), bool)
    value, gradient = jax.value_and_grad(permutation_loss)(jnp.log(ref["prediction"]), ref["target"] > 0, mask, mask)
    assert_close(value, ref["loss"])
    assert np.isfinite(gradient).all()


def test_end_to_end():
    ref = load("gmtr/gmtr_end_to_end")
    images = np.stack([ref["image1"], ref["image2"]])[None]
    graphs = build_graph(np.stack([ref["points1"], ref["points2"]])[None], np.ones((1, 2, 8), bool))
    model = small_gmtr(key_logits=False, centred=False, edge_on_key=False)

    def loss(weights):
        log_probs = model.apply({"params": weights}, images, graphs).solution.log_probs
        return permutation_loss(log_probs, ref["target"][None] > 0, *graphs.mask.swapaxes(0, 1)), jnp.exp(log_probs[0])

    (value, probs), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(params(ref))
    assert_close(probs, ref["output"])
    assert_close(value, ref["loss"])
    np.testing.assert_array_equal(ops.hungarian(probs), ref["assignment"].argmax(1))
    assert_gradients_close(gradients, params(ref, "grad."))

    on_key = jax.jit(small_gmtr(key_logits=False, centred=False).apply)({"params": params(ref)}, images, graphs)
    assert_close(jnp.exp(on_key.solution.log_probs[0]), ref["output_edge_on_key"])
