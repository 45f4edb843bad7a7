"""GMTR as the paper writes it: one pair, float64, loops and the full matrix K. Shares no code with the library.

It takes the reference's weight names, and follows the paper where the authors' code does not: scaled key
logits, a filter on the cells that the key patch overlaps, and the edge term on the key.
"""

import itertools

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.spatial import Delaunay
from scipy.special import erf, logsumexp, softmax


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def standardise(x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def dense(w, name, x):
    return x @ w[f"{name}.kernel"] + w.get(f"{name}.bias", 0)


def sinkhorn(scores, tau=0.05, steps=20):
    rows, cols = scores.shape
    if rows > cols:
        return sinkhorn(scores.T, tau, steps).T
    z = np.concatenate([scores / tau, np.full((cols - rows, cols), -100.0)])
    for step in range(steps):
        z -= logsumexp(z, axis=1 - step % 2, keepdims=True)
    return np.exp(z[:rows])


def querytrans(w, image, points, heads=4, depth=3):
    size, side = len(w["backbone.patch.kernel"]), len(image)
    grid = side // size
    pixels = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

    def embed(patch):
        return np.tensordot(patch, w["backbone.patch.kernel"], 3) + w["backbone.patch.bias"]

    def norm(name, x):
        return standardise(x, 1e-6) * w[f"backbone.{name}.scale"] + w[f"backbone.{name}.bias"]

    cells = list(itertools.product(range(grid), repeat=2))
    tokens = [embed(pixels[r * size : (r + 1) * size, c * size : (c + 1) * size]) for r, c in cells]
    tokens = list(np.array([w["backbone.class_token"], *tokens]) + w["backbone.position"])
    sees = [list(range(1 + grid**2))] * len(tokens)
    padded = np.pad(pixels, [(size, size), (size, size), (0, 0)])
    for x, y in points:
        left, top = (int(np.clip(v, 0, side - 1)) + size - (size - 1) // 2 for v in (x, y))
        tokens.append(embed(padded[top : top + size, left : left + size]))
        # A cell overlaps the patch around the point when their centres are less than a patch apart.
        x, y = np.clip([x, y], size / 2, side - size / 2)
        overlaps = [max(abs((c + 0.5) * size - x), abs((r + 0.5) * size - y)) < size for r, c in cells]
        sees.append(1 + np.flatnonzero(overlaps))

    z = np.array(tokens)
    for block in (f"block{i + 1}" for i in range(depth)):
        qkv = dense(w, f"backbone.{block}.qkv", norm(f"{block}.norm1", z))
        q, k, v = qkv.reshape(len(z), 3, heads, -1).swapaxes(0, 1)
        attended = [
            np.einsum("sh,shd->hd", softmax((q[t] * k[seen]).sum(-1) / np.sqrt(q.shape[-1]), 0), v[seen]).ravel()
            for t, seen in enumerate(sees)
        ]
        z = z + dense(w, f"backbone.{block}.out", np.array(attended))
        hidden = dense(w, f"backbone.{block}.mlp1", norm(f"{block}.norm2", z))
        z = z + dense(w, f"backbone.{block}.mlp2", hidden * (1 + erf(hidden / np.sqrt(2))) / 2)

    z = norm("final_norm", z)
    maps, where = z[1 : 1 + grid**2].T.reshape(-1, grid, grid), points.T[::-1] / size - 0.5
    sampled = np.stack([map_coordinates(channel, where, order=1, mode="nearest") for channel in maps], 1)
    return np.concatenate([unit(z[1 + grid**2 :]), unit(sampled)], 1), z[0]


def spline_conv(w, name, x, points, edges, side):
    messages = [[] for _ in x]
    for s, t in edges:
        (ix, iy), (fx, fy) = np.divmod(4 * np.clip(0.5 + (points[s] - points[t]) / (2 * side), 0, 1), 1)
        matrix = sum(
            (fx if a else 1 - fx) * (fy if b else 1 - fy) * w[f"{name}.kernels"][int((ix + a) % 5 + (iy + b) % 5 * 5)]
            for a, b in itertools.product((0, 1), repeat=2)
        )
        messages[t].append(x[s] @ matrix)
    return np.array([np.max(received, 0) for received in messages]) + x @ w[f"{name}.root"] + w[f"{name}.bias"]


def refine(w, image, points):
    features, summary = querytrans(w, image, points)
    edges = sorted({pair for triangle in Delaunay(points).simplices for pair in itertools.permutations(triangle, 2)})
    hidden = np.maximum(spline_conv(w, "spline1", features, points, edges, len(image)), 0)
    return features + 0.1 * spline_conv(w, "spline2", hidden, points, edges, len(image)), summary, edges


def gmtr(w, image1, points1, image2, points2):
    """The matching probabilities, [n1, n2]."""
    (h1, g1, edges1), (h2, g2, edges2) = refine(w, image1, points1), refine(w, image2, points2)
    n1, n2 = len(h1), len(h2)
    node_gate, edge_gate = (np.tanh(dense(w, name, unit(np.r_[g1, g2]))) for name in ("node_gate", "edge_gate"))
    matrix = np.diag(np.logaddexp(0, (h1 * node_gate) @ h2.T).T.ravel() - 0.5)
    for (i, j), (a, b) in itertools.product(edges1, edges2):
        product = (h1[i] - h1[j]) * edge_gate @ (h2[a] - h2[b])
        matrix[a * n1 + i, b * n1 + j] = 0.5 * (np.logaddexp(0, product) - 0.5)

    z = np.diag(matrix)[:, None]
    for layer, heads in ("solver.layer1", 1), ("solver.layer2", 1), ("solver.layer3", 2):
        q, k, v = (dense(w, f"{layer}.{name}", z).reshape(-1, heads, 16) for name in ("query", "key", "value"))
        h = dense(w, f"{layer}.skip", z)
        for t in range(n1 * n2):
            if len(senders := np.flatnonzero(matrix[:, t] > 0)):
                e = matrix[senders, t, None, None] * w[f"{layer}.edge.kernel"].reshape(heads, 16)
                alpha = softmax((q[t] * (k[senders] + e)).sum(-1) / 4, 0)
                h[t] += (alpha[..., None] * (v[senders] + e)).sum(0).mean(0)
        h = h if heads == 2 else np.maximum(standardise(h, 1e-5), 0)
        z = np.c_[h, sinkhorn(dense(w, f"{layer}.score", h).reshape(n2, n1).T).T.ravel()]
    return sinkhorn(dense(w, "solver.readout", z).reshape(n2, n1).T)
