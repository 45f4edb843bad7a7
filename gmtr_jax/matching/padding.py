"""Graphs of any sizes as one padded batch, for users' own training loops."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from gmtr_jax.errors import InputError
from gmtr_jax.matching.graph import EDGES_PER_POINT, Graph, build_graph

Pairs = Sequence[Sequence[ArrayLike]]


def pad_pairs(
    features: Pairs | None = None,
    points: Pairs | None = None,
    edges: Pairs | None = None,
    *,
    max_nodes: int | None = None,
    max_edges: int | None = None,
) -> tuple[Any, Graph]:
    """The padded features [batch, 2, nodes, channels], or None, and the graphs of a batch of pairs.

    Each argument has two arrays for each pair: `features` [n, channels], `points` [n, 2], and undirected `edges`
    [m, 2] of node numbers. Without `edges`, the graph is the points' Delaunay triangulation. Fix `max_nodes`
    and `max_edges` to give every batch the same shapes. Features may be traced; points and edges may not.
    """
    nodes = points if features is None else features
    if nodes is None or (points is None and edges is None):
        raise InputError("Give points, or features and edges.")
    if not len(nodes):
        raise InputError("Give at least one pair of graphs.")
    if edges is None and max_edges is not None:
        raise InputError("max_edges is for given edges. The room for a triangulation follows from max_nodes.")
    for name, given in {"features": features, "points": points, "edges": edges}.items():
        if given is not None and (len(given) != len(nodes) or not all(map(_is_two_arrays, given))):
            raise InputError(f"{name} must have two arrays for each of the {len(nodes)} pairs.")
    counts = np.array([[np.shape(x)[0] for x in pair] for pair in nodes])
    length = int(counts.max()) if max_nodes is None else max_nodes
    if counts.max() > length:
        raise InputError(f"A graph has {counts.max()} nodes, and max_nodes is {length}.")

    mask = np.arange(length) < counts[..., None]
    places = np.zeros((*mask.shape, 2), np.float32)
    if points is not None:
        for pair, side in np.ndindex(counts.shape):
            own = np.asarray(points[pair][side], np.float32)
            if own.shape != (counts[pair, side], 2) or not np.isfinite(own).all():
                raise InputError(f"Pair {pair} needs a finite (x, y) for each of its {counts[pair, side]} nodes.")
            places[pair, side, : len(own)] = own
    if edges is None:
        graphs = build_graph(places, mask)
    else:
        graphs = Graph(places, mask, *_pad_edges(edges, counts, length, max_edges), np.ones(counts.shape, np.float32))
    return None if features is None else _pad_features(features, length), graphs


def _is_two_arrays(pair: Any) -> bool:
    return np.iterable(pair) and [np.iterable(side) for side in pair] == [True, True]


def _pad_features(features: Pairs, length: int) -> Any:
    flat: list[Any] = [x for pair in features for x in pair]
    if len({np.shape(x)[1:] for x in flat}) > 1 or np.ndim(flat[0]) != 2:
        raise InputError("features must all have shape [n, channels], with the same channels.")
    xp = jnp if any(isinstance(x, jax.Array) for x in flat) else np
    padded = xp.stack([xp.pad(xp.asarray(x, np.float32), [(0, length - len(x)), (0, 0)]) for x in flat])
    return padded.reshape(len(features), 2, *padded.shape[1:])


def _pad_edges(edges: Pairs, counts: np.ndarray, length: int, max_edges: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Both directions of each edge, once."""
    directed = {}
    for pair, side in np.ndindex(counts.shape):
        own, count = np.asarray(edges[pair][side]), int(counts[pair][side])
        if own.size and (own.shape[1:] != (2,) or not np.isin(own, np.arange(count)).all()):
            raise InputError(f"The edges of pair {pair} must have shape [m, 2], and be numbers below {count}.")
        own = own.reshape(-1, 2).astype(np.int32)
        directed[pair, side] = np.unique(np.concatenate([own, np.flip(own, 1)]), axis=0)
    most = max(map(len, directed.values()))
    room = max(most, EDGES_PER_POINT * length) if max_edges is None else 2 * max_edges
    if most > room:
        raise InputError(f"A graph has {(most + 1) // 2} edges, and max_edges is {max_edges}.")

    padded, mask = np.zeros((*counts.shape, room, 2), np.int32), np.zeros((*counts.shape, room), bool)
    for index, own in directed.items():
        padded[index][: len(own)], mask[index][: len(own)] = own, True
    return padded, mask
