"""Decodes, checks and hashes all samples before training, evaluation or prediction starts."""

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
from stn.data.collection import RootSamples, SampleCollection
from stn.data.preprocessing import Extent, Preprocessing, RangeOrigin, batch_bytes
from stn.data.readers.base import Decoded
from stn.data.readers.image import DecodedImage
from stn.data.samples import Samples
from stn.data.sources.files import Files
from stn.data.splits.duplicates import sketches_of

log = logging.getLogger(__name__)

# The longest image side that is allowed when `data.image_size` is not set. Without that setting,
# the images stay in memory at their original size until all files have been read.
_MAX_SIDE_WITHOUT_IMAGE_SIZE = 512
# Only the most significant byte of each value in a 16-bit color image is read. If that byte stays
# below this limit in the whole dataset, too few intensity levels remain and an error is raised.
_MIN_TOP_BYTE = 64


class CollectOptions(NamedTuple):
    """Options for the pass that `collect` makes over the samples.

    Attributes:
        cache_mb: The decoded samples are kept in memory if they fit in this many MiB.
        batch_size: The batch size, used to check that a batch fits in memory.
        skip_unreadable: Whether to skip unreadable files with a warning instead of failing.
        is_training: Whether these are training samples. If no range of pixel values is configured,
            the range is inferred from the training samples.
        find_duplicates: Whether to compute each sample's pixel hash and a short summary of its
            thumbnail (a "sketch"). These are used to find duplicates.
        prefix: The prefix of the config keys that error messages mention.
    """

    cache_mb: float = 256
    batch_size: int = 1
    skip_unreadable: bool = False
    is_training: bool = True
    find_duplicates: bool = True
    prefix: str = "data."


class _Chunk(NamedTuple):
    """A group of samples that were decoded in one call."""

    indices: Sequence[int]
    decoded: Decoded  # The pixels, after `Decoded.resized` has resized them.
    digests: list[bytes]
    thumbnails: np.ndarray | None


def collect(
    main: Samples,
    others: Mapping[str, Samples],
    preprocessing: Preprocessing,
    options: CollectOptions,
) -> SampleCollection:
    """Decode and check all samples, and return them as one collection.

    `main` holds the samples of `data.root`. `others` holds those of `data.val_root` and
    `data.test_root`, which get the same preprocessing as `main`.
    """
    first, preprocessing = _collect_part(main, preprocessing, options)
    later = options._replace(is_training=False)
    rest = {
        split: _collect_part(samples, preprocessing, later)[0] for split, samples in others.items()
    }
    return SampleCollection(first, rest, preprocessing)


def _collect_part(
    samples: Samples, preprocessing: Preprocessing, options: CollectOptions
) -> tuple[RootSamples, Preprocessing]:
    """Decode and check the samples of one location, such as `data.root` or `data.test_root`.

    Return the samples, and the preprocessing with every unset field filled in from the data.
    """
    store, budget = samples.store, 0 if samples.store.is_random else options.cache_mb * 2**20
    with_fingerprints = options.find_duplicates and not (store.is_published or store.is_random)
    statistics, problems, kept = _SampleStatistics(samples, preprocessing), [], []
    for chunk in _decoded_chunks(samples, preprocessing, options, with_fingerprints):
        if isinstance(chunk, InputError):
            problems.append(str(chunk))
            continue
        statistics.add(chunk)
        # Keep the pixels only if the whole dataset is likely to fit in the cache. Estimate the
        # dataset's size from the samples that have been read so far.
        if statistics.nbytes / len(statistics.indices) * len(samples) <= budget:
            kept.append(chunk.decoded)
    _report_unreadable(problems, len(samples), options)
    if problems and isinstance(store, Files):
        store = Files([store.paths[i] for i in statistics.indices])
        values = [samples.values[i] for i in statistics.indices]
        samples = samples.take(statistics.indices, values, store)

    preprocessing, part_preprocessing = statistics.resolve(options)
    samples = replace(samples, sizes=statistics.sizes, orientations=statistics.orientations)
    samples.incomplete, samples.form = statistics.incomplete, preprocessing.form
    samples.input_size, samples.view = (
        part_preprocessing.image_size or (),
        partial(statistics.kind.view, part_preprocessing),
    )
    part = RootSamples(samples, part_preprocessing, as_floats=len(statistics.storages) > 1)
    if with_fingerprints:
        part.digests, part.sketches = statistics.digests_and_sketches(part_preprocessing)
    first = part.decode([0])[0]
    if len(samples) * first.nbytes <= budget:
        chunks = store.chunks(range(len(samples)), preprocessing)
        part.images = first.new_empty(len(samples), *first.shape[1:])
        all_kept = len(kept) == len(chunks)
        for indices in reversed(chunks):
            decoded = kept.pop() if all_kept else store.decode(indices, part_preprocessing)
            part.images[indices[0] : indices[-1] + 1] = part.tensor(decoded)
    return part, preprocessing


def _decoded_chunks(
    samples: Samples, preprocessing: Preprocessing, options: CollectOptions, with_fingerprints: bool
) -> Iterator[_Chunk | InputError]:
    """Decode the samples, and yield them in order, in small groups.

    For an unreadable file, yield an `InputError` instead. Only a limited number of samples are in
    memory at a time. Every file is decoded completely, because reading only its header would not
    reveal that it is truncated.
    """
    store, are_files = samples.store, isinstance(samples.store, Files)

    def read(indices: Sequence[int]) -> _Chunk | InputError:
        try:
            decoded = store.decode(indices, preprocessing)
            size = preprocessing.size_for(len(decoded.size))
        except InputError as error:
            if not are_files:
                raise
            # Return a new error, because the traceback of `error` would keep the decoded pixels in
            # memory.
            return InputError(str(error))
        if are_files and not size and max(decoded.size) > _MAX_SIDE_WITHOUT_IMAGE_SIZE:
            raise _image_size_error(samples, indices[0])
        # Check that a batch at `data.image_size` fits in memory, before resizing allocates it. The
        # memory needed rarely varies between samples, so check only the first 32 samples.
        if size and indices[0] < 32:
            batch = min(options.batch_size, len(samples))
            what = f"data.image_size={list(size)}, with {batch} samples in a batch,"
            needed = batch_bytes(batch, [decoded.channels, *size])
            require_memory(needed, what, "lower data.image_size or data.batch_size")
        resized = decoded.resized(preprocessing)
        if not with_fingerprints:
            return _Chunk(indices, resized, [], None)
        thumbnails = (resized if preprocessing.resize == "stretch" else decoded).thumbnails()
        return _Chunk(indices, resized, decoded.digests(), thumbnails)

    chunks = store.chunks(range(len(samples)), preprocessing)
    threads = min(torch.get_num_threads(), os.cpu_count() or 1, 8)
    bar = tqdm(total=len(chunks), desc="Reading", delay=1, leave=False, disable=None)
    with ThreadPoolExecutor(threads) as pool, bar:
        # Use the thread pool only if the samples are individual files. Other data, such as the
        # user's torch dataset, may not be thread-safe.
        step = 32 * threads if are_files else 1
        for start in range(0, len(chunks), step):
            window = chunks[start : start + step]
            groups = [window[i : i + 16] for i in range(0, len(window), 16)]
            results = (pool.map if are_files else map)(lambda group: list(map(read, group)), groups)
            yield from itertools.chain.from_iterable(results)
            bar.update(len(window))


class _SampleStatistics:
    """Accumulates the sizes, channels, value ranges and hashes of the samples decoded so far."""

    def __init__(self, samples: Samples, preprocessing: Preprocessing) -> None:
        self._samples, self._preprocessing = samples, preprocessing
        self.indices: list[int] = []
        self.sizes: list[tuple[int, ...]] = []
        self.orientations: list[int] = []
        self.storages: set[object] = set()
        self.kind: type[Decoded] = DecodedImage
        self.nbytes = 0
        self.incomplete = False
        self._split_of = {
            i: split for split, indices in samples.splits.items() for i in indices.tolist()
        }
        self._extents: dict[str | None, Extent] = {}
        self._channels: set[int] = set()
        self._all_gray, self._top_byte = True, -1
        self._digests: list[bytes] = []
        # Thumbnails are collected here, and then reduced in batches to short vectors ("sketches").
        self._thumbnails: list[np.ndarray] = []
        self._sketches: list[Tensor] = []
        self._needs_scaling: list[bool] = []

    def add(self, chunk: _Chunk) -> None:
        decoded, count = chunk.decoded, len(chunk.indices)
        if not self._preprocessing.image_size and self.sizes and decoded.size != self.sizes[0]:
            raise _image_size_error(self._samples, chunk.indices[0])
        self.indices += chunk.indices
        self.sizes += [decoded.size] * count
        self.orientations += [decoded.orientation] * count
        self.storages.add(decoded.storage)
        self.kind = type(decoded)
        self.nbytes += decoded.nbytes
        self.incomplete |= decoded.missing is not None
        self._channels.add(decoded.channels)
        self._all_gray = self._all_gray and not self._preprocessing.channels and decoded.is_gray()
        if decoded.top_byte is not None:
            self._top_byte = max(self._top_byte, decoded.top_byte)
        if decoded.extent:
            split = self._split_of.get(chunk.indices[0])
            self._extents[split] = decoded.extent.including(self._extents.get(split))
        if chunk.thumbnails is not None:
            self._digests += chunk.digests
            if len(self._thumbnails) >= 1024:
                self._sketch()
            self._thumbnails.append(chunk.thumbnails)
            self._needs_scaling += [decoded.extent is not None] * count

    def resolve(self, options: CollectOptions) -> tuple[Preprocessing, Preprocessing]:
        """Fill in any unset channel count, image size or value range by looking at the samples.

        Return two `Preprocessing` objects. The first is the one to store with the model. The second
        is the one to apply to these samples. The two can differ in their value range, for example
        if the model was trained on floats and these samples are uint8.
        """
        preprocessing, source, key = (
            self._preprocessing,
            self._samples.source,
            f"{options.prefix}value_range",
        )
        if 0 <= self._top_byte < _MIN_TOP_BYTE and preprocessing.strict:
            raise InputError(
                "only the top 8 bits of 16-bit color can be read, which leaves the images of "
                f"{source} with only {self._top_byte + 1} intensity levels; save them as a .npy "
                "array, or scale their values up to the full 16-bit range"
            )
        preprocessing = replace(
            preprocessing,
            channels=preprocessing.channels or (min if self._all_gray else max)(self._channels),
            image_size=preprocessing.size_for(len(self.sizes[0])) or self.sizes[0],
        )
        extents = self._extents.values()
        extent = reduce(Extent.including, extents) if extents else None
        if options.is_training:
            reading = RangeOrigin(not preprocessing.value_range, self.kind is DecodedImage)
            span = preprocessing.value_range or (extent.usual_range() if extent else None)
            preprocessing = replace(preprocessing, value_range=span, reading=reading)
        if extent is None:
            return preprocessing, preprocessing
        fitted = (
            preprocessing
            if options.is_training
            else preprocessing.with_range_for(extent, source, key)
        )
        for split, split_extent in self._extents.items():
            exact = replace(fitted, reading=fitted.reading._replace(inferred_range=False))
            exact.with_range_for(
                split_extent, f"the {split} split of {source}" if split else source, key
            )
        return preprocessing, fitted

    def _sketch(self) -> None:
        self._sketches.append(sketches_of(torch.from_numpy(np.concatenate(self._thumbnails))))
        self._thumbnails = []

    def digests_and_sketches(self, preprocessing: Preprocessing) -> tuple[np.ndarray, Tensor]:
        """Return each sample's pixel hash, and a short vector that summarizes its thumbnail.

        The vectors ("sketches") are scaled so that the difference between black and white is 1.
        """
        black, white = preprocessing.value_range or (0, 1)
        self._sketch()
        sketches = torch.cat(self._sketches)
        sketches[torch.tensor(self._needs_scaling)] /= white - black
        return np.frombuffer(b"".join(self._digests), "<i8"), sketches


def _image_size_error(samples: Samples, index: int) -> InputError:
    return InputError(
        "set data.image_size, for example to 64: the samples differ in size, or have a side "
        f"longer than {_MAX_SIDE_WITHOUT_IMAGE_SIZE} pixels ({samples.where(index)})"
    )


def _report_unreadable(problems: Sequence[str], total: int, options: CollectOptions) -> None:
    """Raise an error that lists the unreadable files, if there are any.

    If `options.skip_unreadable` is set and at least one file is readable, only log warnings.
    """
    if problems and (not options.skip_unreadable or len(problems) == total):
        advice = f" (fix them, or leave them out with {options.prefix}skip_unreadable=true)"
        raise InputError(
            f"{len(problems):,} of {total:,} files cannot be read"
            f"{'' if options.skip_unreadable else advice}:\n  "
            + list_briefly(problems, 100, "\n  ")
        )
    for problem in problems:
        log.warning("Skipping %s", problem)
