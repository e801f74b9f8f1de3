"""The base class of transforms."""

from __future__ import annotations

from abc import ABC, abstractmethod

from torch import Tensor, nn

from stn._base.checks import check_ndim
from stn._base.sizes import are_constant
from stn.geometry._numerics import at_least_float32, full_precision
from stn.geometry.mapping import Mapping


class Transform(nn.Module, ABC):
    """The base class of transforms. A transform converts a batch of parameters to a `Mapping`.

    A subclass passes the shape of its parameters to this constructor, and implements `mapping`.
    Parameters that are all zero should give the identity, because an untrained
    `stn.nn.SpatialTransformer` predicts zeros.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes.
        shape: The shape of one sample's parameters, if they can be predicted from a feature vector.
        channels: The number of parameters at each position, if the parameters can be a spatial map
            (N, channels, *spatial) of any size. Give only `channels` if the localizer must return a
            feature map. Give `shape` too if the localizer may return a feature vector. In that
            case, `shape` is the shape of a coarse map of parameters.

    Raises:
        ValueError: If neither `shape` nor `channels` is given, or `ndim` is not 1, 2 or 3.

    Examples:
        >>> import torch
        >>> from stn.geometry import MatrixMapping, Transform
        >>> class Zoom(Transform):
        ...     def __init__(self):
        ...         super().__init__(ndim=2, shape=(1,))
        ...
        ...     def mapping(self, parameters, aspect):
        ...         return MatrixMapping(parameters.exp()[:, :, None] * torch.eye(2, 3))
        >>> Zoom()(torch.zeros(4, 1))
        MatrixMapping(batch_size=4, ndim=2)
    """

    def __init__(
        self, ndim: int = 2, shape: tuple[int, ...] | None = None, channels: int | None = None
    ) -> None:
        super().__init__()
        if shape is None and channels is None:
            raise ValueError(
                f"{type(self).__name__} must pass shape or channels to Transform.__init__, "
                "but both are None"
            )
        self.ndim = check_ndim(ndim)
        self.shape = None if shape is None else tuple(shape)
        self.channels = channels

    @abstractmethod
    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> Mapping:
        """Build the mapping for a batch of parameters. Subclasses implement this method.

        Args:
            parameters: A float32 or float64 tensor whose shape `forward` has checked.
            aspect: The lengths of the image along x, y[, z], in any unit.

        Returns:
            A mapping with one transformation per sample.
        """

    def forward(self, parameters: Tensor, aspect: tuple[float, ...] | None = None) -> Mapping:
        """Check a batch of parameters, and build their mapping.

        Args:
            parameters: A tensor of shape (N, *shape), or a map of shape (N, channels, *spatial).
            aspect: The lengths of the image along x, y[, z], in any unit, such as (width, height)
                in pixels. By default all lengths are equal.

        Returns:
            A mapping with one transformation per sample.

        Raises:
            ValueError: If `parameters` has the wrong shape, or `aspect` is not `ndim` positive
                numbers.
        """
        self._check(parameters)
        aspect = (1.0,) * self.ndim if aspect is None else tuple(aspect)
        if len(aspect) != self.ndim or (are_constant(*aspect) and not all(n > 0 for n in aspect)):
            raise ValueError(f"aspect must be {self.ndim} positive lengths, got {aspect}")
        with full_precision(parameters):
            return self.mapping(at_least_float32(parameters), aspect)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return f"ndim={self.ndim}, shape={self.shape}"

    def _check(self, parameters: Tensor) -> None:
        sides: tuple[object, ...]
        if self.channels is None:
            sides = self.shape or ()
            fits = tuple(parameters.shape[1:]) == sides
        else:
            sides = (self.channels, *("D", "H", "W")[-self.ndim :])
            fits = parameters.dim() == self.ndim + 2 and parameters.shape[1] == self.channels
        if not fits:
            raise ValueError(
                f"{type(self).__name__} takes parameters of shape "
                f"(N, {', '.join(map(str, sides))}), got {tuple(parameters.shape)}"
            )
