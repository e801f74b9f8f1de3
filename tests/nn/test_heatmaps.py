"""Layers whose window is placed by a heat map."""

import pytest
import torch

import stn
from stn.nn import HeatmapLocalizer, SpatialTransformer, TransformerChain, record

close = torch.testing.assert_close
MATRICES = ["translation", "attention", "rigid", "similarity", "affine", "projective"]


def brightness_layer(transform="attention", ndim=2, **options):
    """Return a layer that uses the image as its feature map, and scores pixels by brightness."""
    localizer = HeatmapLocalizer(1, [1], size=16, ndim=ndim)
    localizer.layers = torch.nn.Identity()
    layer = SpatialTransformer(localizer, transform, 4, ndim=ndim, **options)
    torch.nn.init.constant_(layer.finder.score.weight[-1], 5)
    return layer


def spots(*positions, ndim=2):
    """Return an image with a bright pixel at each (x, y[, z]), and their normalized positions."""
    image = torch.zeros(1, 1, *[16] * ndim)
    for position in positions:
        image[(0, 0, *position[::-1])] = 1
    return image, (2 * torch.tensor(positions) + 1) / 16 - 1


def center_of(mapping):
    return mapping.to_input(torch.zeros(1, 1, mapping.ndim))[0]


@pytest.mark.parametrize("transform", MATRICES)
@pytest.mark.parametrize("position", [(3, 12), (14, 2, 7)])
@pytest.mark.parametrize("start", [None, 0.2])
def test_the_window_centers_on_the_peak(transform, position, start):
    ndim = len(position)
    layer, (image, expected) = (
        brightness_layer(transform, ndim, start=start),
        spots(position, ndim=ndim),
    )
    mapping = layer.locate(image)
    close(center_of(mapping), expected, atol=1e-3, rtol=0)
    close(mapping.theta[0, :ndim, :ndim], (start or 1 / 3) * torch.eye(ndim))
    close(layer.heatmaps(image), image, atol=1e-3, rtol=0)


def test_bounds_do_not_limit_the_move_to_the_peak_in_a_chain():
    image, expected = spots((1, 14))
    second = SpatialTransformer(stn.nn.ConvLocalizer(1, [2]), "rigid", 4)
    _, mapping = TransformerChain(brightness_layer(bounds=0.01), second)(image, return_mapping=True)
    close(center_of(mapping), expected, atol=1e-3, rtol=0)


def test_glimpses_go_to_different_objects():
    image, expected = spots((2, 3), (13, 12))
    image[0, 0, 12, 13] = 0.7
    found = torch.cat(
        [center_of(mapping) for mapping in brightness_layer(glimpses=2).locate(image)]
    )
    close(found, expected, atol=0.02, rtol=0)


def test_the_glimpse_is_cut_from_the_full_resolution():
    image = torch.zeros(1, 1, 320, 320)
    image[..., 60:80, 200:220:2] = 2  # These stripes vanish in the localizer's downsampled image.
    layer = brightness_layer(start=1 / 80)
    close(layer(image)[0, 0], torch.tensor([2.0, 0, 2, 0]).expand(4, 4), atol=0.05, rtol=0)


def test_it_learns_to_find_an_object_from_labels_alone():
    torch.manual_seed(0)
    options = {"widths": [8], "localizer_widths": [8], "hidden": 16, "glimpse_size": 12}
    model = stn.models.create(
        "st_cnn", 1, 32, 4, localizer="heatmap", transform="attention", **options
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    cup = torch.ones(6, 6)
    cup[:4, 2:4] = 0
    for _ in range(150):
        labels, corners = torch.randint(4, (16,)), torch.randint(2, 25, (16, 2))
        images = 0.1 * torch.rand(16, 1, 32, 32)
        for image, label, (x, y) in zip(images, labels, corners, strict=True):
            image[0, y : y + 6, x : x + 6] = cup.rot90(int(label))
        with record(model) as steps:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    seen = steps[0].mapping.to_output((corners[:, None] + 3) / 16 - 1)
    assert (seen.abs() < 1).all() and loss < 0.2


@pytest.mark.parametrize(
    "name", [name for name in stn.models.names() if stn.models.options(name).get("localizer")]
)
def test_zoo_models_accept_a_heat_map_localizer(name):
    options = {"backbone": "shufflenet_v2_x0_5"} if name == "st_backbone" else {}
    model = stn.models.create(name, 1, 24, 4, localizer="heatmap", **options)
    with record(model) as steps:
        model(torch.rand(2, 1, *model.image_size)).square().sum().backward()
    assert steps[0].layer.finder.score.weight.grad.abs().max() > 0
