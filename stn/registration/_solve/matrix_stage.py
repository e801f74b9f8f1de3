"""The linear stage of registration: finding a coarse matrix, and refining it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stn.registration._solve.deform import warp_moving
from stn.registration._solve.evidence import GOOD_AGREEMENT, evidence_for
from stn.registration._solve.inputs import Views
from stn.registration._solve.intensities import fit_intensity_map
from stn.registration._solve.landmarks import Landmarks
from stn.registration._solve.linear import BFGS, generators_of
from stn.registration._solve.measures import METRIC_CLASSES, Correlation
from stn.registration._solve.nuisance import denoised
from stn.registration._solve.pyramid import PyramidPair, scale_at, tangent
from stn.registration._solve.schedule import Schedule, steps_for
from stn.registration._solve.search import CONVINCING, fit_coarse, search

# Two images of one contrast correlate at least this well inside their subjects, noise aside.
_SAME_CONTRAST = 0.95


@dataclass(frozen=True)
class MatrixStage:
    views: Views
    metric: str
    schedule: Schedule
    landmarks: Landmarks | None

    def _fit(self, pair: PyramidPair, matrix: np.ndarray, group: str, depth: int) -> np.ndarray:
        depths = range(depth + 1)
        return fit_coarse(pair, matrix, group, self._coarse_metric, depths, self.landmarks)

    @property
    def _coarse_metric(self) -> str:
        return "lncc" if self.metric == "auto" else self.metric

    def find(self, group: str, start: np.ndarray | None) -> tuple[PyramidPair, np.ndarray]:
        """Return the two image pyramids to optimize on, and a matrix that roughly aligns them.

        `group` names the type of matrix, such as "affine". `start` is an optional initial matrix.
        """
        views = self.views
        if start is None and self.landmarks:
            start = self.landmarks.fit(group, views.whole.fixed.finest)
        if start is not None:
            pair = views.for_fitting(start)
            return pair, self._fit(pair, start, group, depth=2)
        matrix = search(views, group, self._coarse_metric)
        pair = views.for_fitting(matrix)
        if pair is not views.interior or (pair.ndim == 3 and pair.evaluation_level == 0):
            matrix = self._fit(pair, matrix, group, depth=1)
        return pair, self._extend(pair, matrix) if group == "projective" else matrix

    def _extend(self, pair: PyramidPair, matrix: np.ndarray) -> np.ndarray:
        """Optimize a projective matrix further while it matches the images only in part.

        The search starts from affine matrices and stops at the first convincing match. With a
        strong perspective, that match may cover only a part of the image.
        """
        needed = CONVINCING
        for _ in range(4):
            found = evidence_for(pair, matrix)
            if found.significance <= needed or found.agreement > GOOD_AGREEMENT:
                break
            # The matching part grows by very short steps at first, so the tolerance must be small.
            matrix = fit_coarse(
                pair, matrix, "projective", self._coarse_metric, [0, 1], self.landmarks, 0.02
            )
            needed = found.significance
        return matrix

    def simplify(self, pair: PyramidPair, matrix: np.ndarray) -> tuple[str, np.ndarray]:
        """Replace a projective matrix with an affine one, if the projective terms are not needed.

        The projective matrix is kept if it aligns the images well. It is also kept if it aligns
        them clearly better than an affine fit does. Return the type of the chosen matrix
        (`"projective"` or `"affine"`), and that matrix.
        """
        projective = evidence_for(pair, matrix)
        if projective.agreement > GOOD_AGREEMENT:
            return "projective", matrix
        affine = tangent(matrix, pair.fixed.finest.center)
        needed = projective.significance / 1.15
        if evidence_for(pair, affine).significance < needed:
            affine = self._fit(pair, affine, "affine", depth=1)
        if evidence_for(pair, affine).significance < needed:
            return "projective", matrix
        return "affine", affine

    def _subjects_differ(self, matrix: np.ndarray) -> bool:
        """Return whether the contrast differs inside subjects that lie on a uniform background.

        Such a background makes two images correlate well, whatever their subjects' contrasts.
        """
        interior = self.views.interior
        if interior is self.views.whole or self.views.noise_blur:
            return False
        fixed, moving = interior.at(interior.evaluation_level, matrix)
        warped, weights = warp_moving(fixed, moving, matrix)
        if not weights.any():
            return False
        return Correlation(fixed, weights).score_and_gradient(warped)[0] < _SAME_CONTRAST

    def _fine_metric(self, pair: PyramidPair, matrix: np.ndarray, group: str) -> str:
        if self.metric != "auto":
            return self.metric
        pair, reorder = pair.on_smaller(matrix)
        given, matrix = matrix, reorder(matrix)
        fixed, moving = pair.at(pair.evaluation_level, matrix)
        rescaling = fit_intensity_map(fixed, *warp_moving(fixed, moving, matrix))
        mismatch = 1 - evidence_for(pair, matrix).agreement
        is_same_scene = mismatch < 1 - GOOD_AGREEMENT

        def mismatch_with(metric: str) -> float:
            return 1 - evidence_for(pair, fit_coarse(pair, matrix, group, metric, [0])).agreement

        # Correlation over the whole image ("ncc") is the most accurate metric on smooth or noisy
        # images. But it needs even illumination, and regions that differ between the images can
        # bias its fit. So choose it only if the illumination is even, and a trial fit keeps the
        # edges in the images aligned.
        if (
            (is_same_scene or self.views.noise_blur)
            and rescaling
            and rescaling.shading is None
            and not self._subjects_differ(given)
            and mismatch_with("ncc") < 1.05 * mismatch
        ):
            return "ncc"
        # Plain local correlation can get the scale of a very smooth image wrong.
        may_scale = group not in ("translation", "rigid")
        if may_scale and is_same_scene and mismatch_with("weighted_lncc") < mismatch / 2:
            return "weighted_lncc"
        return "lncc" if group == "projective" else "lncc+mi"

    def refine(
        self,
        pair: PyramidPair,
        matrix: np.ndarray,
        group: str,
        max_voxels: int = 2**62,
        metric: str | None = None,
    ) -> tuple[np.ndarray, str]:
        """Refine the matrix, and return it with the name of the metric that was optimized.

        Refinement moves to finer pyramid levels only while they have at most `max_voxels` voxels.

        To continue an earlier refinement, pass its `metric`. A second choice would be left to
        chance, because the trial fit can't improve a matrix that is already refined.
        """
        metric = metric or self._fine_metric(pair, matrix, group)
        view, reorder = pair.on_smaller(matrix)
        matrix, top = reorder(matrix), view.evaluation_level
        penalty = self.landmarks.penalty(reorder) if self.landmarks else None
        generators = generators_of(group, view.fixed[top])
        optimizer = BFGS(matrix, generators, METRIC_CLASSES[metric], penalty)
        # Skip the fixed image's pyramid levels whose voxels are much smaller than the moving
        # image's, because the moving image has no such fine detail to match.
        coarser = view.moving.spacing / scale_at(matrix, view.fixed.finest.center)
        last = max(
            view.fixed.level_nearest(coarser / 1.3),
            view.fixed.finest_within(max_voxels),
            self.schedule.finest_level,
        )
        for level in range(top, min(last, top) - 1, -1):
            steps = steps_for(self.schedule.linear_steps, view.fixed[level].values.numel())
            tolerance = 0.002 if level <= last else 0.02
            images = view.at(level, optimizer.matrix)
            if metric == "ncc" and level == 0 and not self.views.noise_blur:
                # Interpolation averages out the most noise halfway between voxels, which biases
                # the fit toward half-voxel shifts. Blurring first reduces that bias.
                images = denoised(images[0], 0.8), denoised(images[1], 0.8)
            optimizer.run(*images, steps, tolerance)
        return reorder(optimizer.matrix), metric
