"""Tests that run on every registered model, followed by tests of individual models."""

from pathlib import Path

import pytest
import torch
import yaml

import stn.functional as SF
from stn import geometry, models
from stn.cli import main
from stn.nn import SpatialTransformer, localizer_parameters, penalty, record
from tests.nn.helpers import assert_compiles, assert_every_parameter_learns, randomize_heads

close = torch.testing.assert_close
every_model = pytest.mark.parametrize("name", models.names())
SMALL = {"widths": [4, 6], "localizer_widths": [4], "iterations": 2, "steps": 2}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def build(name, channels=2, size=(20, 26), batch=3, **options):
    """Return a small model and an input batch for it."""
    defaults = models.options(name)
    small = {key: value for key, value in SMALL.items() if defaults.get(key) is not None}
    if name == "st_3d" and len(size) == 2:
        size = (9, *size)
    model = models.create(
        name, channels, size, 6 if name == "st_keypoints" else 7, **{**small, **options}
    )
    if name == "st_keypoints":
        model.set_mean_shape(torch.tensor([[-1, -1], [1, -1], [0, 1]]) / 1.3)
    return model, torch.rand(batch, channels, *size)


@every_model
def test_starts_at_the_identity_and_every_parameter_learns(name):
    model, x = build(name)
    with record(model) as steps:
        output = model(x)
    shapes = {"classification": (3, 7), "sequence": (3, 2, 7), "registration": (3, 2, 20, 26)}
    shapes |= {"text": (3, 24, 7), "keypoints": (3, 2, 3, 2), "clustering": (3, 7)}
    if name == "prototypes":  # In training mode, the spare prototypes have outputs too.
        output = model.eval()(x)
    assert output.shape == shapes[model.task]
    assert bool(steps) == bool(localizer_parameters(model)) == (name not in ("fcn", "cnn"))
    for step in steps:
        points = torch.rand(3, 5, step.mapping.ndim)
        close(step.mapping.motion().to_input(points), points)
    # The softmax of a heat map cancels the bias, so the bias gets no gradient.
    ignore = ["transformer.head.pointwise.bias"] * (name == "polar")
    assert_every_parameter_learns(model, x, ignore)


@every_model
def test_state_dict_round_trip(name):
    (trained, x), (fresh, _) = build(name), build(name)
    randomize_heads(trained)(x)
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(fresh.eval()(x), trained.eval()(x))
    close(fresh(x[:1]), trained(x)[:1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "st_crnn")) for name in models.names()],
)
def test_compiles(name):
    model, x = build(name)
    if name == "st_backbone":
        # Replace the torchvision backbone, because tracing it would take most of this file's time.
        model.backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 20 * 26, 512))
    assert_compiles(randomize_heads(model).eval(), x)


@pytest.mark.slow
@every_model
def test_compiles_with_inductor(name):
    model, x = build(name)
    assert_compiles(randomize_heads(model).eval(), x, backend="inductor")


@every_model
def test_bfloat16_autocast(name):
    model, x = build(name)
    expected = randomize_heads(model).eval()(x)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(x)
    close(output.float(), expected, atol=0.1, rtol=0.05)
    output.float().square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_model
def test_config_holds_the_defaults(name, capsys):
    assert main(["train", f"model={name}", "~recipe", "--cfg"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)["model"]
    assert config.pop("name") == name
    assert set(config) == set(models.options(name))
    for key, default in models.options(name).items():
        value = tuple(config[key]) if isinstance(config[key], list) else config[key]
        if isinstance(value, dict):  # The config lists every penalty, including zero weights.
            value = {name: weight for name, weight in value.items() if weight} or None
        assert value == default, key

    def penalties(model):
        return {m.penalties for m in model.modules() if isinstance(m, SpatialTransformer)}

    assert penalties(build(name, **config)[0]) == penalties(build(name)[0])


@every_model
def test_the_remedies_that_a_collapse_warning_names_exist(name):
    if name in ("fcn", "cnn"):
        assert not localizer_parameters(build(name)[0])
        return
    model, x = build(name, bounds=0.01, penalties={"scale": 0.1, "identity": 0.1, "folding": 1})
    with record(randomize_heads(model, strength=10)) as steps:
        model(x)
    assert 0 < penalty(steps) < 0.01


@pytest.mark.parametrize("name", ["tutorial", "st_fcn", "st_cnn", "multi_st", "ic_stn"])
@pytest.mark.parametrize("transform", geometry.names())
def test_any_transform(name, transform):
    model, x = build(name, transform=transform)
    with record(model) as steps:
        assert model(x).shape == (3, 7)
    assert type(steps[0].layer.transform) is type(geometry.create(transform))


@pytest.mark.parametrize("name", ["fcn", "cnn", "st_fcn", "st_cnn", "multi_st", "registration"])
@pytest.mark.parametrize("size", [(3, 2), (150, 70), (6, 9, 12)])
def test_any_size(name, size):
    model, x = build(name, 4, size, batch=2)
    assert model(x).shape == ((2, len(size), *size) if name == "registration" else (2, 7))


@pytest.mark.parametrize("name", ["cnn", "st_cnn"])
def test_baselines_read_sequences(name):
    model, x = build(name, steps=4)
    assert (model.task, model(x).shape) == ("sequence", (3, 4, 7))


def test_refinement_composes_two_transformers():
    model, x = build("st_cnn", transform="attention", refine="rigid", start=0.8, bounds=[1, 1, 1])
    with record(randomize_heads(model)) as steps:
        model(x)
    first, second = steps
    assert second.input is x
    assert second.guide is first.output
    close(second.mapping.matrix, first.mapping.matrix @ second.update.matrix)


def test_separate_glimpses_each_see_their_own_channels():
    model, x = build("multi_st", 4, separate=True)
    with record(model) as steps:
        assert model(x).shape == (3, 7)
    assert torch.equal(torch.cat([step.input for step in steps], dim=1), x)


def test_parameter_counts():
    def count(name, *layout):
        return sum(p.numel() for p in models.create(name, *layout).parameters())

    assert count("tutorial") == 27_360
    assert max(count(name, 1, 42) for name in ("fcn", "cnn", "st_fcn", "st_cnn")) < 400_000
    assert count("multi_st", 2, 42, 19) < 400_000


def test_the_polar_classifier_ignores_rotations_by_90_degrees():
    model, x = build("polar", size=(24, 24))
    close(model.eval()(x.rot90(1, (2, 3))), model(x))


@pytest.mark.parametrize("size", [(20, 26), (6, 9, 12)])
def test_the_field_of_registration_gives_the_warp_of_its_transformer(size):
    model, pairs = build("registration", 2, size)
    field = randomize_heads(model)(pairs)
    warped = SF.grid_sample(pairs[:, :1], field.movedim(1, -1), coords="offset")
    assert field.abs().mean() > 0.1
    close(warped, model.transformer(*pairs.chunk(2, dim=1)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("glimpses", "channels"), [(0, 1), (2, 3)])
def test_backbone_with_no_glimpse_or_several(glimpses, channels):
    model, x = build("st_backbone", channels, backbone="shufflenet_v2_x0_5", glimpses=glimpses)
    with record(model) as steps:
        assert model(x).shape == (3, 7)
    assert len(steps) == glimpses


def test_pretrained_weights_come_from_torchs_cache(tmp_path, monkeypatch):
    import torchvision

    def offline(*_, **__):
        raise OSError("no network")

    name = "shufflenet_v2_x0_5"
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(OSError, match=r"Download https://.* into .*checkpoints, or set pretrained"):
        build("st_backbone", backbone=name, pretrained=True)

    donor = torchvision.models.get_model(name).eval()
    file = Path(torchvision.models.get_model_weights(name).DEFAULT.url).name
    torch.save(donor.state_dict(), tmp_path / "checkpoints" / file)
    model, x = build("st_backbone", 3, backbone=name, pretrained=True)
    close(donor.fc(model.backbone.eval()(x)), donor(x))
    assert torch.equal(model.backbone.conv1[0].weight, donor.conv1[0].weight)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.create("stcnn"), "Did you mean 'st_cnn'"),
        (lambda: models.create("st_cnn", width=[8]), "Did you mean 'widths'"),
        (lambda: models.create("cnn", transform="tps"), "Unknown cnn option 'transform'"),
        (lambda: models.create("cnn", widths=8), "widths must be a list"),
        (lambda: models.create("cnn", image_size=0), "image_size must be"),
        (lambda: models.create("tutorial", image_size=17), "at least 18"),
        (lambda: models.create("polar", image_size=(8, 8, 8)), "takes 2D images"),
        (lambda: models.create("st_3d", image_size=(8, 8)), "or 3 of them"),
        (lambda: models.create("registration", 3), "in_channels must be even"),
        (lambda: models.create("registration", 2, penalties={"equivariance": 1}), "both images"),
        (lambda: models.create("recurrent_st", transform="polar"), "needs a feature map"),
        (lambda: models.create("st_backbone", backbone="resnet19"), "Did you mean 'resnet18'"),
        (lambda: models.create("cnn")(torch.rand(2, 3, 28, 28)), r"shape \(N, 1, 28, 28\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("oriented", [False, True])
def test_only_an_oriented_polar_model_detects_a_rotation_by_180_degrees(oriented):
    model, x = build("polar", size=(21, 21), oriented=oriented)
    logits, rotated = model.eval()(x), model(x.rot90(2, (2, 3)))
    assert torch.allclose(logits, rotated, atol=1e-6) != oriented


def test_transformers_on_feature_maps_start_as_the_identity():
    plain, inner = (models.create("st_cnn", inner=stages).eval() for stages in (None, [1, 2]))
    kept = [layer for layer in inner.classifier if not isinstance(layer, SpatialTransformer)]
    plain.classifier, images = torch.nn.Sequential(*kept), torch.rand(2, 1, 28, 28)
    with record(inner) as steps:
        close(inner(images), plain(images))
    assert [step.input.shape[1] for step in steps] == [1, 16, 32]
    with pytest.raises(ValueError, match="stages from 1 to 3"):
        models.create("st_cnn", inner=[4])
