import itertools

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gmtr_jax.matching.graph import build_graph, delaunay_edges


def links(points):
    return {(int(s), int(t)) for s, t in delaunay_edges(np.asarray(points, float)) if s < t}


def test_edges_are_the_sides_of_triangles_with_empty_circumcircles():
    points, expected = np.random.default_rng(0).uniform(0, 224, (12, 2)), set()
    for triangle in itertools.combinations(range(12), 3):
        a, b, c = points[list(triangle)]
        centre = np.linalg.solve(2 * np.array([b - a, c - a]), [b @ b - a @ a, c @ c - a @ a])
        if np.linalg.norm(points - centre, axis=1).min() > np.linalg.norm(a - centre) - 1e-9:
            expected |= set(itertools.combinations(triangle, 2))
    assert links(points) == expected


def test_degenerate_points():
    assert links(np.zeros((0, 2))) == links([[1, 1]]) == set()
    assert links([[1, 1], [1, 1]]) == {(0, 1)}
    assert links([[2, 4], [0, 0], [3, 6], [1, 2]]) == {(1, 3), (0, 3), (0, 2)}
    assert (1, 4) in links([[0, 0], [9, 0], [0, 9], [7, 8], [9, 0]])


@pytest.mark.parametrize("kind", ["lattice", "line", "nearly a line", "circle", "far apart"])
def test_any_graph_is_connected_symmetric_and_small(kind):
    rng = np.random.default_rng(1)
    for n in rng.integers(2, 30, 60):
        t = rng.integers(0, 12, n)
        points = {
            "lattice": rng.integers(0, 4, (n, 2)),
            "line": np.outer(t, rng.normal(size=2)),
            "nearly a line": np.outer(t, [1, 0]) + rng.normal(size=(n, 2)) * 10.0 ** rng.integers(-16, -5),
            "circle": np.stack([np.cos(t * np.pi / 6), np.sin(t * np.pi / 6)], 1),
            "far apart": rng.normal(size=(n, 2)) * 10.0 ** rng.integers(-6, 9, (n, 1)),
        }[kind]
        graph = build_graph(points, np.ones(n, bool))
        edges = graph.edges[graph.edge_mask]
        adjacency = coo_array((np.ones(len(edges)), edges.T), (n, n)).toarray()
        assert connected_components(adjacency)[0] == 1
        assert (adjacency == adjacency.T).all() and adjacency.max() == 1 and not adjacency.trace()


def test_the_graph_does_not_depend_on_the_order_of_the_points():
    points = np.array(list(itertools.product(range(4), repeat=2)))
    order = np.random.default_rng(2).permutation(16)
    assert {tuple(sorted(order[[s, t]].tolist())) for s, t in links(points[order])} == links(points)
