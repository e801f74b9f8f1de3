"""Checks that the tests of the layers and of the model zoo share."""

import torch

from stn.models._prototypes import _Localizer
from stn.nn import SpatialTransformer


def randomize_heads(model, strength=0.03):
    """Randomize the head of every transformer, so that it is no longer the identity."""
    for layer in model.modules():
        if isinstance(layer, SpatialTransformer | _Localizer):
            for parameter in layer.head.parameters():
                torch.nn.init.normal_(parameter, std=strength)
    return model


def assert_every_parameter_learns(model, inputs, ignore=()):
    """Check that every parameter has a nonzero gradient at the second training step.

    At the first step the heads are still zero, so no gradient reaches the localizers.
    """
    weights = torch.randn_like(model(inputs))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, foreach=True)
    for step in range(2):
        optimizer.zero_grad()
        (model(inputs) * weights).sum().backward()
        if step == 0:
            optimizer.step()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert name in ignore or parameter.grad.abs().max() > 0, name


def assert_compiles(model, inputs, backend="aot_eager"):
    """Check that the model compiles to one graph, with the values and gradients of eager mode."""
    torch.compiler.reset()
    results, parameters = [], list(model.parameters())
    for variant in (model, torch.compile(model, backend=backend, fullgraph=True)):
        with torch._dynamo.config.patch(allow_rnn=True):
            output = variant(inputs)
        results.append((output, torch.autograd.grad(output.square().mean(), parameters)))
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


def blobs(count, size=32):
    coarse = torch.rand(count, 3, 5, 5, generator=torch.manual_seed(0))
    return torch.nn.functional.interpolate(coarse, size, mode="bicubic")
