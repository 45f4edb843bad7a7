"""Your own backbone and solver under the library's trainer. This file is a config as well as a program:

python examples/own_modules.py
gmtr train --config=examples/own_modules.py
"""

import flax.linen
import jax
from ml_collections import ConfigDict

import gmtr_jax
from gmtr_jax import nn, ops


class SmallConvNet(flax.linen.Module):
    """A backbone maps uint8 images [batch, height, width, 3] to a map of features, and says its stride."""

    @flax.linen.compact
    def __call__(self, images: jax.Array, train: bool) -> nn.FeatureMap:
        x = images / 127.5 - 1
        for width in 16, 32:
            x = flax.linen.gelu(flax.linen.Conv(width, (3, 3), strides=2)(x))
        return nn.FeatureMap(flax.linen.Conv(32, (3, 3))(x), stride=4)


class TemperedSinkhorn(flax.linen.Module):
    """A solver maps one pair's affinities to the log-probability of each match."""

    @flax.linen.compact
    def __call__(self, affinities: nn.Affinities, graph_a: nn.Graph, graph_b: nn.Graph) -> nn.Solution:
        sharpness = self.param("sharpness", flax.linen.initializers.ones, ())
        return nn.Solution(ops.log_sinkhorn(sharpness * affinities.nodes, graph_a.mask, graph_b.mask, steps=20))


def get_config() -> ConfigDict:
    config = gmtr_jax.config.matching("generated")
    config.data.images = 256
    config.model.image_size = 32
    config.model.backbone.update(module=SmallConvNet(), weights="")
    config.model.solver = TemperedSinkhorn()
    config.train.update(steps=100, rate=5e-3, backbone_rate=5e-3)
    return config


def main() -> float:
    run = gmtr_jax.train(get_config(), "runs/own_modules")
    # An export holds no code, so whoever loads it supplies the modules.
    model = gmtr_jax.load(run.workdir, backbone=SmallConvNet(), solver=TemperedSinkhorn())
    assert run.results is not None
    print(f"{model} has an accuracy of {run.results['value']:.1f}%")
    return run.results["value"]


if __name__ == "__main__":
    main()
