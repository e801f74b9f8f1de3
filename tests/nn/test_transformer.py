import copy
import dataclasses
import io
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stn
import stn.functional as SF
from stn import geometry
from stn.nn import (
    ConvLocalizer,
    Penalties,
    SpatialTransformer,
    TransformerChain,
    UNetLocalizer,
    localizer_parameters,
    penalty,
    record,
)
from tests.geometry.helpers import CASES, SIZES, every_transform, pixel_centers
from tests.nn.helpers import assert_compiles, assert_every_parameter_learns, randomize_heads

close = torch.testing.assert_close


def map_localizer(ndim=2):
    return nn.Sequential((nn.Conv2d if ndim == 2 else nn.Conv3d)(2, 5, 3, 2), nn.Tanh())


def build(name="affine", ndim=2, features=5, **options):
    localizer = map_localizer(ndim)
    if geometry.create(name, ndim).shape is not None:
        pool = (nn.AdaptiveMaxPool2d if ndim == 2 else nn.AdaptiveMaxPool3d)(1)
        localizer.extend([pool, nn.Flatten()])
    return SpatialTransformer(localizer, name, ndim=ndim, features=features, **options)


def images(ndim=2, count=3):
    return torch.rand(count, 2, *SIZES[ndim])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@every_transform
@pytest.mark.parametrize("features", [5, None])
@pytest.mark.parametrize("returns", ["vector", "map"])
def test_starts_at_the_identity_and_learns(name, ndim, features, returns):
    layer, x = build(name, ndim, features), images(ndim)
    if returns == "map":
        layer.localizer = map_localizer(ndim)
    output, mapping = layer(x, return_mapping=True)
    if name == "polar":
        close(mapping.motion().theta, torch.eye(2, 3).expand(3, 2, 3))
    else:
        close(output, x, atol=1e-4, rtol=0)
    assert_every_parameter_learns(layer, x, ignore=["head.pointwise.bias"] * (name == "polar"))


@every_transform
def test_state_dict_round_trip_into_a_lazy_layer(name, ndim):
    trained, fresh, x = randomize_heads(build(name, ndim)), build(name, ndim, None), images(ndim)
    file = io.BytesIO()
    torch.save(trained.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(fresh(x), trained(x))
    assert torch.equal(copy.deepcopy(trained)(x), trained(x))


@pytest.mark.parametrize(
    ("name", "ndim"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case[1] == 3)) for case in CASES],
)
def test_compiles(name, ndim):
    assert_compiles(randomize_heads(build(name, ndim, start=0.9, bounds=1.0)), images(ndim))


@every_transform
def test_coordinates_stay_float32_under_autocast(name, ndim):
    layer, x = randomize_heads(build(name, ndim)), images(ndim)
    with torch.autocast("cpu", torch.bfloat16):
        output, mapping = layer(x, return_mapping=True)
        grid = mapping.grid(5)
        features = layer.localizer(x)
    assert output.isfinite().all()
    close(grid, layer.transform(layer.head(features.float())[:, 0], SIZES[ndim][::-1]).grid(5))
    output.sum().backward()
    assert layer.localizer[0].weight.grad.abs().max() > 0


@pytest.mark.parametrize("name", ["affine", "tps", "diffeomorphic"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_layer_in_another_dtype_is_still_the_identity(name, dtype):
    x = images().to(dtype)
    close(build(name).to(dtype)(x), x, atol=1e-4, rtol=0.01)


@every_transform
def test_glimpses_are_separate_views_of_one_input(name, ndim):
    layer, x = randomize_heads(build(name, ndim, size=6, glimpses=2)), images(ndim)
    with record(layer) as steps:
        output, mappings = layer(x, return_mapping=True)
    assert output.shape == (3, 2, 2, *[6] * ndim)
    assert [step.input is x for step in steps] == [True, True]
    assert not torch.equal(output[:, 0], output[:, 1])
    for index, mapping in enumerate(mappings):
        expected = F.grid_sample(x, mapping.grid(6), align_corners=False)
        close(output[:, index], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["translation", "attention", "rigid", "similarity", "affine", "projective"]
)
def test_matrices_go_through_the_fused_warp(name, monkeypatch):
    marker = torch.zeros(1)
    monkeypatch.setattr(SF, "warp", lambda *arguments, **options: marker)
    assert build(name, start=0.5)(images()) is marker


@pytest.mark.parametrize(
    ("name", "size", "start"),
    [("affine", (5, 7), 1.5), ("tps", (5, 7), 1.5), ("displacement", SIZES[2], None)],
)
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "bicubic", "padding_mode": "reflection", "align_corners": True},
        {"padding_mode": ["circular", "border"]},
        {"fill": 0.7},
        {"antialias": True},
    ],
)
def test_sampling_options_are_passed_on(name, size, start, options):
    layer, x = randomize_heads(build(name, size=size, start=start, **options), 0.3), images()
    options = {"align_corners": False, **options}
    grid = layer.locate(x).grid(size, options["align_corners"])
    close(layer(x), SF.grid_sample(x, grid, **options), atol=1e-4, rtol=0)


def test_start_picks_windows():
    x = images()
    close(build(size=(12, 18), start=0.5)(x), x[:, :, 6:18, 9:27])
    halves = [[[0.5, 0, side], [0, 1, 0]] for side in (-0.5, 0.5)]
    close(build(size=(24, 18), glimpses=2, start=halves)(x), torch.stack(x.chunk(2, 3), dim=1))


@pytest.mark.parametrize("start", [None, [[0.3, 0, 0.2], [0, 0.9, 0]]])
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_rigid_window_stays_a_rectangle(start, align_corners):
    layer = build("rigid", start=start, align_corners=align_corners)
    layer.head.linear.bias.data[2] = 0.7
    corners = layer.locate(images()).to_input(torch.tensor([[[0.0, 0], [1, 0], [0, 1]]]))
    origin, right, down = geometry.to_pixels(corners[0], SIZES[2], align_corners)
    assert torch.dot(right - origin, down - origin).abs() < 1e-3
    assert math.atan2(*(right - origin).flip(0).tolist()) == pytest.approx(0.7, abs=1e-5)


def test_bounds_hold_however_large_the_weights():
    layer = build("attention", bounds=[0.25, 0.0, math.log(2)])
    layer.head.linear.bias.data.fill_(1e6)
    close(layer.locate(images(count=1)).theta, torch.tensor([[[2.0, 0, 0.25], [0, 2, 0]]]))
    field = build("displacement", bounds=[0.1, 0.2])
    field.head.pointwise.bias.data.fill_(-1e6)
    close(field.locate(images()).displacement.amax((0, 2, 3)), torch.tensor([-0.1, -0.2]))


@pytest.mark.parametrize("kind", ["identity", "scale", "bending", "folding", "smoothness"])
def test_descending_a_penalty_lowers_it(kind):
    layer, x = randomize_heads(build("tps", penalties={kind: 2.0}), 0.3), images()
    optimizer, values = torch.optim.Adam(layer.head.parameters(), 0.02), []
    for _ in range(25):
        with record(layer) as steps:
            layer(x)
        values.append(penalty(steps))
        optimizer.zero_grad()
        values[-1].backward()
        optimizer.step()
    assert values[-1] < values[0] / 2


@pytest.mark.parametrize("ndim", [2, 3])
def test_equivariance_is_zero_only_if_the_window_rotates_with_the_image(ndim):
    class Slope(nn.Module):
        """A localizer that recovers the linear part of a warp from warped coordinate ramps."""

        def forward(self, ramps):
            middle = ramps[(..., *[slice(4, 6)] * ndim)]
            slopes = torch.stack(
                [middle.diff(dim=-1 - a).flatten(2).mean(2) for a in range(ndim)], 2
            )
            change = (slopes * 5).inverse() - torch.eye(ndim)
            return F.pad(change, (0, 1)).flatten(1)

    count = ndim * (ndim + 1)
    layer = SpatialTransformer(Slope(), ndim=ndim, features=count, penalties={"equivariance": 1.0})
    ramps = pixel_centers((10,) * ndim).float().movedim(-1, 1).expand(6, *[-1] * (ndim + 1))
    values = []
    for weight in (torch.zeros(count, count), torch.eye(count)):
        layer.head.linear.weight.data = weight
        with record(layer) as steps:
            layer(ramps)
        values.append(penalty(steps).item())
    assert values[0] > 0.05
    assert values[1] < 1e-8


@every_transform
def test_every_penalty_has_a_gradient_with_every_transform(name, ndim):
    weights = {field.name: 1.0 for field in dataclasses.fields(Penalties)}
    layer = randomize_heads(build(name, ndim, penalties=weights, glimpses=2, start=0.8))
    with record(layer) as steps:
        layer(images(ndim))
    penalty(steps).backward()
    assert 0 < layer.localizer[0].weight.grad.abs().max() < math.inf


def test_penalties_add_up_over_layers_and_ignore_the_start():
    model = nn.Sequential(
        *(build("translation", penalties={"identity": w}, start=0.5) for w in (1, 3))
    )
    for layer in model:
        layer.head.linear.bias.data = torch.tensor([0.5, 0.0])
    with record(model) as steps:
        model(images())
    assert penalty(steps).item() == pytest.approx(4 * 0.25)
    assert penalty([]) == 0


def test_recording_nests_ends_and_survives_compilation():
    layer, x = randomize_heads(build(penalties={"scale": 1.0})), images()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with record(layer) as outer:
        layer(x)
        with record(compiled) as inner:
            compiled(x)
    layer(x)
    assert (len(outer), len(inner)) == (2, 1)
    close(penalty(inner), penalty(outer[:1]))
    penalty(inner).backward()
    assert layer.head.linear.bias.grad.abs().max() > 0


def test_a_chain_samples_the_original_once():
    there, back, x = build("translation"), build("translation"), images()
    there.head.linear.bias.data[0], back.head.linear.bias.data[0] = 0.5, -0.5
    seen = []
    back.localizer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    close(TransformerChain(there, back)(x), x)
    close(seen[0], there(x))
    _, mapping = TransformerChain(there, repeats=3)(x, return_mapping=True)
    close(mapping.theta[:, 0, 2], torch.full((3,), 1.5))


@pytest.mark.parametrize("glimpses", [None, 2])
def test_a_chain_locates_what_it_samples(glimpses):
    layers = build(size=SIZES[2]), build("tps", start=0.8, glimpses=glimpses)
    chain = randomize_heads(TransformerChain(*layers, repeats=1 if glimpses else 2))
    x, context = images().chunk(2, dim=1)
    found, (_, used) = chain.locate(x, context), chain(x, context, return_mapping=True)
    pairs = zip(found, used, strict=True) if glimpses else [(found, used)]
    for first, second in pairs:
        close(first.grid(5), second.grid(5))


def test_a_custom_transform():
    class Shear(geometry.Transform):
        def __init__(self):
            super().__init__(shape=(1,))

        def mapping(self, parameters, aspect):
            unit = torch.tensor([[0.0, 1, 0], [0, 0, 0]])
            return geometry.MatrixMapping(torch.eye(2, 3) + parameters[..., None] * unit)

    layer, x = SpatialTransformer(ConvLocalizer(2), Shear()), images()
    close(layer(x), x)
    assert_every_parameter_learns(layer, x)


def test_an_optimizer_made_before_the_first_call_trains_a_lazy_layer():
    layer = build(features=None)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    layer(images()).square().mean().backward()
    optimizer.step()
    assert layer.head.linear.weight.abs().max() > 0


def test_localizer_parameters_are_listed_once():
    layer = SpatialTransformer(UNetLocalizer(2), "displacement")
    model = nn.ModuleDict({"a": layer, "localizer": nn.Linear(1, 1), "rest": nn.Linear(1, 1)})
    expected = [*layer.parameters(), *model["localizer"].parameters()]
    assert [id(p) for p in localizer_parameters(model)] == [id(p) for p in expected]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SpatialTransformer(nn.Flatten(), "polar")(images()), "must return a map"),
        (lambda: SpatialTransformer(nn.Flatten(2))(images()), r"must return features \(N, F\)"),
        (lambda: build(features=7)(images()), r"features=7, but .* \(3, 5\)"),
        (lambda: build()(images(3)), r"input must have shape \(N, C, H, W\)"),
        (lambda: build(size=(1, 2, 3)), "size must be"),
        (lambda: build(glimpses=0), "glimpses must be an integer of at least 1"),
        (lambda: build(mode="linear"), "Did you mean 'bilinear'"),
        (lambda: build(padding_mode="zero"), "Did you mean 'zeros'"),
        (lambda: build(bounds=[1, 2]), "one number or 6 of them"),
        (lambda: build(bounds=-1), "bounds must be a finite number"),
        (lambda: build(penalties={"scal": 1}), "Did you mean 'scale'"),
        (lambda: build(penalties={"scale": -1}), "the scale penalty must be"),
        (lambda: build(start=[1, 2]), "start must be a number"),
        (lambda: build(start=torch.zeros(2, 3)), "start must not be singular"),
        (lambda: SpatialTransformer(nn.Flatten(), geometry.Affine(2), ndim=3), "doesn't match"),
        (lambda: TransformerChain(build(glimpses=2), build()), "only the last step"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("weight", "collected", "warning_count"), [(1, False, 1), (1, True, 0), (0, False, 0)]
)
def test_uncollected_penalties_warn_once(weight, collected, warning_count):
    layer = stn.nn.SpatialTransformer(stn.nn.ConvLocalizer(1), penalties={"scale": weight})
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(45):
            with stn.nn.record(layer) as steps:
                layer(torch.rand(2, 1, 8, 8))
            if collected:
                stn.nn.penalty(steps)
    assert sum("nothing collects them" in str(each.message) for each in caught) == warning_count
