import pytest
import torch

from stn.data import distortions
from tests.support.tf32 import Tf32


@pytest.mark.parametrize("name", distortions.names())
def test_tf32_moves_no_pixel(name):
    distortion = distortions.create(name)
    images = torch.rand(distortion.sources, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    labels = torch.zeros(len(images), dtype=torch.long)

    def distorted():
        return distortion(images, labels, torch.Generator().manual_seed(0))[0]

    with Tf32():
        rounded = distorted()
    torch.testing.assert_close(rounded, distorted(), atol=1e-4, rtol=0)
