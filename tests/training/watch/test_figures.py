"""The figures for papers: `save_warps` and `save_class_means`."""

import itertools
import math
import random
import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from torch import nn

from stn.nn import MLPLocalizer, SpatialTransformer
from stn.training.watch import save_class_means, save_warps

SVG = "{http://www.w3.org/2000/svg}"


def layer(transform="translation", parameters=(0.0, 0.0), ndim=2, **options):
    localizer = MLPLocalizer(1, size=4, ndim=ndim)
    result = SpatialTransformer(localizer, transform, ndim=ndim, **options)
    result.head.linear.bias.data = torch.tensor(parameters)
    return result


def pixels(axes):
    return np.asarray(axes.images[0].get_array())[..., 0]


@pytest.mark.parametrize("align_corners", [False, True])
def test_the_outline_encloses_the_sampled_pixels(align_corners):
    # In a ramp, each output pixel holds the position that it was sampled from.
    model = layer("attention", [0.2, -0.1, math.log(0.5)], size=4, align_corners=align_corners)
    ys, xs = torch.meshgrid(torch.arange(12.0), torch.arange(20.0), indexing="ij")
    ramps = torch.stack([xs, ys])[:, None]
    first, last = model(ramps).detach().flatten(1).aminmax(dim=1)
    half_pixel = (last - first) / 3 / 2
    points = np.concatenate(save_warps(model, ramps).axes[0].collections[0].get_segments())
    np.testing.assert_allclose(points.min(0), first - half_pixel, atol=1e-4)
    np.testing.assert_allclose(points.max(0), last + half_pixel, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_images_and_labels_fit_the_size_without_overlap_or_distortion(seed):
    rng = random.Random(seed)
    count, shape = rng.randint(1, 6), (rng.randint(8, 30), rng.randint(8, 60))
    labels = [rng.choice(["a", "automobile", "W" * 30, "two\nlines", "a b " * 9]) for _ in "123456"]
    size = rng.choice([3.3, 6.9]), rng.choice([None, 4.0])
    options = {"size": size, "columns": rng.choice([None, 2, 3]), "labels": labels[:count]}
    inputs = torch.zeros(count, 1, *shape)
    if seed % 2:
        figure = save_class_means(layer(), inputs, list(range(count)), **options)
    else:
        figure = save_warps(layer(), inputs, **options)
    width, height = figure.get_size_inches()
    assert (width, height) == (size[0], size[1] or height) and len(figure.axes) == 2 * count
    renderer = FigureCanvasAgg(figure).get_renderer()
    boxes = [artist.get_window_extent(renderer) for artist in (*figure.axes, *figure.texts)]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert boxes[0].width / boxes[0].height == pytest.approx(shape[1] / shape[0])


def test_columns_and_max_samples_choose_the_grid():
    inputs = torch.arange(7.0).view(7, 1, 1, 1).expand(7, 1, 4, 4) / 255
    figure = save_warps(layer(), inputs, columns=3, max_samples=5, labels=torch.arange(7))
    sources = figure.axes[::2]
    assert [pixels(axes)[0, 0] for axes in sources] == [0, 1, 2, 3, 4]
    assert [text.get_text() for text in figure.texts] == list("01234")
    bottoms = [axes.get_position().y0 for axes in sources]
    assert bottoms[0] == bottoms[1] == bottoms[2] > bottoms[3] == bottoms[4]


def test_files_have_the_exact_size_with_vector_outlines_and_literal_text(tmp_path):
    labels = [r"$\oops{ 5_$", "<b> & Привет"]
    settings = {"savefig.bbox": "tight", "pdf.compression": 0, "text.usetex": True}
    with matplotlib.rc_context(settings):
        for suffix in ("pdf", "svg", "png", "bmp"):
            path = tmp_path / "new" / f"a.{suffix}"
            save_warps(layer(), torch.zeros(2, 1, 8, 8), path, size=(3, 1), labels=labels)
    pdf = (tmp_path / "new/a.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 216 72 ]" in pdf and b"/Type3" not in pdf
    assert re.search(rb"1 0\.6235\d* 0\.1098\d*\s+RG", pdf)  # lines are stroked in orange
    svg = ElementTree.parse(tmp_path / "new/a.svg")
    assert [text.text for text in svg.iter(f"{SVG}text")] == labels
    # Each sample has four sides of an outline, and a border.
    assert sum("stroke: #ff9f1c" in line.get("style", "") for line in svg.iter(f"{SVG}path")) == 10
    for name in ("a.png", "a.bmp"):
        with Image.open(tmp_path / "new" / name) as image:
            assert image.size == (900, 300)


def test_a_label_that_no_font_can_draw_is_named():
    with pytest.warns(UserWarning, match="No installed font.*u0378"):
        save_warps(layer(), torch.zeros(1, 1, 8, 8), labels=["\u0378"])


@pytest.mark.parametrize("ndim", [2, 3])
def test_class_means_are_the_means_before_and_after(ndim):
    torch.manual_seed(0)
    inputs, targets = torch.rand(9, 1, *[8] * ndim), torch.tensor([3, 0, 3, 3, 0, 3, 3, 0, 3])
    model = layer(parameters=[0.25] + [0.0] * (ndim - 1), ndim=ndim)  # a shift by one pixel
    figure = save_class_means(model, inputs, targets, labels=list("abcd"), batch_size=4)
    assert [text.get_text() for text in figure.texts] == ["a", "Before", "After", "d"]
    before = np.stack([inputs[targets == index].mean(0)[0].numpy() for index in (0, 3)])
    after = np.concatenate([before[..., 1:], 0 * before[..., :1]], axis=-1)
    for row, means in enumerate([before, after]):
        expected = 255 * (means - means.min()) / np.ptp(means)
        drawn = [pixels(axes) for axes in figure.axes[row::2]]
        np.testing.assert_allclose(drawn, expected.max(1) if ndim == 3 else expected, atol=0.51)


def test_every_transformer_is_drawn():
    model, inputs = nn.Sequential(*(layer() for _ in range(7))), torch.zeros(1, 1, 8, 8)
    assert len(save_warps(model, inputs).axes) == 14
    texts = [text.get_text() for text in save_class_means(model, inputs, [0]).texts]
    assert texts == ["0", "Before", *(f"After {number}" for number in range(1, 8))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 3.3}, r"size must be \(width, height\)"),
        ({"size": (3.3, 0)}, "side in size must be a finite number above 0"),
        ({"size": (800, 600)}, "size is in inches"),
        ({"size": (3.3, 0.05)}, "leaves no room"),
        ({"columns": 0}, "columns must be an integer"),
        ({"labels": "ab"}, "labels must be a list"),
        ({"labels": ["a"]}, "labels must .* got 1"),
        ({"path": "figure.txt"}, "path must end in an image suffix"),
    ],
)
def test_bad_options_are_named(options, message):
    inputs = torch.zeros(2, 1, 8, 8)
    with pytest.raises(ValueError, match=message):
        save_warps(layer(), inputs, **options)
    with pytest.raises(ValueError, match=message):
        save_class_means(layer(), inputs, [0, 1], **options)


@pytest.mark.parametrize("targets", [[0], [0.5, 1.0], [0, -1], ["cat", "dog"], [[0], [1]]])
def test_targets_must_be_class_indices(targets):
    with pytest.raises(ValueError, match="targets must be 2 class indices"):
        save_class_means(layer(), torch.zeros(2, 1, 8, 8), targets)


def test_labels_are_refused_if_the_model_reshapes_the_batch():
    model = nn.Sequential(nn.Flatten(0, 1), nn.Unflatten(0, (-1, 1)), layer())
    with pytest.raises(ValueError, match="received 4 images for 2 inputs"):
        save_warps(model, torch.zeros(2, 2, 8, 8), labels=["a", "b"])
