import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stn

close = torch.testing.assert_close
DROP_IN_NAMES = [name for name in stn.nn.__all__ if hasattr(nn, name)]
ARGUMENTS = {
    "kernel_size": 3,
    "stride": 2,
    "padding": 1,
    "dilation": 2,
    "ceil_mode": True,
    "return_indices": True,
    "count_include_pad": False,
    "divisor_override": 5,
    "output_size": 3,
    "value": 0.5,
}


def test_every_pooling_and_padding_module_has_a_replacement():
    kinds = ("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool")
    expected = [n for n in dir(nn) if n.startswith(kinds) or n[:-2].endswith("Pad")]
    assert sorted(DROP_IN_NAMES) == sorted(expected)


@pytest.mark.parametrize("name", DROP_IN_NAMES)
def test_replacements_take_torchs_arguments_and_give_its_results(name, monkeypatch):
    ours, theirs = getattr(stn.nn, name), getattr(nn, name)
    assert inspect.signature(ours.__init__) == inspect.signature(theirs.__init__)
    arguments = [ARGUMENTS[p] for p in inspect.signature(theirs).parameters]
    x = torch.randn(2, 3, *(8, 9, 10)[: int(name[-2])])
    close(ours(*arguments)(x), theirs(*arguments)(x))
    assert repr(ours(*arguments)) == repr(theirs(*arguments))
    assert type(stn.accelerate(theirs(*arguments))) is ours

    for function in dir(stn.functional):
        if "pool" in function or function == "pad":
            monkeypatch.setattr(stn.functional, function, lambda *_, **__: "our kernel")
    assert ours(*arguments)(x) == "our kernel"


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_symmetric_padding_matches_numpy(ndim):
    x = torch.randn(2, 3, *[4] * ndim)
    expected = np.pad(x.numpy(), [(0, 0)] * 2 + [(2, 2)] * ndim, mode="symmetric")
    close(getattr(stn.nn, f"SymmetricPad{ndim}d")(2)(x), torch.from_numpy(expected))


def test_sampling_modules_match_torch():
    x, theta = torch.rand(2, 3, 6, 7), torch.randn(2, 2, 3)
    grid = F.affine_grid(theta, [2, 3, 4, 5], align_corners=True)
    expected = F.grid_sample(x, grid, "bicubic", "border", True)
    close(stn.nn.AffineGrid((4, 5), align_corners=True)(theta), grid)
    close(stn.nn.GridSample("bicubic", "border", True)(x, grid), expected)
    warp = stn.nn.Warp((4, 5), mode="bicubic", padding_mode="border", align_corners=True)
    close(warp(x, theta), expected)
    close(stn.nn.Flip((0, -1))(x), x.flip(0, -1))


def test_accelerate_keeps_state_results_hooks_and_subclasses():
    class Doubling(nn.AvgPool2d):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.MaxPool2d(2)
    inner = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(2, 4, 3), shared)
    model = nn.Sequential(inner, shared, Doubling(2), nn.AdaptiveAvgPool2d((None, 1)))
    original, calls = copy.deepcopy(model), []
    hook = shared.register_forward_hook(lambda *_: calls.append(1))
    assert stn.accelerate(model) is model

    x = torch.rand(2, 2, 24, 24)
    for variant in (model, original):
        variant(x).square().sum().backward()
    assert len(calls) == 2
    close(model(x), original(x))
    close(inner[1].weight.grad, original[0][1].weight.grad)
    close(model.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert [type(m) for m in model[1:]] == [stn.nn.MaxPool2d, Doubling, stn.nn.AdaptiveAvgPool2d]
    hook.remove()
    assert type(pickle.loads(pickle.dumps(inner))[0]) is stn.nn.ReflectionPad2d
