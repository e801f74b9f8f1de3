import io
import os
import pickle
import zipfile

import numpy as np
import pytest

from stn import InputError
from stn.data.preprocessing import to_unit
from tests.images import images_of, labels_of, opened

PIXELS = np.random.RandomState(0).randint(0, 256, (6, 3, 8, 10)).astype(np.uint8)
PIXELS[0, 0, 0, :2] = 0, 255
LABELS = np.array([0, 1, 2, 0, 1, 2])


def everything(collection):
    return to_unit(images_of(collection)).numpy()


@pytest.mark.parametrize("cache_mb", [0, 1])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [
        PIXELS,
        PIXELS.transpose(0, 2, 3, 1),
        np.asfortranarray(PIXELS),
        PIXELS / 255,
        PIXELS.astype(">f4"),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
    ],
    ids=["bytes", "channels last", "fortran", "unit", "big-endian", "int64", "16-bit"],
)
def test_every_form_reads_the_same(tmp_path, stored, save, cache_mb):
    save(tmp_path / "set.npz", images=stored, labels=LABELS)
    collection = opened(tmp_path / "set.npz", cache_mb=cache_mb)
    np.testing.assert_allclose(everything(collection), PIXELS / 255, atol=1e-7)
    assert labels_of(collection)[0].tolist() == LABELS.tolist()


def test_a_streamed_array_can_go_to_a_spawned_worker(tmp_path):
    np.savez_compressed(tmp_path / "set.npz", x=PIXELS, y=LABELS)
    collection = opened(tmp_path / "set.npz", cache_mb=0)
    copy = pickle.loads(pickle.dumps(collection))
    assert np.array_equal(images_of(copy, [4, 1]), PIXELS[[4, 1]])


@pytest.mark.parametrize(
    "labels",
    [LABELS[:, None], LABELS * 1.0, np.eye(3)[LABELS], np.array(list("abcabc")), LABELS + 9],
)
def test_forms_of_labels_beside_a_npy_file(tmp_path, labels):
    np.save(tmp_path / "images.npy", PIXELS)
    np.save(tmp_path / "labels.npy", labels)
    assert labels_of(opened(tmp_path))[0].tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    "keys", ["x_train y_train X_test y_test", "train_images train_labels test_images test_labels"]
)
def test_splits_in_an_archive(tmp_path, keys):
    parts = (PIXELS[:4], LABELS[:4], PIXELS[4:], LABELS[4:])
    np.savez(tmp_path / "set.npz", **dict(zip(keys.split(), parts, strict=True)))
    collection = opened(tmp_path / "set.npz", cache_mb=0)
    assert np.array_equal(images_of(collection, collection.splits["test"]), PIXELS[4:])


def test_volumes_are_resized_and_their_range_is_recorded(tmp_path):
    volumes = np.random.RandomState(0).uniform(-1000, 3000, (6, 8, 8, 8))
    np.savez(tmp_path / "set.npz", volumes=volumes, labels=LABELS)
    collection = opened(tmp_path / "set.npz", image_size=4)
    low, high = volumes.min(), volumes.max()
    halved = volumes.reshape(6, 1, 4, 2, 4, 2, 4, 2).mean((3, 5, 7))
    assert collection.preprocessing.value_range == (low, high)
    np.testing.assert_allclose(everything(collection), (halved - low) / (high - low), atol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PIXELS, "labels": LABELS[:5]}, "expected 6 labels"),
        ({"images": PIXELS, "labels": LABELS * np.nan}, "whole numbers"),
        ({"images": PIXELS, "labels": LABELS.astype(object)}, "Python objects"),
        ({"images": np.where(np.arange(6)[:, None, None] == 4, np.nan, PIXELS[:, 0])}, "sample 4"),
        ({"images": PIXELS[..., :3]}, "NCHW or NHWC"),
        ({"images": PIXELS.reshape(6, -1)}, r"got shape \(6, 240\)"),
        ({"images": PIXELS[:0]}, "no samples"),
        ({"pixels": PIXELS}, "got pixels"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(InputError, match=message):
        labels_of(opened(tmp_path / "set.npz"))


@pytest.mark.parametrize("container", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(("count", "message"), [(10**6, "header claims"), (10**13, "the limit")])
def test_a_header_with_a_false_size_is_refused(tmp_path, container, count, message):
    buffer = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, 28, 28)}
    np.lib.format.write_array_header_1_0(buffer, header)
    path = tmp_path / ("set.npy" if container is None else "set.npz")
    if container is None:
        path.write_bytes(buffer.getvalue())
    else:
        with zipfile.ZipFile(path, "w", container) as archive:
            archive.writestr("images.npy", buffer.getvalue())
    with pytest.raises(InputError, match=message):
        opened(path)


@pytest.mark.parametrize("order", [np.ascontiguousarray, np.asfortranarray])
def test_a_file_that_is_cut_short_while_in_use_is_named(tmp_path, order):
    np.save(tmp_path / "set.npy", order(PIXELS))
    collection = opened(tmp_path / "set.npy", cache_mb=0)
    assert np.array_equal(images_of(collection, [5, 0, 1, 3]), PIXELS[[5, 0, 1, 3]])
    os.truncate(tmp_path / "set.npy", 500)
    with pytest.raises(InputError, match=r"set\.npy has been cut short"):
        images_of(collection, [5])


def test_splits_that_are_stored_in_different_ranges_are_refused(tmp_path):
    np.savez(tmp_path / "set.npz", x_train=PIXELS / 255, x_test=PIXELS)
    with pytest.raises(InputError, match=r"the train split .* span 0 to 1, but .* white 255"):
        opened(tmp_path / "set.npz")
