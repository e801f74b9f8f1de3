"""The operators stay right if a private function of torch's is gone."""

import pytest
import torch
import torch.nn.functional as F

import stn.functional as SF
from stn._base import torch_private
from stn.backends import _calls

GONE = {
    **{name: value for name, value in torch_private.FALLBACKS.items() if "cuda" not in name},
    "_KNOWS_LEVEL": False,
    "_HAS_EXPORT_FLAG": False,
    "_PLAIN_KEYS": frozenset(),
}


@pytest.mark.parametrize("name", GONE)
def test_values_and_derivatives(monkeypatch, name):
    monkeypatch.setattr(torch_private, name, GONE[name])
    torch.manual_seed(0)
    inputs = (torch.rand(2, 3, 6, 7).requires_grad_(), torch.rand(2, 4, 4, 2).requires_grad_())
    results = []
    with _calls.using(None):
        for f in (SF, F):
            output = f.max_pool2d(f.grid_sample(*inputs, align_corners=False), 2)
            mapped = torch.vmap(lambda x: f.pad(x, (1, 1), "reflect"))(inputs[0])
            results.append((output, mapped, *torch.autograd.grad(output.sum(), inputs)))
    torch.testing.assert_close(*results)
