"""The authors' reference values (see fixtures/README.md), and their weights in our layout."""

from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from gmtr_jax.backbones.base import Compute
from gmtr_jax.backbones.querytrans import QueryTrans
from gmtr_jax.backbones.transformer import ViTSpec
from gmtr_jax.matching.affinity import GatedAffinity
from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.model import Matcher
from gmtr_jax.matching.spline import SplineRefinement
from gmtr_jax.matching.transformer import TransformerSolver

FIXTURES = Path(__file__).parent / "fixtures"
SPEC = ViTSpec(width=32, depth=3, heads=4)
TOLERANCE = 1e-4


def load(name):
    return dict(np.load(FIXTURES / f"{name}.npz"))


def under(arrays, prefix):
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def params(arrays, prefix="weight."):
    """Weights, or their gradients, as a `Matcher`'s parameter tree."""
    arrays, tree = under(arrays, prefix), {}
    for name, x in arrays.items():
        match name.split("."):
            case [("spline1" | "spline2") as layer, "kernels"]:
                stacked = np.concatenate([x, arrays[f"{layer}.root"][None]])
                tree["refinement", f"conv{layer[-1]}", "kernel"] = np.concatenate(stacked, 1)
            case [("spline1" | "spline2") as layer, "bias"]:
                tree["refinement", f"conv{layer[-1]}", "bias"] = x
            case [_, "root"]:
                pass
            case ["node_gate" | "edge_gate", _] as path:
                tree["affinity", *path] = x
            case ["solver", layer, "score", leaf]:
                tree["solver", f"score{layer[-1]}", leaf] = x
            case ["solver", layer, "edge", "kernel"]:
                tree["solver", layer, "edge"] = x.reshape(-1, 16)
            case path:
                tree[tuple(path)] = x
    return unflatten_dict(tree)


def small_gmtr(*, key_logits=True, centred=True, edge_on_key=True):
    backbone = QueryTrans(SPEC, Compute(attention="cpu"), scale_key_logits=key_logits, centre_filter=centred)
    return Matcher(SplineRefinement(224), GatedAffinity(), TransformerSolver(edge_on_key), backbone)


def unpadded_graph(points, edges):
    return Graph(points, np.ones(len(points), bool), edges, np.ones(len(edges), bool), 1.0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def assert_relatively_close(actual, expected, name=""):
    """Within the tolerance, relative to the largest entry."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max(), err_msg=name)


def assert_gradients_close(actual, expected):
    """Compares every leaf that `expected` has."""
    actual, expected = flatten_dict(actual, sep="/"), flatten_dict(expected, sep="/")
    assert expected
    for name, x in expected.items():
        if name.endswith("bias") and ("score" in name or "readout" in name):
            assert_close(actual[name], 0)  # Sinkhorn ignores a shift, so both sides hold only rounding error
        else:
            assert_relatively_close(actual[name], x, name)


def output_and_gradients(function, probe, *args):
    """`function(*args)`, and the gradient of `sum(output * probe)` for each argument."""

    def both(*args):
        output, pull_back = jax.vjp(function, *args)
        return output, pull_back(probe)

    return jax.jit(both)(*args)
