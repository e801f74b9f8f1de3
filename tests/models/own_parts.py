"""Examples of a user's own transforms and localizers."""

import torch
from torch import nn

import stn
from stn.geometry import MatrixMapping, Transform


class Zoom(Transform):
    def __init__(self, ndim, gain=1.0):
        super().__init__(ndim, (1,))
        self.gain = gain

    def mapping(self, parameters, aspect):
        scales = (self.gain * parameters).exp()[:, :, None]
        return MatrixMapping(scales * torch.eye(self.ndim, self.ndim + 1))


def flat_zoom():
    return Zoom(2)


class Pixelwise(nn.Sequential):
    """A localizer that returns a feature map, and has no `out_features`."""

    def __init__(self, in_channels, ndim, width=3):
        super().__init__((nn.Conv2d if ndim == 2 else nn.Conv3d)(in_channels, width, 1), nn.Tanh())


def lazy(width):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(width), nn.BatchNorm1d(width))


def wrapped_model(image_size, transform):
    return stn.models.create("st_fcn", 1, image_size, transform=transform, widths=[4])
