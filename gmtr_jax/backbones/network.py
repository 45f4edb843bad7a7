"""The backbones that know nothing of points, and how a matcher reads points from them."""

import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jaxtyping import Float, UInt8

from gmtr_jax.backbones.base import IMAGENET_MEAN, IMAGENET_STD, RGB, Compute, FeatureMaps, PointFeatures, normalise
from gmtr_jax.backbones.layers import Layers
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.ops import bilinear_sample, unit


@dataclasses.dataclass(frozen=True)
class Spec:
    """The pixel statistics of a network's weights. Subclasses add its architecture."""

    mean: RGB = dataclasses.field(default=IMAGENET_MEAN, kw_only=True)
    std: RGB = dataclasses.field(default=IMAGENET_STD, kw_only=True)


class Network(nn.Module):
    """Maps images to `FeatureMaps`. A subclass names its `Spec` and its body, which has PyTorch's names."""

    spec: Any
    compute: Compute = Compute()

    SPEC: ClassVar[type[Spec]]
    BODY: ClassVar[type[Layers]]
    UNUSED: ClassVar[str] = r"head\."  # published tensors that it has no use for
    BATCH_NORM: ClassVar[bool] = True

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch h w 3"], train: bool = False) -> FeatureMaps:
        body = self.BODY(self.compute, train, self.spec)  # type: ignore[call-arg]
        nn.share_scope(self, body)
        maps = body(normalise(images, self.spec.mean, self.spec.std))
        return jax.tree.map(lambda x: x.astype(jnp.float32), maps)

    @staticmethod
    def describe(weights: Pretrained) -> dict[str, Any]:
        """The fields of the spec that published weights settle."""
        raise NotImplementedError

    @nn.nowrap
    def convert(self, weights: Pretrained, image_size: int) -> dict[str, Any]:
        """This network's variables, each from the PyTorch tensor of the same name."""
        image = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.uint8)
        leaves = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
        variables = {}
        for path, wanted in flatten_dict(jax.eval_shape(self.init, jax.random.key(0), image)).items():
            _, *modules, leaf = path
            name = ".".join([*modules, leaves.get(leaf, leaf)])
            if leaf == "kernel":  # [out, in, ...] there, [..., in, out] here
                tensor = weights.take(name, wanted.shape[:-3:-1] + wanted.shape[:-2])
                variables[path] = np.moveaxis(tensor, (0, 1), (-1, -2))
            else:
                variables[path] = weights.take(name, wanted.shape)
        weights.finish(unused=rf"{self.UNUSED}|.*\.num_batches_tracked")
        return unflatten_dict(variables)


class Sampled(nn.Module):
    """Describes each point by samples of a network's two maps, whose cells have unit length."""

    network: Any  # a `Network`, or an adapted one
    earlier: bool = True  # without, only the last map

    def setup(self) -> None:
        nn.share_scope(self, self.network)

    @property
    def BATCH_NORM(self) -> bool:
        return self.network.BATCH_NORM

    def __call__(
        self, images: UInt8[Array, "batch h w 3"], points: Float[Array, "batch n 2"], train: bool = False
    ) -> PointFeatures:
        *maps, summary = self.network(images, train)
        samples = [bilinear_sample(unit(x), points, images.shape[2] / x.shape[2]) for x in maps[not self.earlier :]]
        return PointFeatures(jnp.concatenate(samples, -1), summary)
