"""Helpers that the tests of the model zoo share."""

import torch

import stn


def build_perturbed(name, image_size=24, **options):
    torch.manual_seed(0)
    model = stn.models.create(name, 3, image_size, 4, **options).eval()
    # Give the heads nonzero weights, so that the localizers affect the output.
    for layer in model.modules():
        if isinstance(layer, stn.nn.SpatialTransformer):
            for weight in layer.head.parameters():
                weight.data.normal_(0, 0.02)
    return model, torch.rand(2, 3, *model.image_size)
