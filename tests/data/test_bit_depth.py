"""TIFF files, and images with more than 8 bits per pixel."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import stn
from stn import InputError
from stn.training import compose, predict
from tests import runs
from tests.images import drawing, images_of, opened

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
    Image.fromarray(gray).save(tmp_path / ".reference.png", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / ".reference.png")))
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
def test_16_bit_images_resize_like_8_bit_images(tmp_path, resize):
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


def test_prediction_reads_16_bit_images_as_training_did(tmp_path):
    for i in range(12):
        (folder := tmp_path / "scans" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(drawing(i % 2, i)[..., 0].astype(np.uint16) * 4).save(folder / f"{i}.png")
    options = [*runs.image_folder_overrides(tmp_path / "scans"), "trainer.max_epochs=1"]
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
