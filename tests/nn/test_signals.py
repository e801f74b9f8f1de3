"""Layers and transforms with ndim=1. NumPy's `interp` is the oracle for sampling."""

import numpy as np
import pytest
import torch

from stn import geometry
from stn.nn import (
    ConvLocalizer,
    HeatmapLocalizer,
    MLPLocalizer,
    SpatialTransformer,
    UNetLocalizer,
    penalty,
    record,
)
from tests.geometry.helpers import random_mapping, random_points
from tests.nn.helpers import assert_compiles, assert_every_parameter_learns, randomize_heads

close = torch.testing.assert_close
NAMES = ["translation", "attention", "affine", "tps", "bspline", "displacement", "diffeomorphic"]


@pytest.fixture
def signals():
    return torch.rand(3, 2, 40, generator=torch.manual_seed(0))


def positions(length, align_corners):
    edge = 1 if align_corners else 1 - 1 / length
    return torch.linspace(-edge, edge, length, dtype=torch.float64)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("size", "align_corners"), [(40, False), (17, False), (17, True)])
def test_sampling_interpolates_at_the_mapped_points(signals, name, size, align_corners):
    mapping = random_mapping(name, 1) @ random_mapping(name, 1, seed=1)
    output = mapping.sample(
        signals.double(), size, align_corners=align_corners, padding_mode=["border"]
    )
    times = mapping.to_input(positions(size, align_corners)[None, :, None])[..., 0]
    known = positions(40, align_corners)
    expected = [
        [np.interp(t, known, row) for row in x] for t, x in zip(times, signals.numpy(), strict=True)
    ]
    close(output, torch.tensor(np.array(expected)))


@pytest.mark.parametrize("name", NAMES)
def test_the_inverse_returns_the_points(name):
    mapping, points = random_mapping(name, 1), random_points(1, 3, 20)
    close(mapping.to_output(mapping.to_input(points)), points)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_shift_fills_or_wraps(mode):
    signal, shift = torch.arange(4.0).view(1, 1, 4), geometry.Translation(1)(torch.tensor([[0.5]]))
    close(shift.sample(signal, mode=mode, fill=9.0)[0, 0], torch.tensor([1.0, 2, 3, 9]))
    close(shift.sample(signal, mode=mode, padding_mode="circular"), signal.roll(-1, 2))


@pytest.mark.parametrize("name", ["affine", "tps"])
def test_antialiasing_averages_a_fast_oscillation(name):
    signal, transform = (torch.arange(96.0) % 2).view(1, 1, 96), geometry.create(name, 1)
    identity = transform(torch.zeros(1, *transform.shape))
    assert identity.sample(signal, 32).std() > 0.4
    close(identity.sample(signal, 32, antialias=True)[0, 0, 2:-2], torch.full((28,), 0.5))


def test_measures_of_a_zoom():
    zoom = geometry.Attention(1)(torch.tensor([[0.25, np.log(0.5)]]).float())
    close(zoom.boxes_to_input(torch.tensor([[-1.0, 1]])), torch.tensor([[-0.25, 0.75]]))
    close(geometry.to_pixels(torch.tensor([0.0]), 10), torch.tensor([4.5]))
    measures = geometry.Deformation(zoom, 40)
    found = torch.cat([measures.scale(), measures.rotation(), measures.smoothness()])
    close(found, torch.tensor([0.5, 0, 0.25]))


@pytest.mark.parametrize(
    ("name", "localizer"),
    [(name, UNetLocalizer) for name in NAMES]
    + [("diffeomorphic", ConvLocalizer), ("tps", MLPLocalizer)],
)
def test_a_layer_starts_at_the_identity_and_learns(signals, name, localizer):
    layer = SpatialTransformer(localizer(2, ndim=1), name, ndim=1)
    close(layer(signals), signals, atol=1e-4, rtol=0)
    assert_every_parameter_learns(layer, signals)


@pytest.mark.parametrize("name", ["attention", "bspline"])
def test_glimpses(signals, name):
    layer = SpatialTransformer(HeatmapLocalizer(2, ndim=1), name, 8, ndim=1, glimpses=2)
    output, mappings = randomize_heads(layer)(signals, return_mapping=True)
    close(output, torch.stack([mapping.sample(signals, 8) for mapping in mappings], dim=1))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("scale", np.log(2) ** 2), ("folding", 2), ("smoothness", 9), ("bending", 0)],
)
def test_penalties_of_a_mirrored_zoom(signals, kind, expected):
    layer = SpatialTransformer(torch.nn.Identity(), ndim=1, head=False, penalties={kind: 1.0})
    with record(layer) as steps:
        layer(signals, torch.tensor([[-2.0, 0]]))
    assert penalty(steps).item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "diffeomorphic"])
def test_compiles_and_exports(signals, name):
    layer = SpatialTransformer(ConvLocalizer(2, ndim=1), name, ndim=1, start=0.9)
    assert_compiles(randomize_heads(layer).eval(), signals)
    close(torch.export.export(layer, (signals,)).module()(signals), layer(signals))


@pytest.mark.parametrize("name", ["rigid", "similarity", "projective", "polar"])
def test_transforms_that_need_a_plane_are_an_error(name):
    with pytest.raises(ValueError, match=f"the {name} transform needs ndim=2"):
        geometry.create(name, 1)


def test_bad_arguments(signals):
    with pytest.raises(ValueError, match="equivariance penalty rotates"):
        SpatialTransformer(MLPLocalizer(2, ndim=1), ndim=1, penalties={"equivariance": 1})
    with pytest.raises(ValueError, match=r"input must have shape \(N, C, L\)"):
        SpatialTransformer(MLPLocalizer(2, ndim=1), ndim=1)(signals[0])
    with pytest.raises(ValueError, match="one name for a signal"):
        random_mapping("affine", 1).sample(signals, padding_mode=("zeros", "border"))
