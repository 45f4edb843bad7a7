"""The matcher: backbone, refinement, affinities and solver. GMTR is QueryTrans with the transformer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.matching.affinity import GatedAffinity, association_graph
from gmtr_jax.matching.graph import Graph
from gmtr_jax.matching.spline import SplineRefinement
from gmtr_jax.ops import log_sinkhorn


class Matcher(nn.Module):
    """Maps pairs of images with keypoints to the log-probability of every match. Padding gets -inf.

    Axis 1 of each input holds the pair's two images. That way they share every large product, and a
    batch that is split over devices keeps them together.
    """

    backbone: nn.Module
    solver: nn.Module
    image_size: int
    dtype: DTypeLike = jnp.float32  # of the spline products

    def __call__(self, images: UInt8[Array, "batch 2 h w 3"], graphs: Graph) -> Float[Array, "batch n n"]:
        batch, _, n = graphs.mask.shape
        flat = self.encode(
            images.reshape(2 * batch, *images.shape[2:]), graphs.points.reshape(2 * batch, n, 2)
        )
        return self.match(jax.tree.map(lambda x: x.reshape(batch, 2, *x.shape[1:]), flat), graphs)

    def encode(self, images: UInt8[Array, "batch h w 3"], points: Float[Array, "batch n 2"]) -> PointFeatures:
        """The part that does not depend on the pair, nor a point's feature on the other points."""
        return self.backbone(images, points)

    @nn.compact
    def match(self, features: PointFeatures, graphs: Graph) -> Float[Array, "batch n n"]:
        """The rest, from features and graphs with leading axes [batch, 2]."""
        if graphs.mask.size == 0:
            return jnp.zeros((len(graphs.mask), *graphs.mask.shape[-1:] * 2))
        local = SplineRefinement(self.image_size, self.dtype, name="refinement")(features.local, graphs)
        (a, graph_a), (b, graph_b) = (
            jax.tree.map(lambda x, side=side: x[:, side], (features._replace(local=local), graphs))
            for side in (0, 1)
        )
        affinities = GatedAffinity(name="affinity")(a, b, graph_a, graph_b)
        association = jax.vmap(association_graph)(affinities, graph_a, graph_b)
        solve = nn.vmap(
            type(self.solver).__call__, variable_axes={"params": None}, split_rngs={"params": False}
        )
        scores = solve(self.solver, association, graph_a.mask, graph_b.mask)
        return log_sinkhorn(scores, graph_a.mask, graph_b.mask)
