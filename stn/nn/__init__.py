"""Spatial transformer layers, their localizers, and a module for every operator.

A localizer is the network that looks at the input and provides the features from which a
`SpatialTransformer` predicts its transform.
"""

from stn.nn._accelerate import accelerate
from stn.nn._angle import AngleLocalizer
from stn.nn._penalty import penalty
from stn.nn.inspection import localizer_parameters, record
from stn.nn.localizers import ConvLocalizer, HeatmapLocalizer, MLPLocalizer, UNetLocalizer
from stn.nn.operators import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    CircularPad1d,
    CircularPad2d,
    CircularPad3d,
    ConstantPad1d,
    ConstantPad2d,
    ConstantPad3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    ReflectionPad1d,
    ReflectionPad2d,
    ReflectionPad3d,
    ReplicationPad1d,
    ReplicationPad2d,
    ReplicationPad3d,
    SymmetricPad1d,
    SymmetricPad2d,
    SymmetricPad3d,
    ZeroPad1d,
    ZeroPad2d,
    ZeroPad3d,
)
from stn.nn.penalties import Penalties
from stn.nn.sampling import AffineGrid, Flip, GaussianBlur, GridSample, Warp
from stn.nn.similarity import LNCC, Dice, MutualInformation
from stn.nn.transformer import SpatialTransformer, Step, TransformerChain

__all__ = [
    "LNCC",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AffineGrid",
    "AngleLocalizer",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ConvLocalizer",
    "Dice",
    "Flip",
    "GaussianBlur",
    "GridSample",
    "HeatmapLocalizer",
    "MLPLocalizer",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MutualInformation",
    "Penalties",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "SpatialTransformer",
    "Step",
    "SymmetricPad1d",
    "SymmetricPad2d",
    "SymmetricPad3d",
    "TransformerChain",
    "UNetLocalizer",
    "Warp",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
    "accelerate",
    "localizer_parameters",
    "penalty",
    "record",
]
