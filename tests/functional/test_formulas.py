"""The kernels that build matrices, compute their penalties and place distorted images."""

import pytest
import torch

import stn
from stn.backends.reference.formulas import SIGNATURES
from stn.functional._ops.formula import evaluate
from stn.geometry import Deformation, MatrixMapping
from stn.geometry.coordinates import aspect_of
from tests.support.backends import Counter
from tests.support.draw import assert_near, assert_same_gradients


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("name", SIGNATURES[2])
def test_kernels_agree_with_autograd_of_the_reference(device, cases, name, ndim):
    signature = SIGNATURES[ndim][name]
    for draw in cases(4):
        batch, dtype = draw.choice([1, 3, 70]), draw.choice([torch.float32, torch.float64])
        shapes = [shape for shape in (signature.a, signature.b) if shape is not None]
        given = [(0.3 * draw.normal(draw.choice([1, batch]), *s) + 1.2).to(dtype) for s in shapes]
        constants = [draw.uniform(0.5, 2) for _ in range(signature.constants)]
        inputs = [draw.laid_out(t, device).requires_grad_() for t in given]
        wide = [t.double().requires_grad_() for t in given]
        whole = [t.expand(max(map(len, wide)), *t.shape[1:]) for t in wide]
        ours = evaluate(name, ndim, *inputs, constants=constants)
        exact = signature.function(whole[0], whole[-1], ndim, constants)
        assert_near(ours, exact)
        assert_same_gradients(draw, ours, inputs, exact, wide, noise=2e-4)


@pytest.mark.parametrize("size", [(12, 20), (8, 6, 10)])
def test_closed_form_penalties_are_the_measured_ones(device, cases, size):
    ndim = len(size)
    for draw in cases(3):
        theta = torch.eye(ndim, ndim + 1) + 0.7 * draw.normal(6, ndim, ndim + 1)
        measured = Deformation(MatrixMapping(theta), size)
        for i, name in enumerate(("identity", "stretch", "folding", "smoothness")):
            constants = (*aspect_of(size), *(float(k == i) for k in range(4)))
            ours = evaluate("penalty", ndim, theta.to(device), None, constants)
            assert_near(ours, getattr(measured, name)())


def test_a_penalized_similarity_takes_few_more_calls_than_an_affine():
    def calls(*arguments, **options):
        layer = stn.nn.SpatialTransformer(stn.nn.MLPLocalizer(1), *arguments, **options)
        for counter in (Counter(), Counter()):  # the first pass makes the constants
            with counter, stn.nn.record(layer) as steps:
                (layer(torch.rand(4, 1, 28, 28)).sum() + stn.nn.penalty(steps)).backward()
            layer.zero_grad()
        return counter.count

    extras = {"penalties": {"identity": 1, "scale": 1}, "start": 0.7, "bounds": 1}
    assert calls("similarity", **extras) - calls("affine") <= 60
