import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from stn import InputError
from stn.data.preprocessing import Preprocessing
from stn.data.readers import decode
from tests.images import drawing, opened, save_with_exif_rotation

COLOR = drawing(0, 0, (12, 18))
GRAY = COLOR[..., 0]


def read(path, channels=3, size=None, resize="stretch"):
    target = Preprocessing(channels, size, resize)
    return decode(str(path), target).tensor(target)[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.BMP", "RGB"), ("a.tif", "CMYK"), ("a.png", "RGBA"), ("a.ppm", "RGB")],
)
def test_lossless_formats_give_the_same_pixels(tmp_path, name, mode):
    Image.fromarray(COLOR).convert(mode).save(tmp_path / name)
    assert np.array_equal(read(tmp_path / name), COLOR)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.fromarray(COLOR).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    assert np.abs(read(tmp_path / "a.jpg").astype(int) - COLOR).max() <= 4


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_a_palette_gives_its_colors_and_white_where_transparent(tmp_path, name):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8), "P")
    image.putpalette([200, 0, 0, 0, 0, 90, 0, 0, 0])
    image.save(tmp_path / name, transparency=2)
    assert read(tmp_path / name).tolist() == [[[200, 0, 0], [0, 0, 90], [255, 255, 255]]]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_rotation_is_applied_once(tmp_path, name):
    save_with_exif_rotation(Image.fromarray(COLOR), tmp_path / name)
    assert np.array_equal(read(tmp_path / name), COLOR)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bits_are_scaled_and_not_clipped(tmp_path, name):
    Image.fromarray(GRAY.astype(np.uint16) * 257).save(tmp_path / name)
    np.testing.assert_allclose(read(tmp_path / name, 1)[..., 0], GRAY / 255, atol=1e-6)


def test_float_tiff_is_scaled(tmp_path):
    Image.fromarray(GRAY.astype(np.float32) / 255).save(tmp_path / "a.tif")
    np.testing.assert_allclose(read(tmp_path / "a.tif", 1)[..., 0], GRAY / 255, atol=1e-6)


@pytest.mark.parametrize("bands", [2, 4])
def test_black_strokes_on_transparency_get_a_white_background(tmp_path, bands):
    pixels = np.zeros((*GRAY.shape, bands), np.uint8)
    pixels[..., -1] = GRAY
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert np.array_equal(read(tmp_path / "a.png", 1)[..., 0], 255 - GRAY)


@pytest.mark.parametrize(
    ("resize", "column"), [("stretch", [255] * 4), ("crop", [255] * 4), ("pad", [0, 255, 255, 0])]
)
def test_resize_modes(tmp_path, resize, column):
    Image.new("L", (16, 8), 255).save(tmp_path / "a.png")
    assert read(tmp_path / "a.png", 1, (4, 4), resize)[:, 0, 0].tolist() == column


def encoded(kind):
    buffer = io.BytesIO()
    Image.fromarray(drawing(0, 0, (64, 64))).save(buffer, kind)
    return buffer.getvalue()


def png_claiming(width, height):
    content = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def jpeg_claiming(width, height):
    content = encoded("JPEG")
    start = content.index(b"\xff\xc0") + 5
    return content[:start] + struct.pack(">HH", height, width) + content[start + 4 :]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded("PNG")[:2000], "truncated"),
        (encoded("JPEG")[:900], "truncated"),
        (png_claiming(100_000, 100_000), "limit of 150,000,000"),
        (png_claiming(13_000, 13_000), "limit of 150,000,000"),
        (png_claiming(12_000, 12_000), "cannot hold"),
        (jpeg_claiming(9_000, 9_000), "cannot hold"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.png: .*{cause}"):
        read(tmp_path / "bad.png")


def test_white_strokes_on_transparency_get_a_black_background(tmp_path):
    Image.fromarray(np.stack([np.full_like(GRAY, 255), GRAY], 2)).save(tmp_path / "a.png")
    assert np.array_equal(read(tmp_path / "a.png", 1)[..., 0], GRAY)


def test_a_multi_page_tiff_is_refused_unless_the_second_page_is_a_preview(tmp_path):
    page, path = Image.fromarray(COLOR), tmp_path / "a.tif"
    page.save(path, save_all=True, append_images=[page.resize((6, 4))])
    assert np.array_equal(read(path), COLOR)
    page.save(path, save_all=True, append_images=[page])
    with pytest.raises(InputError, match="several pages"):
        read(path)


def write_color_of_16_bits(path, values):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(encoded("PNG")[:8] + b"".join(map(chunk, [header, b"IDAT" + rows, b"IEND"])))


def test_color_whose_top_bits_are_empty_is_refused(tmp_path):
    write_color_of_16_bits(tmp_path / "a.png", COLOR.astype(int) * 257)
    assert np.array_equal(opened(tmp_path).images[0].permute(1, 2, 0), COLOR)
    write_color_of_16_bits(tmp_path / "a.png", COLOR.astype(int) * 4)
    with pytest.raises(InputError, match="only the top 8 bits"):
        opened(tmp_path)
