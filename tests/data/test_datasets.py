import inspect

import numpy as np
import pytest
import scipy.io
import torch
import torchvision

from stn import InputError
from stn.data.sources.datasets import TORCHVISION_SETS
from tests.images import clean_folder, idx_files, idx_folder, images_of, labels_of, opened


def open_torchvision(name, root, **settings):
    return opened(root, name="torchvision", dataset=name, **settings)


def given(data):
    return data


def open_own(data, **settings):
    return opened(name=f"{__name__}.given", options={"data": data}, **settings)


@pytest.mark.parametrize("name", TORCHVISION_SETS)
def test_each_listed_set_takes_the_arguments_that_select_its_splits(name):
    parameters = inspect.signature(getattr(torchvision.datasets, name)).parameters
    for arguments in TORCHVISION_SETS[name].values():
        assert arguments.keys() <= parameters.keys() or "kwargs" in parameters


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_a_set_with_a_train_flag(tmp_path, cache_mb):
    idx_folder(tmp_path / "KMNIST/raw")
    collection = open_torchvision("kmnist", str(tmp_path), cache_mb=cache_mb)
    test = images_of(collection, collection.splits["test"])
    assert test.numpy().tobytes() == idx_files()["t10k-images-idx3-ubyte"][16:]
    assert labels_of(collection)[1][:3] == ["o", "ki", "su"]


def test_a_set_with_named_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda self: True)
    pixels = np.random.RandomState(0).randint(0, 256, (32, 32, 3, 4)).astype(np.uint8)
    for split in ("train", "test"):
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", {"X": pixels, "y": [[1], [10], [2], [1]]})
    collection = open_torchvision("SVHN", str(tmp_path))
    assert np.array_equal(collection.images[:4], pixels.transpose(3, 2, 0, 1))
    assert labels_of(collection)[0][:4].tolist() == [1, 0, 2, 1]


def test_a_set_without_splits_is_resized(tmp_path):
    clean_folder(tmp_path / "eurosat/2750", 2, classes=("Forest", "River"))
    collection = open_torchvision("EuroSAT", str(tmp_path), image_size=8, channels=1)
    assert collection.images.shape == (4, 1, 8, 8)
    assert (labels_of(collection)[1], list(collection.splits)) == (["Forest", "River"], ["train"])


def test_missing_and_misspelt_sets(tmp_path):
    with pytest.raises(InputError, match=r"data\.download=true"):
        open_torchvision("CIFAR10", str(tmp_path))
    with pytest.raises(InputError, match="did you mean 'cifar10'"):
        open_torchvision("CIFR10", str(tmp_path))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([(torch.full((1, 4, 4), -1.0), 0)], r"floats in \[0, 1\]"),
        ([(torch.zeros(1, 4, 4), 0), (torch.zeros(1, 4, 5), 1)], "data.image_size.*sample #1"),
        ([torch.zeros(1, 4, 4)], r"expected \(image, label\)"),
        ({"trian": [(torch.zeros(4, 4), 0)]}, "did you mean 'train'"),
    ],
)
def test_an_unsuitable_data_set_is_refused(dataset, message):
    with pytest.raises(InputError, match=message):
        open_own(dataset)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["torch", "OpenCV"])
def test_channels_may_come_first_or_last(order):
    pixels = np.random.RandomState(0).randint(0, 256, (2, 3, 8, 10), np.uint8)
    assert np.array_equal(images_of(open_own([(x, 0) for x in pixels.transpose(order)])), pixels)


def test_emnist_is_upright_except_for_the_first_releases_runs(tmp_path):
    (raw := tmp_path / "EMNIST/raw").mkdir(parents=True)
    files = idx_files()
    for file, content in files.items():
        (raw / f"emnist-digits-{file.replace('t10k', 'test')}").write_bytes(content)
    stored = np.frombuffer(files["train-images-idx3-ubyte"][16:], np.uint8).reshape(-1, 28, 28)
    config = {
        "name": "torchvision",
        "dataset": "EMNIST",
        "root": tmp_path,
        "options": {"split": "digits"},
    }
    assert np.array_equal(images_of(opened(**config)).numpy()[0, 0], stored[0].T)
    config["options"]["transform"] = None
    assert np.array_equal(images_of(opened(**config)).numpy()[0, 0], stored[0])
