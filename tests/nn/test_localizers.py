import pytest
import torch

from stn.nn import ConvLocalizer, MLPLocalizer, UNetLocalizer

sizes = pytest.mark.parametrize("size", [(1, 1), (7, 50), (131, 97), (3, 9, 20)])


@sizes
@pytest.mark.parametrize("kind", [ConvLocalizer, MLPLocalizer])
def test_features_from_any_size(kind, size):
    localizer = kind(3, ndim=len(size), size=10)
    assert localizer(torch.rand(2, 3, *size)).shape == (2, localizer.out_features)


@sizes
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_maps_from_any_size(size, stride):
    localizer = UNetLocalizer(3, (4, 4, 4), stride=stride, ndim=len(size))
    expected = (2, localizer.out_features, *[-(-side // stride) for side in size])
    assert localizer(torch.rand(2, 3, *size)).shape == expected


@pytest.mark.parametrize("kind", [ConvLocalizer, MLPLocalizer, UNetLocalizer])
def test_bad_arguments(kind):
    with pytest.raises(ValueError, match="widths must be a list of positive integers"):
        kind(1, widths=())
    with pytest.raises(ValueError, match="in_channels must be an integer of at least 1"):
        kind(0)
