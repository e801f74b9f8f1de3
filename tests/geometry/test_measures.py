import math

import pytest
import torch

from stn import geometry
from stn.geometry import Deformation, MatrixMapping
from tests.geometry.helpers import SIZES, every_transform, pixel_centers, random_mapping


@every_transform
def test_zero_parameters_measure_no_deformation(name, ndim):
    identity = Deformation(random_mapping(name, ndim, strength=0.0), SIZES[ndim])
    for measure in (
        "identity",
        "smoothness",
        "bending",
        "folding",
        "stretch",
        "folded",
        "rotation",
    ):
        assert getattr(identity, measure)().abs().max() < 1e-6, measure
    assert identity.scale().tolist() == pytest.approx([1.0] * 3)


@pytest.mark.parametrize("angles", [[-0.6], [0.0, 0.36, 0.48]])
def test_a_similarity_of_a_non_square_image(angles):
    ndim = 2 if len(angles) == 1 else 3
    parameters = torch.tensor([[*[0.0] * ndim, *angles, math.log(0.5)]])
    mapping = geometry.Similarity(ndim)(parameters, SIZES[ndim][::-1])
    measured = Deformation(mapping, SIZES[ndim])
    assert measured.scale().item() == pytest.approx(0.5, abs=1e-5)
    assert measured.rotation().item() == pytest.approx(-0.6 if ndim == 2 else 0.6, abs=1e-5)
    assert measured.stretch().item() == pytest.approx(math.log(2) ** 2, abs=1e-5)
    assert measured.bending().item() == pytest.approx(0, abs=1e-8)


def test_shifts_and_mirrors():
    thetas = torch.tensor([[[1.0, 0, 0.5], [0, 1, 0]], [[-2, 0, 0], [0, 1, 0]]])
    measured = Deformation(MatrixMapping(thetas))
    assert measured.identity()[0].item() == pytest.approx(0.25)
    assert measured.smoothness().tolist() == pytest.approx([0, 9], abs=1e-5)
    assert measured.outside().tolist() == [0.25, 0.5]
    assert measured.folded().tolist() == [0, 1]
    assert measured.folding().tolist() == pytest.approx([0, 2])


def test_bending_of_a_parabola():
    x = pixel_centers((9, 11))[..., 0]
    field = geometry.FieldMapping(torch.stack([torch.zeros_like(x), 0.3 * x**2], dim=1))
    assert Deformation(field).bending().item() == pytest.approx(0.6**2)
