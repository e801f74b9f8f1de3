"""The result of a registration."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stn._base.devices import is_apple
from stn._base.errors import InputError
from stn._base.files import write_text
from stn._base.outputs import Outputs, output_file
from stn.geometry import Mapping
from stn.registration import _itk, _measures, _sampling
from stn.registration._grid import VoxelGrid, apply_matrix, identity, is_affine
from stn.registration._planes import identity_steps
from stn.registration._scan import Scan, ScanLike, as_scan, in_world_of
from stn.registration._steps import TransformStep, as_mapping, inverted, linear_part
from stn.registration._storage import Storage
from stn.registration._values import is_clearly_label_map

DESCRIPTION_FILE, FIELD_FILE, MATRIX_FILE = "alignment.json", "forward.nii.gz", "forward.mat"
FILES = DESCRIPTION_FILE, FIELD_FILE, MATRIX_FILE
# `stn align` saves the alignments of a whole set in this one file.
SET_FILE = "alignments.jsonl"
# The format version of alignment.json. Version 2 added the pixel sizes of ordinary image files.
# `load_alignment` reads versions 1 and 2 with the same code.
FORMAT_VERSION = 2


class RegistrationWarning(UserWarning):
    """Warns that a registration has probably failed, or that its inverse is inexact at a point."""


@dataclasses.dataclass(frozen=True)
class Report:
    """The quality of a registration, available as `Alignment.report`.

    Attributes:
        transform: The kind of transform that was fitted, such as `"affine"`.
        metric: The similarity metric that was optimized, or `"network"` if a trained network's
            prediction was used without refinement.
        before: How well the edges of the two images lined up before registration, from 0 to 1.
        after: How well the edges line up after registration, from 0 to 1.
        overlap: The fraction of the smaller image, or of its mask, that lies inside the other
            image.
        failure: The reason why the registration has probably failed, or None.
    """

    transform: str
    metric: str
    before: float
    after: float
    overlap: float
    failure: str | None = None


class Alignment:
    """The result of a registration: a mapping from the fixed scan's world to the moving scan's.

    A scan's "world" is its coordinate system, such as millimeters in the scanner.

    Get an alignment from `register` or `load_alignment` instead of constructing one.

    Args:
        steps: The matrices and mappings that are applied to a point of the fixed world, in order.
        fixed: The voxel grid of the fixed scan, or None if it is unknown.
        moving: The voxel grid of the moving scan, or None if it is unknown.
        report: The quality of the registration, if it is known.
        fill: The default value that `apply` gives to positions outside the moving scan. It is not
            used for label maps, and `save` does not store it. The inverse alignment doesn't use it
            either, because it is an intensity of the moving scan.
        device: The device of the scans, on which `mapping` is created.
        uncertainty: A map of the estimated alignment error, on any grid in the fixed world. It is
            not saved.

    Attributes:
        report: A `Report`, or None if the alignment was loaded from another tool's files.
    """

    def __init__(
        self,
        steps: Sequence[TransformStep],
        fixed: VoxelGrid | None,
        moving: VoxelGrid | None,
        report: Report | None = None,
        *,
        fill: float | None = None,
        device: torch.device | None = None,
        uncertainty: Scan | None = None,
    ) -> None:
        self._fill, self._device, self._uncertainty = fill, device, uncertainty
        self._steps = list(steps)
        self._grids = {"fixed": fixed, "moving": moving}
        self._inverse: Alignment | None = None
        # These are the scans' names in error messages. `inverse` swaps them, so that each scan
        # keeps the name that it had in the original registration.
        self._side_names = "fixed", "moving"
        self.report = report

    @property
    def ndim(self) -> int:
        """The number of coordinates of a point, 2 or 3. A scan of size (X, Y, 1) counts as 3D."""
        return len(self.matrix) - 1

    @property
    def is_linear(self) -> bool:
        """Whether the alignment has no deformation, so that `matrix` describes it completely."""
        return all(isinstance(step, Tensor) for step in self._steps)

    @property
    def matrix(self) -> Tensor:
        """The alignment without its deformation, as a (ndim + 1, ndim + 1) matrix.

        It maps world coordinates of the fixed scan to those of the moving scan.
        Its last row is (0, ..., 0, 1), unless the transform is projective.
        """
        return linear_part(self._steps).clone()

    @property
    def mapping(self) -> Mapping:
        """The whole alignment as a `stn.geometry.Mapping`, in the scans' normalized coordinates.

        `mapping.sample(moving.values[None, None], fixed.size)` is the aligned image.
        """
        first = self._grid("fixed").normalized_to_world
        last = self._grid("moving").normalized_to_world.inverse()
        return as_mapping([first, *self._steps, last], self._device, torch.float32)

    def apply(
        self, scan_or_path: ScanLike, labels: bool | None = None, *, fill: float | None = None
    ) -> Scan:
        """Resample a scan with this alignment onto the grid of the fixed scan.

        The input must be in the moving scan's coordinate system (the "moving world").

        Args:
            scan_or_path: A path, a `Scan`, a tensor or an array. A scan in the moving world may
                have any grid. An ordinary image or a tensor has no position in the world, so it
                must have the size of the moving scan.
            labels: Whether to use nearest-neighbor instead of linear interpolation, so that
                values are never blended. This is always done for boolean values, and for NIfTI
                files whose header marks them as labels. It must be given if the input consists of
                solid regions with three or more whole values, as a label map does.
            fill: The value of positions more than half a voxel outside the input, in the units of
                the input's values. The default is the `fill` given to `register`, or else the
                input's own background, such as air in a CT scan. For labels, the default is 0. In
                an image with an alpha channel, these positions are transparent by default.

        Returns:
            The resampled scan, with the fixed scan's size and the input's dtype and intensity
            scaling.

        Raises:
            stn.InputError: If the input can't be read or is not in the moving world, if the fixed
                grid is unknown, if `fill` is not finite for an integer scan, or if the input looks
                like a label map and `labels` is not given.
        """
        scan, fixed = as_scan("scan_or_path", scan_or_path, bool(labels)), self._grid("fixed")
        is_undecided = labels is None and not scan._storage.labels
        if is_undecided and is_clearly_label_map(scan.values, scan.ndim, scan._storage):
            raise InputError(
                "the input looks like a label map, whose values must not be blended; pass "
                "labels=True if it is one, or labels=False to interpolate it linearly"
            )
        if moving := self._grids["moving"]:
            scan = in_world_of(moving, scan, "the input", f"the {self._side_names[1]} scan")
        elif scan.ndim != self.ndim or (scan._grid.world == "pixels") != (fixed.world == "pixels"):
            raise InputError(
                f"the input ({scan._grid}) is not in the coordinate system of this {self.ndim}D "
                f"alignment; also pass the {self._side_names[1]} scan, as {self._side_names[1]}="
            )
        fill = self._fill if fill is None and not scan._storage.labels else fill
        _sampling.check_fill(fill, scan)
        return _sampling.resample(scan, self._steps, fixed, fill)

    def to_moving(self, points: Any) -> Tensor:
        """Transform points from the fixed scan's world coordinates to the moving scan's.

        World coordinates are RAS millimeters for a medical scan. For an ordinary image or a tensor
        they are pixels, (x, y[, z]), with (0, 0) at the center of the first pixel. If a TIFF file
        stores an OME or ImageJ pixel size, its axes are those of an ordinary image, but its unit is
        the millimeter.

        Args:
            points: A tensor, array or list of shape (P, ndim), in the fixed world.

        Returns:
            A float64 tensor of the same shape. A point with a non-finite coordinate gives NaN.
            The result is on the device of `points`. If that is an Apple GPU, which has no float64,
            the result is on the CPU.

        Raises:
            stn.InputError: If the last axis of `points` doesn't have the size `ndim`.
        """
        device = points.device if isinstance(points, Tensor) else torch.device("cpu")
        on_cpu = points.detach().cpu() if isinstance(points, Tensor) else points
        given = torch.as_tensor(on_cpu, dtype=torch.float64, device="cpu")
        if given.dim() == 0 or given.shape[-1] != self.ndim:
            raise InputError(f"points must have shape (P, {self.ndim}), got {tuple(given.shape)}")
        flat = given.reshape(-1, self.ndim)
        is_finite = flat.isfinite().all(-1)
        mapped = torch.full_like(flat, math.nan)
        if is_finite.any():
            mapped[is_finite] = _transform_points(self._steps, flat[is_finite])
            self._warn_of_inverse_errors(flat[is_finite], mapped[is_finite])
        return mapped.reshape(given.shape).to("cpu" if is_apple(device) else device)

    def to_fixed(self, points: Any) -> Tensor:
        """Transform points from the moving scan's world coordinates to the fixed scan's.

        A `RegistrationWarning` is issued if the deformation has no exact inverse at some points.

        Args:
            points: A tensor, array or list of shape (P, ndim), in the moving world. See
                `to_moving` for the units.

        Returns:
            A float64 tensor of the same shape. A point with a non-finite coordinate gives NaN.

        Raises:
            stn.InputError: If the last axis of `points` doesn't have the size `ndim`.
        """
        return self.inverse().to_moving(points)

    def inverse(self) -> Alignment:
        """Return the inverse alignment, in which the fixed and moving scans swap roles."""
        if self._inverse is None:
            fixed, moving = self._grids.values()
            self._inverse = Alignment(
                inverted(self._steps), moving, fixed, self.report, device=self._device
            )
            self._inverse._side_names = self._side_names[::-1]
        return self._inverse

    def jacobian(self) -> Scan:
        """Compute the Jacobian determinant at each voxel of the fixed grid.

        The determinant is the local ratio of moving volume to fixed volume. It is above 1 where a
        structure is larger in the moving scan, and 0 or less where the mapping folds.

        Returns:
            A float32 scan with the size of the fixed scan.

        Raises:
            stn.InputError: If the fixed grid is unknown.
        """
        grid = self._grid("fixed")
        return Scan._from_parts(_sampling.determinants(self._steps, grid), grid, Storage("float32"))

    def uncertainty(self) -> Scan:
        """Estimate the error of the alignment at each voxel of the fixed grid, in world units.

        If the alignment has a deformation, each point is mapped to the moving scan, and then back
        by a separate fit in the opposite direction. The estimate is the point's distance from where
        it started. If there is no deformation, the estimate is the local shift that remains between
        the aligned scans. Both are measured at a reduced resolution. A large value marks an
        unreliable region, but a small value does not guarantee a small error.

        Returns:
            A float32 scan with the size of the fixed scan. It is NaN where the scans were not
            compared: outside their overlap, outside a mask, and in padding.

        Raises:
            stn.InputError: If the alignment came from `load_alignment` or `inverse`.
        """
        if self._uncertainty is None:
            raise InputError(
                "only an alignment that `register` has just returned knows its uncertainty; to "
                "keep the map, save it with alignment.uncertainty().save(path)"
            )
        grid = self._grid("fixed")
        return _sampling.resample(self._uncertainty, [identity(grid.ndim)], grid, math.nan)

    def evaluate(
        self, *, fixed_labels: ScanLike | None = None, moving_labels: ScanLike | None = None
    ) -> dict[str, Any]:
        """Measure the quality of the alignment, as `stn register` does for its `summary.json`.

        Args:
            fixed_labels: A label map of the fixed scan: a path, a `Scan`, a tensor or an array.
            moving_labels: A label map of the moving scan. Give both label maps or neither.

        Returns:
            A dictionary that can be saved as JSON, with these entries:

            - `status` (`"aligned"` or `"failed"`), `similarity` (`before` and `after`), and the
              other fields of `report`. They are absent if the alignment has no report.
            - `matrix`: The linear part, as nested lists.
            - `jacobian`: Statistics of the Jacobian determinant: `min`, `max`, `folded` (the
              fraction of voxels where it is 0 or less), and `log_deviation` (the standard
              deviation of its logarithm).
            - `dice`, if label maps are given: The mean Dice score `before` and `after` the
              alignment. Its `labels` entry has both scores for each label that is in both maps.

        Raises:
            stn.InputError: If only one label map is given, if a label map holds fractions or has no
                clear background, or if the fixed grid is unknown.

        Examples:
            >>> import torch
            >>> from stn.registration import register
            >>> x, y = torch.meshgrid([torch.arange(64.0)] * 2, indexing="xy")
            >>> centers = [(22, 24), (36, 40)]
            >>> fixed = sum((-((x - a) ** 2 + (y - b) ** 2) / 40).exp() for a, b in centers)
            >>> moving = fixed.roll(4, 1)
            >>> alignment = register(fixed, moving, "rigid")
            >>> summary = alignment.evaluate(fixed_labels=fixed > 0.5, moving_labels=moving > 0.5)
            >>> summary["status"], summary["dice"]["after"]
            ('aligned', 1.0)
        """
        if (fixed_labels is None) != (moving_labels is None):
            raise InputError("Dice needs both fixed_labels and moving_labels, but got only one")
        summary: dict[str, Any] = {}
        if self.report:
            report = dataclasses.asdict(self.report)
            summary["status"] = "failed" if self.report.failure else "aligned"
            summary["similarity"] = {when: report.pop(when) for when in ("before", "after")}
            summary |= report
        summary["matrix"] = self.matrix.tolist()
        summary["jacobian"] = _measures.jacobian_range(self._shared_jacobian)
        if fixed_labels is not None and moving_labels is not None:
            fixed = _measures.checked_labels("fixed_labels", fixed_labels, self._grid("fixed"))
            moving = _measures.checked_labels("moving_labels", moving_labels, self._grids["moving"])
            summary["dice"] = _measures.dice_table(fixed, moving, *self._before_and_after(moving))
        return summary

    def save_overlay(self, path: str | os.PathLike[str], fixed: ScanLike, moving: ScanLike) -> None:
        """Save a PNG figure that overlays the scans before and after alignment, with the Jacobian.

        Args:
            path: The output file, which must end in .png.
            fixed: The fixed scan: a path, a `Scan`, a tensor or an array.
            moving: The moving scan, in any of the same forms.

        Raises:
            stn.InputError: If `path` has another suffix, or if a scan can't be read or is not in
                the alignment's coordinate system.
        """
        # This import is deferred because Matplotlib is slow to load.
        from stn.registration._overlay import draw_overlay

        target, grid = output_file("path", os.fspath(path), (".png",)), self._grid("fixed")
        reference = in_world_of(grid, as_scan("fixed", fixed), "fixed", "the alignment's scan")
        if reference.size != grid.size or not reference.affine.allclose(grid.affine):
            reference = _sampling.resample(reference, [identity(grid.ndim)], grid)
        pair = self._before_and_after(as_scan("moving", moving))
        draw_overlay(target, reference, *pair, self._shared_jacobian)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the alignment in a folder, which `load_alignment` can read.

        This writes `alignment.json` and a transform file for ITK and ANTs: `forward.mat` for an
        affine alignment, and `forward.nii.gz` otherwise. An alignment that was saved in the folder
        earlier is replaced, but other files are never replaced.

        Args:
            folder: The output folder. It is created if necessary.

        Raises:
            stn.InputError: If the folder has a transform file but no `alignment.json`, or if the
                fixed grid is unknown.
        """
        path = Path(folder).expanduser()
        holds_alignment = (path / DESCRIPTION_FILE).is_file()
        for name in () if holds_alignment else FILES:
            if (path / name).exists():
                raise InputError(
                    f"{path / name} exists and is not part of a saved alignment; "
                    "move it, or save to another folder"
                )
        with Outputs(overwrite=holds_alignment).writing(path, FILES) as scratch:
            self._write(scratch)

    def __repr__(self) -> str:
        kind = "linear" if self.is_linear else "deformable"
        return f"Alignment({kind}, fixed={self._grids['fixed']}, moving={self._grids['moving']})"

    def _grid(self, side: str) -> VoxelGrid:
        if (grid := self._grids[side]) is None:
            name = self._side_names[side == "moving"]
            raise InputError(
                f"ITK transform files don't store the grid of the {name} scan; "
                f"pass that scan as {name}="
            )
        return grid

    @functools.cached_property
    def _shared_jacobian(self) -> Scan:
        """The cached result of `jacobian`, for `evaluate` and `save_overlay`. Do not modify it."""
        return self.jacobian()

    def _before_and_after(self, moving: Scan) -> tuple[Scan, Scan]:
        """Resample a scan onto the fixed grid, without and with the alignment."""
        after, fixed, grid = self.apply(moving, False), self._grid("fixed"), self._grids["moving"]
        steps = identity_steps(fixed, grid or moving._grid)
        return Alignment(steps, fixed, grid, fill=self._fill).apply(moving, False), after

    def _inverse_errors(self, points: Tensor, mapped: Tensor) -> Tensor:
        """Map the `mapped` points back, and return their distances from the original `points`.

        Distances of up to 0.1 voxels become 0. The distances are measured only if this alignment
        came from `inverse` and has a deformation. Any other alignment is exact, and gives zeros.
        """
        errors, grid = points.new_zeros(len(points)), self._grids["fixed"] or self._grids["moving"]
        known = mapped.isfinite().all(-1)
        if self.is_linear or self._side_names[0] == "fixed" or grid is None or not known.any():
            return errors
        returned = _transform_points(inverted(self._steps), mapped[known])
        errors[known] = (returned - points[known]).norm(dim=-1)
        return errors.where(errors > 0.1 * grid.spacing.min(), 0)

    def _warn_of_inverse_errors(self, points: Tensor, mapped: Tensor) -> None:
        errors = self._inverse_errors(points, mapped)
        if missed := int(errors.count_nonzero()):
            warnings.warn(
                f"{missed:,} of {len(points):,} points have no exact match under the inverse "
                "transform, because the displacement field folds or ends there; their error is up "
                f"to {errors.max():.3g} in world units",
                RegistrationWarning,
                stacklevel=4,
            )

    def _write(self, folder: Path) -> None:
        fixed, moving = self._grid("fixed"), self._grids["moving"]
        steps = [_itk.to_itk(fixed).inverse(), *self._steps, _itk.to_itk(moving or fixed)]
        # Only an affine alignment is written as a matrix. Any other is written as a displacement
        # field. This includes a projective alignment, because ITK has no projective transform.
        is_matrix = self.is_linear and is_affine(self.matrix)
        if is_matrix:
            _itk.write_matrix(folder / MATRIX_FILE, linear_part(steps))
        else:
            # ITK reads a field of size (X, Y, 1) as 2D, so write the field of a single slice with
            # the size (X, Y, 2).
            size = (*fixed.size[:-1], max(fixed.size[-1], 2))
            grid = dataclasses.replace(fixed, size=size)
            shifts = _sampling.displacements_of(steps, _itk.in_itk_world(grid))
            _itk.write_field(folder / FIELD_FILE, shifts, grid)
        description = {
            "format": FORMAT_VERSION,
            "forward": MATRIX_FILE if is_matrix else FIELD_FILE,
            "matrix": self.matrix.tolist(),
            "fixed": fixed.to_dict(),
            "moving": moving and moving.to_dict(),
            "report": self.report and dataclasses.asdict(self.report),
        }
        write_text(folder / DESCRIPTION_FILE, json.dumps(description))


def _transform_points(steps: Sequence[TransformStep], points: Tensor) -> Tensor:
    for step in steps:
        if isinstance(step, Tensor):
            points = apply_matrix(step, points)
        else:
            # If the field is on a GPU, convert the points to the field's dtype, because the GPU may
            # not support float64.
            on_gpu = step.coefficients.device.type != "cpu"
            points = (
                points.to(step.coefficients.dtype).to(step.coefficients.device)
                if on_gpu
                else points
            )
            points = step.to_input(points[None])[0].cpu().double()
    return points
