"""Small image datasets for tests, both clean and realistically messy."""

import gzip
import struct
import unicodedata

import numpy as np
from PIL import Image

from stn.data.collect import CollectOptions, collect
from stn.data.sources import list_samples
from stn.data.spec import DataSpec, Request
from stn.tasks._labels import labels_to_indices

CLASSES = ("=bar", "café", "stripe")


def drawing(label, seed, size=(24, 24)):
    """Return an RGB array with a block whose color and position depend on the class."""
    random = np.random.RandomState(seed)
    height, width = size
    pixels = random.randint(0, 40, (height, width, 3))
    top = label * height // 3
    pixels[top : top + height // 3, width // 6 : -width // 6, label] += 200
    return pixels.astype(np.uint8)


def clean_folder(root, per_class=10, size=(24, 24), classes=CLASSES):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for i in range(per_class):
            image = Image.fromarray(drawing(label, 1000 * label + i, size))
            image.save(root / name / f"{i:05d}.png", compress_level=1)
    return root


def save_with_exif_rotation(image, path):
    """Save the image rotated by 90 degrees, with the EXIF tag that rotates it back."""
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def messy_folder(root, per_class=16):
    savers = [
        ("a.png", lambda image, path: image.save(path)),
        ("B.JPG", lambda image, path: image.save(path)),
        ("turned.jpeg", save_with_exif_rotation),
        ("palette.gif", lambda image, path: image.quantize().save(path)),
        ("cmyk.tif", lambda image, path: image.convert("CMYK").save(path)),
        ("alpha.WebP", lambda image, path: image.convert("RGBA").save(path)),
        ("写真, it's [1].bmp", lambda image, path: image.save(path)),
        ("no suffix", lambda image, path: image.save(path, "PNG")),
    ]
    for label, name in enumerate(CLASSES):
        folder = root / unicodedata.normalize("NFD", name)
        folder.mkdir(parents=True)
        for i in range(per_class):
            file, save = savers[i % len(savers)]
            pixels = drawing(label, 1000 * label + i, (20 + i, 40 - i))
            save(Image.fromarray(pixels), folder / f"{i}{file}")
        for junk in ("._0a.png", ".DS_Store", "Thumbs.db", "notes.txt"):
            (folder / junk).write_bytes(b"\0\5\26\7 not an image")
    for hidden in (".ipynb_checkpoints", "__MACOSX"):
        (root / hidden).mkdir()
        Image.fromarray(drawing(0, 0)).save(root / hidden / "copy.png")
    return root


def idx_files(train=30, test=10):
    """Return the four uncompressed files of a small dataset in MNIST's format, by name."""
    random = np.random.RandomState(0)
    files = {}
    for part, count in (("train", train), ("t10k", test)):
        images = random.randint(0, 256, (count, 28, 28)).astype(np.uint8)
        labels = (np.arange(count) % 10).astype(np.uint8)
        files[f"{part}-images-idx3-ubyte"] = (
            struct.pack(">4I", 0x803, count, 28, 28) + images.tobytes()
        )
        files[f"{part}-labels-idx1-ubyte"] = struct.pack(">2I", 0x801, count) + labels.tobytes()
    return files


def idx_folder(root, packed=False, **counts):
    root.mkdir(parents=True, exist_ok=True)
    for name, content in idx_files(**counts).items():
        if packed:
            (root / f"{name}.gz").write_bytes(gzip.compress(content))
        else:
            (root / name).write_bytes(content)
    return root


def labels_of(collection):
    """Return the class indices and class names, as a classifier reads them."""
    return labels_to_indices(collection.parts[0].samples, None)


def opened(root=None, **settings):
    """Return the collection that these `data` keys describe. The default source is `files`."""
    keys = {"name": "files", **({"root": str(root)} if root else {}), **settings}
    spec = DataSpec.parse(keys)
    target = spec.preprocessing
    scan = CollectOptions(spec.cache_mb, skip_unreadable=bool(spec.skip_unreadable))
    return collect(*list_samples(Request(spec, target)), target, scan)


def images_of(collection, indices=None):
    return collection.read(np.arange(len(collection)) if indices is None else np.asarray(indices))[
        0
    ]
