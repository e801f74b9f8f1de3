"""Large images are processed in slabs on a GPU. The result must equal that for the whole image."""

import numpy as np
import pytest
import torch

from stn.registration._grid import VoxelGrid
from stn.registration._solve import deform, slabs
from stn.registration._solve.measures import METRIC_CLASSES
from stn.registration._solve.pyramid import PyramidLevel


@pytest.fixture
def use_slabs(monkeypatch):
    def use():
        monkeypatch.setattr(slabs, "_SLAB_VOXELS", 1)
        for module in (slabs, deform):
            monkeypatch.setattr(module, "needs_slabs", lambda image: True)

    return use


def random_images(size):
    values = torch.rand(2, 1, 1, *size, generator=torch.Generator().manual_seed(0))
    return [PyramidLevel(each, None, VoxelGrid.of_pixels(size)) for each in values]


@pytest.mark.parametrize("size", [(31, 9), (23, 7, 10)])
@pytest.mark.parametrize(("metric", "smoothness"), [("lncc", 1), ("lncc+mi", 3)])
def test_a_field_is_the_same_in_slabs(size, metric, smoothness, use_slabs):
    start = torch.full((1, len(size), *size), 0.25)
    options = {
        "measure": METRIC_CLASSES[metric],
        "rescaling": None,
        "smoothness": smoothness,
        "steps": 4,
    }
    arguments = *random_images(size), np.eye(len(size) + 1), start
    whole = deform.deform(*arguments, **options)
    use_slabs()
    torch.testing.assert_close(deform.deform(*arguments, **options), whole, rtol=0, atol=1e-4)
    assert (start == 0.25).all() and (whole - start).abs().max() > 0.1


def test_the_local_correlation_is_the_same_in_slabs(use_slabs):
    fixed, moving = random_images((23, 7, 10))
    whole = METRIC_CLASSES["lncc"](fixed, fixed.valid).score_and_gradient(moving.values)
    use_slabs()
    found = METRIC_CLASSES["lncc"](fixed, fixed.valid).score_and_gradient(moving.values)
    torch.testing.assert_close(found, whole)
