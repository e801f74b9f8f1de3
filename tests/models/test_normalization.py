import pytest
import torch

import stn
from stn.training import compose
from stn.training._config.schema import Optimizer
from stn.training._loop.optimizers import make_optimizer
from tests import runs

NORMALIZED = [name for name in stn.models.names() if "normalize" in stn.models.options(name)]


def build(name, image_size=24, **options):
    torch.manual_seed(0)
    model = stn.models.create(name, 3, image_size, 4, **options).eval()
    for layer in model.modules():  # so that the localizer has a say
        if isinstance(layer, stn.nn.SpatialTransformer):
            for weight in layer.head.parameters():
                weight.data.normal_(0, 0.02)
    return model, torch.rand(2, 3, *model.image_size)


@pytest.mark.parametrize("name", [name for name in NORMALIZED if name != "polar"])
def test_fixed_numbers_are_those_of_normalizing_beforehand(name):
    options = {"padding_mode": "border"} if "padding_mode" in stn.models.options(name) else {}
    mean, std = [0.2, 0.4, 0.6], 0.25
    inside, images = build(name, normalize={"mean": mean, "std": std}, **options)
    before = (images - torch.tensor(mean).view(3, *[1] * (images.dim() - 2))) / std
    torch.testing.assert_close(
        inside(images), build(name, **options)[0](before), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", NORMALIZED)
def test_per_image_ignores_the_exposure(name):
    model, images = build(name, normalize="image")
    plain, _ = build(name)
    change = [(each(images) - each(0.6 * images)).abs().max() for each in (model, plain)]
    assert change[0] < 0.1 * change[1]


@pytest.mark.parametrize(
    "setting", ["data", "z", {"mean": 0}, {"mean": [0, 0], "std": 1}, {"mean": 0, "std": 0}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match="normalize"):
        build("cnn", normalize=setting)


@pytest.mark.parametrize("setting", ["data", "log"])
@pytest.mark.slow
def test_it_travels_with_the_checkpoint_and_the_export(tmp_path, setting):
    runs.run(tmp_path, f"model.normalize={setting}", "data.distortion=null", "trainer.max_epochs=1")
    if setting == "data":  # MNIST's are 0.131 and 0.308
        stored = runs.read(tmp_path)["model"]["options"]["normalize"]
        assert stored["mean"] + stored["std"] == pytest.approx([0.131, 0.308], abs=0.015)
    # It compares the file's outputs with the model's.
    stn.training.export(
        compose([f"checkpoint={tmp_path}", f"output={tmp_path}/m.onnx"], command="export")
    )
    assert (tmp_path / "m.onnx").exists()


def test_a_backbone_gets_its_weights_own_normalization_and_keeps_it(monkeypatch):
    from torchvision import models

    tiny = models.shufflenet_v2_x0_5
    monkeypatch.setattr(models, "get_model", lambda name, weights: tiny())
    trained, images = build("st_backbone", backbone="efficientnet_v2_l", pretrained=True)
    assert trained.standardize.mean.tolist() == trained.standardize.std.tolist() == [0.5] * 3
    opened, _ = build("st_backbone", backbone="efficientnet_v2_l")
    opened.load_state_dict(trained.state_dict())
    assert torch.equal(opened(images), trained(images))
    # Those of the first release have none saved.
    trained.load_state_dict(
        {k: v for k, v in trained.state_dict().items() if "standardize" not in k}
    )
    assert trained.standardize.mean.tolist() == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.parametrize("backbone", ["timm/test_resnet", "timm/test_vit"])
def test_a_frozen_timm_backbone_stays_as_it_is(backbone):
    model, images = build("st_backbone", backbone=backbone, freeze=True, glimpse_size=32)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    optimizer = make_optimizer(model.train(), Optimizer(), fused=False)
    model(images).square().sum().backward()
    optimizer.step()
    changed = {
        k.split(".")[0] for k, v in model.state_dict().items() if not torch.equal(v, before[k])
    }
    assert changed == {"transformer", "classifier"}


@pytest.mark.parametrize(
    ("backbone", "layers", "mean"),
    [
        ("timm/test_resnet", ["layer2", "layer3"], lambda maps: maps.mean((2, 3))),
        ("timm/test_vit", ["norm"], lambda tokens: tokens[:, 1:].mean(1)),
    ],
)
def test_earlier_maps_follow_the_usual_description(backbone, layers, mean):
    options = {"backbone": backbone, "glimpses": 0, "freeze": True, "image_size": 32}
    model, images = build("st_backbone", **options, earlier_maps=True)
    found, seen = model.eval().describe(images), []
    for name in layers:
        model.backbone.get_submodule(name).register_forward_hook(lambda *a: seen.append(mean(a[2])))
    usual = model.backbone(model.standardize(images))
    torch.testing.assert_close(found, torch.cat([usual, *seen], 1))
    exported = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.testing.assert_close(exported.module()(images), model(images))


def test_a_backbone_without_maps_is_named():
    with pytest.raises(ValueError, match="resnet18 doesn't give its maps"):
        build("st_backbone", backbone="resnet18", earlier_maps=True)


def test_a_backbone_has_a_rate_of_its_own():
    model, _ = build("st_backbone", backbone="timm/test_resnet")
    settings = Optimizer(lr=1.0, localizer_lr_scale=0.5, backbone_lr_scale=0.1)
    groups = make_optimizer(model, settings, fused=False).param_groups
    rates = {id(weight): group["base_lr"] for group in groups for weight in group["params"]}
    found = {(name.split(".")[0], rates[id(weight)]) for name, weight in model.named_parameters()}
    assert found == {("transformer", 0.5), ("backbone", 0.1), ("classifier", 1.0)}


@pytest.mark.parametrize(
    "name", ["timm/resnet_18", "timm/hf-hub:timm/resnet18", "timm/local-dir:."]
)
def test_only_timms_own_names_are_taken(name):
    with pytest.raises(ValueError, match="backbone"):
        build("st_backbone", backbone=name)


@pytest.mark.slow
def test_fine_tuning_real_weights_and_opening_them_offline(tmp_path, monkeypatch):
    import timm

    try:
        real = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError:
        pytest.skip("the weights can't be downloaded")
    options = ["model=st_backbone", "model.backbone=timm/resnet18.a1_in1k", "model.pretrained=true"]
    options += [
        "model.glimpse_size=64",
        "model.freeze=true",
        "data.distortion=null",
        "data.limit=600",
    ]
    summary = runs.run(
        tmp_path,
        *options,
        "trainer.max_epochs=4",
        "optimizer.lr=0.01",
        "optimizer.localizer_lr_scale=0.01",
        base=runs.QUIET,
    )
    assert summary["test_accuracy"] > 0.7
    monkeypatch.setattr(timm.models._builder, "load_pretrained", None)
    assert torch.equal(stn.load(tmp_path).backbone.conv1.weight, real.conv1.weight)
