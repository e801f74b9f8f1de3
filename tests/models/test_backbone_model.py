"""The `st_backbone` model, with torchvision and timm backbones."""

import pytest
import torch

import stn
from stn.training._config.schema import Optimizer
from stn.training._loop.optimizers import make_optimizer
from tests import runs
from tests.models.helpers import build_perturbed


def test_a_backbone_uses_and_stores_the_normalization_of_its_weights(monkeypatch):
    from torchvision import models

    tiny = models.shufflenet_v2_x0_5
    monkeypatch.setattr(models, "get_model", lambda name, weights: tiny())
    trained, images = build_perturbed("st_backbone", backbone="efficientnet_v2_l", pretrained=True)
    assert trained.standardize.mean.tolist() == trained.standardize.std.tolist() == [0.5] * 3
    opened, _ = build_perturbed("st_backbone", backbone="efficientnet_v2_l")
    opened.load_state_dict(trained.state_dict())
    assert torch.equal(opened(images), trained(images))
    # State dicts of the first release do not store the normalization.
    trained.load_state_dict(
        {k: v for k, v in trained.state_dict().items() if "standardize" not in k}
    )
    assert trained.standardize.mean.tolist() == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.parametrize("backbone", ["timm/test_resnet", "timm/test_vit"])
def test_a_frozen_timm_backbone_stays_as_it_is(backbone):
    model, images = build_perturbed("st_backbone", backbone=backbone, freeze=True, glimpse_size=32)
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
def test_earlier_maps_are_appended_to_the_usual_features(backbone, layers, mean):
    options = {"backbone": backbone, "glimpses": 0, "freeze": True, "image_size": 32}
    model, images = build_perturbed("st_backbone", **options, earlier_maps=True)
    found, seen = model.eval().describe(images), []
    for name in layers:
        model.backbone.get_submodule(name).register_forward_hook(lambda *a: seen.append(mean(a[2])))
    usual = model.backbone(model.standardize(images))
    torch.testing.assert_close(found, torch.cat([usual, *seen], 1))
    exported = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.testing.assert_close(exported.module()(images), model(images))


def test_a_backbone_without_intermediate_maps_raises():
    with pytest.raises(ValueError, match="resnet18 does not provide intermediate feature maps"):
        build_perturbed("st_backbone", backbone="resnet18", earlier_maps=True)


def test_a_backbone_has_its_own_learning_rate():
    model, _ = build_perturbed("st_backbone", backbone="timm/test_resnet")
    settings = Optimizer(lr=1.0, localizer_lr_scale=0.5, backbone_lr_scale=0.1)
    groups = make_optimizer(model, settings, fused=False).param_groups
    learning_rates = {
        id(weight): group["base_lr"] for group in groups for weight in group["params"]
    }
    found = {
        (name.split(".")[0], learning_rates[id(weight)])
        for name, weight in model.named_parameters()
    }
    assert found == {("transformer", 0.5), ("backbone", 0.1), ("classifier", 1.0)}


@pytest.mark.parametrize(
    "name", ["timm/resnet_18", "timm/hf-hub:timm/resnet18", "timm/local-dir:."]
)
def test_only_names_that_timm_lists_are_accepted(name):
    with pytest.raises(ValueError, match="backbone"):
        build_perturbed("st_backbone", backbone=name)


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


def test_a_vit_is_rebuilt_for_the_size_of_its_weights():
    with torch.device("meta"):
        model = stn.models.create("st_backbone", 3, 518, backbone="vit_h_14", glimpses=0)
        with pytest.raises(ValueError, match=r"takes input images of size \(518, 518\)"):
            stn.models.create(
                "st_backbone", 3, 224, backbone="vit_h_14", glimpses=0, pretrained=True
            )
    assert model.backbone.encoder.pos_embedding.shape[1] == (518 // 14) ** 2 + 1


@pytest.mark.parametrize(
    ("backbone", "builder"),
    [("timm/resnet18", "timm.create_model"), ("resnet18", "torchvision.models.get_model")],
)
def test_a_download_that_fails_in_any_way_names_the_cause(monkeypatch, backbone, builder):
    def fail(*args, **kwargs):
        raise type("ProxyError", (Exception,), {})("403 Forbidden")

    monkeypatch.setattr(builder, fail)
    with pytest.raises(OSError, match=r"pretrained weights of .*403 Forbidden"):
        stn.models.create("st_backbone", backbone=backbone, pretrained=True)
