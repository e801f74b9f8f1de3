"""Reading and downloading MNIST and Fashion-MNIST, and reading the bundled subset of MNIST."""

import gzip
import hashlib
import http.client
import io
import logging
import math
import os
import struct
import urllib.request
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stn._base.errors import InputError, first_line
from stn._base.files import atomic_write
from stn.data.columns import Column
from stn.data.samples import Samples, consecutive
from stn.data.sources.arrays import ArrayRows, Rows
from stn.data.spec import Request

log = logging.getLogger(__name__)

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
MAX_BYTES = 2**31
MAX_DOWNLOAD_BYTES = 2**27


@dataclass(frozen=True)
class IdxSet:
    """A published dataset in MNIST's IDX format.

    The checksums are of the uncompressed files, because mirrors compress them differently.
    """

    title: str
    torchvision_folder: str
    class_names: tuple[str, ...]
    sha256: tuple[str, ...]  # One checksum for each name in FILES.

    def list_samples(self, request: Request) -> Samples:
        """List the dataset's samples, and download any missing file if downloading is enabled."""
        spec, root = request.spec, request.spec.root
        folder = Path(root).expanduser() if root else cache_folder() / self.torchvision_folder
        contents = [self._find(folder, name) for name in FILES]
        published = all(
            _sha256(content) == checksum
            for content, checksum in zip(contents, self.sha256, strict=True)
            if isinstance(content, bytes)
        )
        complete_contents = []
        for name, checksum, content in zip(FILES, self.sha256, contents, strict=True):
            if isinstance(content, str):
                try:
                    if not (spec.download and spec.mirrors):
                        raise InputError("downloading is disabled")
                    if not published:
                        raise InputError("the other files in its folder are not the published ones")
                    path = folder / f"{name}.gz"
                    content = _download(path, spec.mirrors, checksum, spec.timeout or 20)
                except InputError as error:
                    raise InputError(
                        f"{self.title}: {content!s}, and {error}. Put {', '.join(FILES)} "
                        f"(uncompressed or as .gz) in {folder}, or set data.root to the folder "
                        "that holds them"
                    ) from error
            complete_contents.append(content)
        title = self.title if published else f"IDX files in {folder} (not the full {self.title})"
        return _samples_from_idx(title, complete_contents, self.class_names, published)

    def _find(self, root: Path, name: str) -> bytes | str:
        """Return the bytes of the first undamaged copy of the file `name` under `root`.

        If there is no such copy, return a string that describes the problem.
        """
        problem = f"{name} is missing"
        for folder in (root, root / self.torchvision_folder / "raw", root / "raw"):
            for stem in (name, name.replace("-idx", ".idx")):
                for path in (folder / stem, folder / f"{stem}.gz"):
                    if path.is_file():
                        try:
                            with path.open("rb") as file:
                                return _unpack(file, name)
                        except InputError as error:
                            problem = f"{path} is damaged ({error})"
                            log.warning("%s; looking for another copy", problem)
        return problem


MNIST = IdxSet(
    "MNIST",
    "MNIST",
    tuple("0123456789"),
    (
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
)
FASHION_MNIST = IdxSet(
    "Fashion-MNIST",
    "FashionMNIST",
    (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
)


def _packaged() -> list[bytes]:
    folder = Path(__file__).parent.with_name("mnist_sample")
    return [gzip.decompress((folder / f"{name}.gz").read_bytes()) for name in FILES]


def packaged_arrays(split: str) -> list[np.ndarray]:
    """Return the images and labels of the "train" or "test" split of the bundled MNIST subset."""
    contents = _packaged()
    return [_parse(content) for content in (contents[:2] if split == "train" else contents[2:])]


def list_packaged(request: Request) -> Samples:
    """List the digits of the small MNIST subset that is bundled with the package."""
    title = "the MNIST sample in the package (experiment=mnist uses the full set)"
    return _samples_from_idx(title, _packaged(), MNIST.class_names, published=True)


def cache_folder() -> Path:
    """Return the default folder for downloaded datasets."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stn" / "data"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _unpack(file: io.BufferedIOBase, name: str) -> bytes:
    """Read an IDX file, decompress it if needed, and check its size against its header."""
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if packed else file
    ndim = 3 if "idx3" in name else 1
    try:
        header = stream.read(4 + 4 * ndim)
        if len(header) < 4 + 4 * ndim or header[:4] != bytes([0, 0, 8, ndim]):
            raise InputError(f"not an IDX file of uint8 values with {ndim} axes")
        size = math.prod(struct.unpack(f">{ndim}I", header[4:]))
        if not 0 < size <= MAX_BYTES:
            raise InputError(f"its header claims {size:,} bytes; the limit is {MAX_BYTES:,}")
        body = stream.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(first_line(error)) from error
    if len(body) != size:
        raise InputError(f"the file does not hold the {size:,} bytes that its header claims")
    return header + body


def _download(path: Path, mirrors: Sequence[str], checksum: str, timeout: float) -> bytes:
    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        log.info("Downloading %s", url)
        try:
            with urllib.request.urlopen(url, timeout=timeout) as response:
                packed = response.read(MAX_DOWNLOAD_BYTES)
            content = _unpack(io.BytesIO(packed), path.name)
            if _sha256(content) != checksum:
                raise InputError("wrong checksum")
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{url}: {first_line(error)}")
            continue
        # Write atomically, so that runs that download at the same time never see a partial file.
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as scratch:
            scratch.write_bytes(packed)
        return content
    raise InputError(f"the download failed ({'; '.join(failures)})")


def _parse(content: bytes) -> np.ndarray:
    ndim = content[3]
    shape = struct.unpack_from(f">{ndim}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * ndim).reshape(shape)


def _samples_from_idx(
    title: str, contents: Sequence[bytes], class_names: Sequence[str], published: bool
) -> Samples:
    train, train_labels, test, test_labels = map(_parse, contents)
    counts_fit = len(train) == len(train_labels) and len(test) == len(test_labels)
    if not counts_fit or train.shape[1:] != test.shape[1:]:
        raise InputError(
            f"{title}: the files don't belong together: the train and test images have shapes "
            f"{train.shape} and {test.shape}, and their labels {train_labels.shape} and "
            f"{test_labels.shape}"
        )
    labels = np.concatenate([train_labels, test_labels]).astype(np.int64)
    if labels.max() >= len(class_names):
        raise InputError(f"{title}: expected labels below {len(class_names)}, got {labels.max()}")
    store = ArrayRows(title, Rows([train, test]), "NHW", white=255, is_published=published)
    splits = consecutive({"train": len(train), "test": len(test)})
    return Samples(title, store, Column(labels, classes=class_names), splits=splits)
