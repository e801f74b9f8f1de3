"""The global search for a rough alignment of two images.

It tries a series of initial transforms, beginning with those that are fastest to compute. It stops
when one of them leads to a convincing match.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stn.registration._solve.correlate import find_peaks, rotations, tilts
from stn.registration._solve.evidence import Evidence, evidence_for
from stn.registration._solve.inputs import Views
from stn.registration._solve.landmarks import Landmarks
from stn.registration._solve.linear import BFGS, generators_of
from stn.registration._solve.measures import METRIC_CLASSES
from stn.registration._solve.poses import distances, find_start
from stn.registration._solve.pyramid import PyramidPair, tangent

# The search skips the pyramid levels that have fewer than `_SEARCH_SIDE[ndim] ** ndim` voxels, as
# they are too coarse. The finest level is never skipped.
_SEARCH_SIDE = {2: 18, 3: 12}
_ZOOM_STEP = 0.84
# Thresholds on `Evidence.significance`, the z-score of the match between two images. The thresholds
# are high because the search keeps the best of many transforms, and the best score is several
# standard deviations above chance even for unrelated images.
CONVINCING = 12.0
_PLAUSIBLE = 4.0
_HOPELESS = 2.0
# The search ends at once if a match exceeds both this `agreement` and this `significance`.
_SURE = Evidence(0.7, 30.0)
# A new matrix replaces the best one so far only if its `significance` is more than `_MARGIN` times
# as high. This favors the simpler matrices, which are tried first.
_MARGIN = 1.1
# A second rotation is tried if its correlation peak is at least this fraction of the best one's.
_RIVAL = 0.7
# After an affine fit, two people's outlines differ by about this fraction of the image's side.
_OUTLINE_MARGIN = 0.025


def fit_coarse(
    pair: PyramidPair,
    matrix: np.ndarray,
    transform: str,
    metric: str,
    depths: Sequence[int],
    landmarks: Landmarks | None = None,
    tolerance: float = 0.1,
) -> np.ndarray:
    """Optimize `matrix` on the pyramid levels that `depths` selects, coarsest first.

    Each depth is a number of levels, counted from `evaluation_level` (the level on which alignments
    are scored). Depth 0 is that level itself, and depth 1 is the next coarser level. The fit on a
    level ends with a step that is shorter than `tolerance` voxels.
    """
    view, reorder = pair.on_smaller(matrix)
    top = view.fixed.coarsest_with(_SEARCH_SIDE[pair.ndim])
    generators = generators_of(transform, view.fixed[top])
    penalty = landmarks.penalty(reorder) if landmarks else None
    optimizer = BFGS(reorder(matrix), generators, METRIC_CLASSES[metric], penalty)
    for level in sorted({min(view.evaluation_level + x, top) for x in depths}, reverse=True):
        # If the optimizer changes the matrix a lot, run it again on this level, because the region
        # in which the images overlap has then changed.
        for _ in range(3):
            if optimizer.run(*view.at(level, optimizer.matrix), 15, tolerance) < 1.5:
                break
    return reorder(optimizer.matrix)


def _best_peaks(
    pair: PyramidPair, linear: np.ndarray, zooms: Sequence[float], count: int, floor: float = 0
) -> list[np.ndarray]:
    """Return the `count` initial matrices with the highest cross-correlation peaks.

    Each matrix in `linear` is tried with each factor in `zooms`, and with that factor's reciprocal.
    Peaks below `floor` times the highest one are left out.
    """
    zooms = sorted({*zooms, *(1 / zoom for zoom in zooms)})
    peaks = [peak for zoom in zooms for peak in find_peaks(pair, linear, zoom)]
    peaks = sorted(peaks, key=lambda peak: -peak[0])[:count]
    return [matrix for score, matrix in peaks if score >= floor * peaks[0][0]]


def _whole_object_pose(pair: PyramidPair, may_scale: bool, wide: bool) -> np.ndarray:
    view, reorder = pair.on_smaller(np.eye(pair.ndim + 1))
    level = view.fixed.coarsest_with(_SEARCH_SIDE[pair.ndim])
    return reorder(find_start(view.fixed, view.moving, level, may_scale, wide))


def _rounds(
    pair: PyramidPair, whole: PyramidPair, transform: str
) -> Iterator[Iterable[np.ndarray]]:
    """Yield groups of initial matrices. The likeliest and cheapest groups come first."""
    ndim, may_scale = pair.ndim, transform not in ("translation", "rigid")

    # These two are generators, so that their work is done only if the search gets that far.
    def unrotated() -> Iterator[np.ndarray]:
        yield np.eye(ndim + 1)
        yield from _best_peaks(pair, np.eye(ndim)[None], [1], 1)

    def pose() -> Iterator[np.ndarray]:
        yield _whole_object_pose(whole, may_scale, wide=False)

    yield unrotated()
    if transform == "translation":
        return
    every_angle = rotations(range(0, 360, 10))
    peaks = _best_peaks(pair, every_angle, [1], 2, _RIVAL) if ndim == 2 else []
    if peaks and all(np.trace(peak[:2, :2]) > 2 * np.cos(np.radians(15)) for peak in peaks):
        # No rotation correlates nearly as well as none, so the search may end without `pose`.
        yield from (peaks, pose())
    else:
        yield itertools.chain(peaks, pose())
    if ndim == 2 and may_scale:
        for powers in ((1, 2), (3, 4), (5, 6), (7, 8)):
            yield _best_peaks(pair, every_angle, [_ZOOM_STEP**power for power in powers], 3)
            if powers[0] == 3 and transform != "similarity":
                yield _best_peaks(pair, tilts(1.25), [1, 0.8], 3)
        for factor in (1.55, 1.9) if transform != "similarity" else ():
            yield _best_peaks(pair, tilts(factor), [1, 0.8, 0.62, 0.5], 5)
    yield [_whole_object_pose(pair, may_scale, wide=True)]


def search(views: Views, transform: str, metric: str) -> np.ndarray:
    """Return the matrix that best aligns the two images at low resolution.

    An image may have a surround: a constant region along its border, such as padding. The edge of
    a surround can mislead the search, so the surrounds are masked out at first. If no convincing
    match is found, that edge may be all that the images share. The search is then repeated on the
    unmasked images, unless both surrounds cover the same voxels.
    """
    matrix, is_found = _search_in(views.interior, views, transform, metric)
    if is_found or views.interior is views.whole or views.has_fixed_surround:
        return matrix
    other = _search_in(views.whole, views, transform, metric)[0]
    return max(matrix, other, key=lambda x: evidence_for(views.whole, x).significance)


def _search_in(
    pair: PyramidPair, views: Views, transform: str, metric: str
) -> tuple[np.ndarray, bool]:
    """Return the matrix that best aligns `pair` at low resolution, and a success flag.

    The flag is true if the images match well enough to accept the matrix without further search.
    """
    best, evidence = np.eye(pair.ndim + 1), Evidence(0.0, 0.0)
    # A volume's full resolution is too slow for trying several matrices. `MatrixStage.find` fits
    # only the best one there.
    stays_coarse = pair.ndim == 3 and pair.evaluation_level == 0
    fixed = pair.fixed[pair.evaluation_level + stays_coarse]
    rough = "affine" if transform == "projective" else transform
    for number, starts in enumerate(_rounds(pair, views.whole, transform)):
        for start in starts:
            nearby = tangent(best, fixed.center)
            if evidence.significance > _PLAUSIBLE and distances(start, nearby, fixed) < 3:
                continue  # This initial matrix is close to `best`, so it would converge to `best`.
            matrix = fit_coarse(pair, start, rough, metric, [1])
            if evidence.significance > _PLAUSIBLE and distances(matrix, nearby, fixed) < 1:
                continue
            found = evidence_for(pair, matrix)
            if found.significance < max(_HOPELESS, evidence.significance / 2):
                continue
            if not stays_coarse:
                matrix = fit_coarse(pair, matrix, transform, metric, [0])
                found = evidence_for(pair, matrix)
            if found.significance > _MARGIN * evidence.significance:
                best, evidence = matrix, found
            if min(np.subtract(evidence, _SURE)) > 0:
                return best, True
        # Go on to the second round even if the match is convincing. The first round tries no
        # rotations, and a nearly symmetric object may match even better when it is rotated.
        if number == 0:
            continue
        # Accept a high significance. Scans of two different people never match that well, so also
        # accept a lower one if the outlines of the objects coincide. In that case neither image is
        # a zoom or a crop of the other, so the remaining initial matrices need not be tried. The
        # better the edges match, the less exactly the outlines must.
        margin = _OUTLINE_MARGIN if evidence.significance > 2 * _PLAUSIBLE else 0
        if evidence.significance > CONVINCING or (
            evidence.significance > _PLAUSIBLE
            and views.shows_whole_object
            and views.outlines_match(best, margin)
        ):
            return best, True
    return best, evidence.significance > CONVINCING
