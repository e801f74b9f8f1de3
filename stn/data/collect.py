"""The one loop that decodes, checks and digests samples, whatever they are read for."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from stn._base.errors import InputError, list_briefly
from stn._base.memory import require_memory
from stn.data.collection import Collection, Part
from stn.data.preprocessing import Extent, Preprocessing, Reading, batch_bytes
from stn.data.readers.base import Decoded
from stn.data.readers.image import DecodedImage
from stn.data.samples import Samples
from stn.data.sources.files import Files
from stn.data.splits.copies import sketches_of

log = logging.getLogger(__name__)

_LARGEST_UNASKED_SIDE = 512  # of files, which are held at their own size until all are scanned
_FEWEST_LEVELS = 64  # in the top byte of 16-bit color


class Scan(NamedTuple):
    """How to go through the samples.

    Attributes:
        learns: whether they are training samples, which set the value range if none is given.
        traces: whether to take each one's digest and sketch.
        prefix: of the keys that messages name.
    """

    cache_mb: float = 256
    batch_size: int = 1
    skip_unreadable: bool = False
    learns: bool = True
    traces: bool = True
    prefix: str = "data."


class _Run(NamedTuple):
    """Samples that were decoded at once."""

    indices: Sequence[int]
    decoded: Decoded  # shrunk
    digests: list[bytes]
    thumbnails: np.ndarray | None


def collect(
    main: Samples, others: Mapping[str, Samples], target: Preprocessing, scan: Scan
) -> Collection:
    """`others` are splits that are kept elsewhere. They are preprocessed like `main`."""
    first, target = _collect_part(main, target, scan)
    later = scan._replace(learns=False)
    rest = {split: _collect_part(own, target, later)[0] for split, own in others.items()}
    return Collection(first, rest, target)


def _collect_part(
    samples: Samples, target: Preprocessing, scan: Scan
) -> tuple[Part, Preprocessing]:
    """Also the target, with all that it left to the data filled in."""
    store, budget = samples.store, 0 if samples.store.is_random else scan.cache_mb * 2**20
    traces = scan.traces and not (store.is_published or store.is_random)
    findings, problems, kept = _Findings(samples, target), [], []
    for run in _decoded_runs(samples, target, scan, traces):
        if isinstance(run, InputError):
            problems.append(str(run))
            continue
        findings.add(run)
        # Projected to the whole set, so that a large one is never held in part.
        if findings.nbytes / len(findings.indices) * len(samples) <= budget:
            kept.append(run.decoded)
    _report_unreadable(problems, len(samples), scan)
    if problems and isinstance(store, Files):
        store = Files([store.paths[i] for i in findings.indices])
        values = [samples.values[i] for i in findings.indices]
        samples = samples.take(findings.indices, values, store)

    target, own = findings.settle(scan)
    samples = replace(samples, sizes=findings.sizes, orientations=findings.orientations)
    samples.incomplete, samples.form = findings.incomplete, target.form
    samples.input_size, samples.view = own.image_size or (), partial(findings.kind.view, own)
    part = Part(samples, own, as_floats=len(findings.storages) > 1)
    if traces:
        part.digests, part.sketches = findings.traces(own)
    first = part.decode([0])[0]
    if len(samples) * first.nbytes <= budget:
        runs = store.runs(range(len(samples)), target)
        part.images = first.new_empty(len(samples), *first.shape[1:])
        is_whole = len(kept) == len(runs)
        for indices in reversed(runs):
            decoded = kept.pop() if is_whole else store.decode(indices, own)
            part.images[indices[0] : indices[-1] + 1] = part.tensor(decoded)
    return part, target


def _decoded_runs(
    samples: Samples, target: Preprocessing, scan: Scan, traces: bool
) -> Iterator[_Run | InputError]:
    """In order, and in bounded memory. All is decoded, as nothing less finds a truncated file."""
    store, are_files = samples.store, isinstance(samples.store, Files)

    def read(indices: Sequence[int]) -> _Run | InputError:
        try:
            decoded = store.decode(indices, target)
            size = target.size_for(len(decoded.size))
        except InputError as error:
            if not are_files:
                raise
            return InputError(str(error))  # the traceback would keep its pixels
        if are_files and not size and max(decoded.size) > _LARGEST_UNASKED_SIDE:
            raise _needs_size(samples, indices[0])
        if size and indices[0] < 32:  # before the first samples are made too large to hold
            batch = min(scan.batch_size, len(samples))
            what = f"data.image_size={list(size)}, with {batch} samples in a batch,"
            needed = batch_bytes(batch, [decoded.channels, *size])
            require_memory(needed, what, "lower it, or data.batch_size")
        shrunk = decoded.shrunk(target)
        if not traces:
            return _Run(indices, shrunk, [], None)
        thumbnails = (shrunk if target.resize == "stretch" else decoded).thumbnails()
        return _Run(indices, shrunk, decoded.digests(), thumbnails)

    runs = store.runs(range(len(samples)), target)
    threads = min(torch.get_num_threads(), os.cpu_count() or 1, 8)
    bar = tqdm(total=len(runs), desc="Reading", delay=1, leave=False, disable=None)
    with ThreadPoolExecutor(threads) as pool, bar:
        step = 32 * threads if are_files else 1  # a user's data set may not be safe in threads
        for start in range(0, len(runs), step):
            window = runs[start : start + step]
            groups = [window[i : i + 16] for i in range(0, len(window), 16)]
            each = (pool.map if are_files else map)(lambda group: list(map(read, group)), groups)
            yield from itertools.chain.from_iterable(each)
            bar.update(len(window))


class _Findings:
    """What the scan has learned of the samples so far."""

    def __init__(self, samples: Samples, target: Preprocessing) -> None:
        self._samples, self._target = samples, target
        self.indices: list[int] = []
        self.sizes: list[tuple[int, ...]] = []
        self.orientations: list[int] = []
        self.storages: set[object] = set()
        self.kind: type[Decoded] = DecodedImage
        self.nbytes = 0
        self.incomplete = False
        self._split_of = {i: split for split, own in samples.splits.items() for i in own.tolist()}
        self._extents: dict[str | None, Extent] = {}
        self._channels: set[int] = set()
        self._all_gray, self._top_byte = True, -1
        self._digests: list[bytes] = []
        self._thumbnails: list[np.ndarray] = []  # until there are enough to sketch at once
        self._sketches: list[Tensor] = []
        self._is_unranged: list[bool] = []

    def add(self, run: _Run) -> None:
        decoded, count = run.decoded, len(run.indices)
        if not self._target.image_size and self.sizes and decoded.size != self.sizes[0]:
            raise _needs_size(self._samples, run.indices[0])
        self.indices += run.indices
        self.sizes += [decoded.size] * count
        self.orientations += [decoded.orientation] * count
        self.storages.add(decoded.storage)
        self.kind = type(decoded)
        self.nbytes += decoded.nbytes
        self.incomplete |= decoded.missing is not None
        self._channels.add(decoded.channels)
        self._all_gray = self._all_gray and not self._target.channels and decoded.shows_gray()
        if decoded.top_byte is not None:
            self._top_byte = max(self._top_byte, decoded.top_byte)
        if decoded.extent:
            split = self._split_of.get(run.indices[0])
            self._extents[split] = decoded.extent.including(self._extents.get(split))
        if run.thumbnails is not None:
            self._digests += run.digests
            if len(self._thumbnails) >= 1024:
                self._sketch()
            self._thumbnails.append(run.thumbnails)
            self._is_unranged += [decoded.extent is not None] * count

    def settle(self, scan: Scan) -> tuple[Preprocessing, Preprocessing]:
        """The model's preprocessing, and that of these samples, whose range may be another."""
        target, source, key = self._target, self._samples.source, f"{scan.prefix}value_range"
        if 0 <= self._top_byte < _FEWEST_LEVELS and target.strict:
            raise InputError(
                f"only the top 8 bits of 16-bit color can be read, which leaves the pictures of "
                f"{source} {self._top_byte + 1} levels; save them as a .npy array, or scaled up"
            )
        target = replace(
            target,
            channels=target.channels or (min if self._all_gray else max)(self._channels),
            image_size=target.size_for(len(self.sizes[0])) or self.sizes[0],
        )
        extents = self._extents.values()
        extent = reduce(Extent.including, extents) if extents else None
        if scan.learns:
            reading = Reading(not target.value_range, self.kind is DecodedImage)
            span = target.value_range or (extent.usual_range() if extent else None)
            target = replace(target, value_range=span, reading=reading)
        if extent is None:
            return target, target
        fitted = target if scan.learns else target.ranged_for(extent, source, key)
        for split, own in self._extents.items():
            exact = replace(fitted, reading=fitted.reading._replace(inferred_range=False))
            exact.ranged_for(own, f"the {split} split of {source}" if split else source, key)
        return target, fitted

    def _sketch(self) -> None:
        self._sketches.append(sketches_of(torch.from_numpy(np.concatenate(self._thumbnails))))
        self._thumbnails = []

    def traces(self, target: Preprocessing) -> tuple[np.ndarray, Tensor]:
        black, white = target.value_range or (0, 1)
        self._sketch()
        sketches = torch.cat(self._sketches)
        sketches[torch.tensor(self._is_unranged)] /= white - black
        return np.frombuffer(b"".join(self._digests), "<i8"), sketches


def _needs_size(samples: Samples, index: int) -> InputError:
    return InputError(
        f"set data.image_size, for example to 64: the samples differ in size or are over "
        f"{_LARGEST_UNASKED_SIDE} pixels a side ({samples.where(index)})"
    )


def _report_unreadable(problems: Sequence[str], total: int, scan: Scan) -> None:
    """Name the files that could not be read, and stop unless the user asked to go on."""
    if problems and (not scan.skip_unreadable or len(problems) == total):
        advice = f" (mend them, or leave them out with {scan.prefix}skip_unreadable=true)"
        raise InputError(
            f"{len(problems):,} of {total:,} files cannot be read"
            f"{'' if scan.skip_unreadable else advice}:\n  " + list_briefly(problems, 100, "\n  ")
        )
    for problem in problems:
        log.warning("Skipping %s", problem)
