import copy
import random

import pytest
import torch
from torch import nn

from stn.training._loop.thin_conv import faster_gradient


@pytest.mark.parametrize("seed", range(25))
def test_values_and_gradients_are_torchs(seed):
    pick = random.Random(seed).randint
    torch.manual_seed(seed)
    kernel, padding = (pick(1, 7), pick(1, 7)), (pick(0, 4), pick(0, 4))
    plain = nn.Conv2d(1, pick(1, 12), kernel, padding=padding, bias=seed % 3 > 0).double()
    if seed % 2:
        plain.to(memory_format=torch.channels_last)
    fast = copy.deepcopy(plain)
    images = torch.randn(pick(1, 3), 1, pick(7, 20), pick(7, 20), dtype=torch.float64)
    images.requires_grad_()
    with faster_gradient(fast):
        outputs = [layer(images) for layer in (fast, plain)]
    upstream = torch.randn_like(outputs[0])
    assert "Thin" in outputs[0].grad_fn.name() and "Thin" not in fast(images).grad_fn.name()
    outputs = [output.relu_() for output in outputs]
    torch.testing.assert_close(
        *(
            (output, *torch.autograd.grad(output, [images, *layer.parameters()], upstream))
            for output, layer in zip(outputs, (fast, plain), strict=True)
        )
    )
