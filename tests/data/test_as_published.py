"""Files as scanners, cameras and competitions leave them."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import stn
from stn import InputError
from stn.training import compose, predict
from tests import runs
from tests.images import clean_folder, drawing, idx_files, images_of, labels_of, opened

VALUES = np.arange(0, 4000, 125, dtype=np.uint16).reshape(4, 8)


def pixels(collection):
    return images_of(collection).numpy()


def write_tiff(path, data, bits, photometric):
    tags = {256: 8, 257: 4, 258: bits, 259: 1, 262: photometric, 273: 8, 277: 1, 278: 4}
    entries = [struct.pack("<HHII", tag, 4, 1, v) for tag, v in (tags | {279: len(data)}).items()]
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["L", "RGBA", "I;16"])
def test_an_uncompressed_tiff_is_upright(tmp_path, orientation, mode):
    gray, exif = drawing(0, 0, (12, 18))[..., 0], Image.Exif()
    exif[0x0112] = orientation
    stored = (
        Image.fromarray(gray.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(gray).convert(mode)
    )
    stored.save(tmp_path / "a.tif", exif=exif)
    Image.fromarray(gray).save(tmp_path / ".twin.png", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / ".twin.png")))
    np.testing.assert_allclose(
        pixels(opened(tmp_path))[0, 0], upright / (255 if mode == "I;16" else 1), atol=1e-6
    )


@pytest.mark.parametrize("cache_mb", [0, 256])
def test_12_bits_in_16_keep_every_level(tmp_path, cache_mb):
    Image.fromarray(VALUES).save(tmp_path / "a.png")
    Image.fromarray(np.full((4, 8), 51, np.uint8)).save(tmp_path / "b.png")
    collection = opened(tmp_path, cache_mb=cache_mb)
    assert collection.preprocessing.value_range == (0, 4095)
    np.testing.assert_allclose(
        pixels(collection)[:, 0], [VALUES / 4095, np.full((4, 8), 0.2)], atol=1e-6
    )
    window = pixels(opened(tmp_path, cache_mb=cache_mb, value_range=[1000, 3000]))[0, 0]
    np.testing.assert_allclose(window, ((VALUES - 1000.0) / 2000).clip(0, 1), atol=1e-6)
    assert pixels(opened(tmp_path, cache_mb=cache_mb, value_range=[0, 102]))[1].mean() == 0.5
    reduced = opened(tmp_path, eight_bit=True, cache_mb=cache_mb)
    assert np.array_equal(pixels(reduced)[:, 0], [np.rint(VALUES / 257), np.full((4, 8), 51)])


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_deep_pictures_resize_like_others(tmp_path, resize):
    gray = drawing(0, 0, (12, 18))[..., 0]
    Image.fromarray(gray).save(tmp_path / "a.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "b.png")
    first, second = pixels(opened(tmp_path, image_size=8, resize=resize))
    np.testing.assert_allclose(first, second, atol=1.01 / 255)


def test_white_is_zero_and_packed_12_bit_tiffs(tmp_path):
    write_tiff(tmp_path / "a.tif", (65535 - VALUES).astype("<u2").tobytes(), 16, photometric=0)
    packed = int("".join(f"{value:012b}" for value in VALUES.ravel()), 2).to_bytes(48)
    write_tiff(tmp_path / "b.tif", packed, 12, photometric=1)
    np.testing.assert_allclose(pixels(opened(tmp_path))[:, 0], [VALUES / 4095] * 2, atol=1e-6)


def test_prediction_reads_deep_pictures_as_training_did(tmp_path):
    for i in range(12):
        (folder := tmp_path / "scans" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(drawing(i % 2, i)[..., 0].astype(np.uint16) * 4).save(folder / f"{i}.png")
    options = [*runs.own_files(tmp_path / "scans"), "trainer.max_epochs=1"]
    runs.run(tmp_path / "run", *options)
    rows = predict(
        compose([f"checkpoint={tmp_path}/run", f"input={tmp_path}/scans"], command="predict")
    )
    images = torch.from_numpy(pixels(opened(tmp_path / "scans", image_size=16)))
    confidence = stn.load(tmp_path / "run")(images).softmax(1).amax(1)
    assert images.max() > 0.8 and [row[2] for row in rows] == pytest.approx(
        confidence.tolist(), abs=1e-5
    )
    Image.fromarray(drawing(0, 0)[..., 0].astype(np.uint16) * 257).save(tmp_path / "bright.png")
    with pytest.raises(InputError, match="black is 0 and white 1023"):
        predict(
            compose(
                [f"checkpoint={tmp_path}/run", f"input={tmp_path}/bright.png"], command="predict"
            )
        )


@pytest.fixture
def table(tmp_path):
    (tmp_path / "train").mkdir()
    for i in range(6):
        Image.fromarray(drawing(i % 2, i)).save(
            tmp_path / "train" / f"id.{i}.{('png', 'JPG')[i % 2]}"
        )

    def table(heading, row, **settings):
        (tmp_path / "list.csv").write_text("\n".join([heading, *map(row, range(6))]))
        return opened(tmp_path / "list.csv", **settings)

    return table


@pytest.mark.parametrize("heading", ["id,breed", "Dogs\n\nImage ID;Breed", "image\tlabel"])
@pytest.mark.parametrize("told", [False, True])
def test_ids_without_a_suffix_in_another_folder(tmp_path, table, heading, told):
    mark, folder = (
        next(c for c in ",;\t" if c in heading),
        str(tmp_path / "train") if told else None,
    )
    labels, names = labels_of(
        table(heading, lambda i: f"id.{i}{mark}{'ab'[i % 2]}", image_dir=folder)
    )
    assert (labels.tolist(), names) == ([0, 1] * 3, ["a", "b"])


def test_ambiguous_ids_and_folders_are_named(tmp_path, table):
    Image.fromarray(drawing(0, 0)).save(tmp_path / "train/id.2.bmp")
    with pytest.raises(InputError, match=r"line 4: id.2 may be id.2.bmp, id.2.png"):
        table("id,breed", lambda i: f"id.{i},a")
    (tmp_path / "copy").symlink_to(tmp_path / "train")
    with pytest.raises(InputError, match=r"each of copy, train; choose with data\.image_dir"):
        table("id,breed", lambda i: f"id.{i},a")


def name(i):
    return f"id.{i}.{('png', 'JPG')[i % 2]}"


def test_an_empty_first_heading_and_all_columns_as_targets(table):
    samples = (
        table(",0,1,2", lambda i: f"{name(i)},{i},2,3", target_columns=["all"]).parts[0].samples
    )
    assert samples.columns == ["0", "1", "2"] and samples.values[5] == ("5", "2", "3")


@pytest.mark.parametrize(
    "remarks", [{2: '"open'}, {2: '"open', 4: 'a 5" screen'}, {2: '"open', 3: '"x"'}]
)
def test_a_quote_left_open_is_named_with_its_line(table, remarks):
    with pytest.raises(InputError, match="line 4: a quote opens here"):
        table("path,label,remark", lambda i: f"{name(i)},a,{remarks.get(i, '')}")


def test_a_remark_may_have_several_lines(table):
    remark = '"first, second\nand more, as in a.png"'
    assert len(table("path,label,remark", lambda i: f"{name(i)},a,{remark}")) == 6


def test_numbered_classes_match_without_their_zeros(tmp_path):
    clean_folder(tmp_path / "train", 3, classes=("00001", "00010"))
    clean_folder(tmp_path / "test", 1, classes=("1", "10"))
    assert labels_of(opened(tmp_path))[1] == ["00001", "00010"]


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
    assert np.array_equal(pixels(opened(**config))[0, 0], stored[0].T)
    config["options"]["transform"] = None
    assert np.array_equal(pixels(opened(**config))[0, 0], stored[0])


def test_prediction_on_one_packed_array_and_on_the_longest_names(tmp_path):
    def run(*options):
        return predict(compose(["checkpoint=st_cnn_mnist_r", *options], command="predict"))

    np.savez_compressed(tmp_path / "one.npz", images=np.zeros((28, 28), np.uint8))
    assert len(run(f"input={tmp_path}/one.npz")) == 1
    (tmp_path / "in").mkdir()
    for end in "ab":
        Image.fromarray(drawing(0, 0)).save(tmp_path / "in" / f"{'é' * 124}{end}.png")
    run(f"input={tmp_path}/in", f"straightened={tmp_path}/out")
    assert len(list((tmp_path / "out").glob("é*.png"))) == 2


def test_of_several_folders_with_the_pictures_a_table_takes_its_namesake(tmp_path):
    for name, level in (("test", 50), ("training", 200)):
        (tmp_path / name).mkdir()
        Image.new("L", (4, 4), level).save(tmp_path / name / "a.png")
        (tmp_path / f"{name}_labels.csv").write_text("path,label\na.png,cat")
    for name, level in (("test", 50), ("training", 200)):
        read = opened(tmp_path / f"{name}_labels.csv")
        assert read.images.unique().tolist() == [level]
