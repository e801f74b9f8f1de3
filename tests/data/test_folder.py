import pytest
import torch
from PIL import Image

from stn import InputError
from tests.images import CLASSES, clean_folder, images_of, labels_of, messy_folder, opened


def test_a_messy_folder_gives_its_images_and_nothing_else(tmp_path):
    collection = opened(messy_folder(tmp_path), image_size=12)
    assert labels_of(collection)[1] == list(CLASSES)
    assert labels_of(collection)[0].bincount().tolist() == [16, 16, 16]
    assert collection.images.shape == (48, 3, 12, 12)
    # Each drawing's block is brightest in the channel, and the third of the rows, of its class.
    images = collection.images.float()
    assert torch.equal(images.mean((2, 3)).argmax(1), labels_of(collection)[0])
    assert torch.equal(images.view(48, 3, 3, -1).mean((1, 3)).argmax(1), labels_of(collection)[0])


def test_a_streamed_set_equals_one_in_memory(tmp_path):
    messy_folder(tmp_path, 8)
    held, streamed = (opened(tmp_path, image_size=[12, 10], cache_mb=mb) for mb in (1, 0.001))
    assert isinstance(held.images, torch.Tensor) and not isinstance(streamed.images, torch.Tensor)
    assert torch.equal(images_of(streamed), held.images)


@pytest.mark.parametrize(
    ("images", "channels"),
    [
        ([("L", 9), ("L", 9)], 1),
        ([("L", 9), ("RGB", (9, 9, 9))], 1),
        ([("L", 9), ("RGB", (90, 9, 9))], 3),
        ([("RGB", (9, 9, 9))], 3),
    ],
)
def test_channels_come_from_the_data(tmp_path, images, channels):
    for i, (mode, color) in enumerate(images):
        Image.new(mode, (4, 6), color).save(tmp_path / f"{i}.png")
    assert opened(tmp_path).images.shape[1:] == (channels, 6, 4)


def test_given_splits_are_kept_in_any_letter_case(tmp_path):
    clean_folder(tmp_path / "Train", 3, classes=("cat", "dog"))
    clean_folder(tmp_path / "validation", 2, classes=("Cat", "dog"))
    clean_folder(tmp_path / "TEST", 1, classes=("dog",))
    collection = opened(tmp_path)
    assert labels_of(collection)[1] == ["cat", "dog"]
    labels = {split: labels_of(collection)[0][i].tolist() for split, i in collection.splits.items()}
    assert labels == {"train": [0, 0, 0, 1, 1, 1], "val": [0, 0, 1, 1], "test": [1]}


def test_a_class_may_be_called_train(tmp_path):
    collection = opened(clean_folder(tmp_path, 1, classes=("car", "train")))
    assert (labels_of(collection)[1], collection.splits) == (["car", "train"], {})


def test_numbered_classes_are_in_numeric_order(tmp_path):
    clean_folder(tmp_path, 1, classes=("10", "2", "1"))
    assert labels_of(opened(tmp_path))[1] == ["1", "2", "10"]


def test_a_link_back_to_the_root_is_not_followed(tmp_path):
    clean_folder(tmp_path, 1)
    (tmp_path / "stripe/up").symlink_to(tmp_path)
    assert len(labels_of(opened(tmp_path))[0]) == 3


def test_unreadable_files_are_all_named_and_skipped_only_on_request(tmp_path, caplog):
    clean_folder(tmp_path, 2)
    (tmp_path / "stripe/cut.png").write_bytes((tmp_path / "stripe/00000.png").read_bytes()[:300])
    (tmp_path / "stripe/gone.jpg").symlink_to(tmp_path / "nowhere")
    with pytest.raises(InputError, match=r"(?s)skip_unreadable=true.*cut\.png.*gone\.jpg"):
        opened(tmp_path)
    assert len(opened(tmp_path, skip_unreadable=True)) == 6
    assert "cut.png" in caplog.text


def test_mixed_sizes_need_an_image_size(tmp_path):
    with pytest.raises(InputError, match=r"set data\.image_size"):
        opened(messy_folder(tmp_path, 2))


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="no images"):
        opened(tmp_path)


def test_folders_may_be_only_so_deep(tmp_path):
    tmp_path.joinpath(*"a" * 102).mkdir(parents=True)
    with pytest.raises(InputError, match="deeper than the limit of 100"):
        opened(tmp_path)


def test_numbered_classes_match_without_their_zeros(tmp_path):
    clean_folder(tmp_path / "train", 3, classes=("00001", "00010"))
    clean_folder(tmp_path / "test", 1, classes=("1", "10"))
    assert labels_of(opened(tmp_path))[1] == ["00001", "00010"]
