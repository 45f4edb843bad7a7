"""CHMNet behind its backbone against the authors' code, through both forms of the convolution."""

import importlib

import flax.linen as nn
import jax
import numpy as np
import pytest

from gmtr_jax.backbones.base import FeatureMap, FeatureMaps
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.hough import kernels
from gmtr_jax.hough.correlation import correlate
from gmtr_jax.hough.flow import transfer_loss
from gmtr_jax.hough.model import CHMNet
from gmtr_jax.hough.voting import ConvolutionalVoting
from gmtr_jax.io.import_chm import head_parameters
from tests.reference import assert_gradients_close, assert_relatively_close, load, under

FORMS = importlib.import_module("gmtr_jax.ops.hough_conv")


class Given(nn.Module):
    """A backbone whose input is its features."""

    def __call__(self, features, train):
        return FeatureMaps(None, FeatureMap(features, 16), None)


def imported(ref, prefix):
    return head_parameters(Pretrained("the reference", under(ref, prefix), {}))


@pytest.mark.parametrize("form", ["fft_form", "folded_form"])
@pytest.mark.parametrize("kind", kernels.KINDS)
def test_head(kind, form, monkeypatch):
    monkeypatch.setattr(kernels, "hough_conv", getattr(FORMS, form))
    ref, model = load(f"chm/chm_head_{kind}"), CHMNet(Given(), None, ConvolutionalVoting(kind), 112)
    params, mask = imported(ref, "param/"), np.arange(6) < ref["num_points"][:, None]

    def run(params, features):
        bound = model.bind({"params": params})
        source, target = bound.encode(features), bound.encode(ref["target_features"])
        found = bound.transfer(source, target, ref["source_points"], mask).points
        outputs = found, bound.scores(source, target), correlate(source, target)
        return transfer_loss(found / 56, ref["target_points"] / 56, mask), outputs

    differentiate = jax.jit(jax.value_and_grad(run, (0, 1), has_aux=True))
    (loss, (points, scores, correlation)), gradients = differentiate(params, ref["source_features"])
    assert_relatively_close(loss, ref["loss"])
    assert_relatively_close(points[mask], ref["predicted_points"][mask])
    assert_relatively_close(scores, ref["scores"])
    assert_relatively_close(gradients[1], ref["grad_source_features"])
    assert_gradients_close(gradients[0], imported(ref, "grad/"))
    for rank in 6, 4:
        layer = params["voting"][f"layer{rank}d"]
        kernel = kernels.expand_kernel(layer["weights"][0, 0], kernels.kernel_classes(kind, 5, rank))
        assert_relatively_close(kernel, ref[f"kernel_{rank}d"])
        if kind == "psi":
            x = correlation[:1] if rank == 6 else ref["upsampled_4d"]
            assert_relatively_close(jax.jit(getattr(FORMS, form))(x, kernel) + layer["bias"], ref[f"votes_{rank}d"])


@pytest.mark.parametrize(("kind", "count"), [("psi", 275), ("iso", 60), ("full", 6250)])
def test_parameter_counts(kind, count):
    assert sum(kernels.kernel_classes(kind, 5, rank).max() + 1 for rank in (4, 6)) == count
