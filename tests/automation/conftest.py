import pytest
import torch

from stn._automation import backbones
from stn.models._backbone import GlimpseBackbone
from tests.automation.helpers import write_shapes


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), count=30, size=(24, 24))


@pytest.fixture
def backbone_batches(monkeypatch):
    """Replace downloads with seeded weights, and record the size of each batch of the backbone."""
    import timm

    create, describe, seen = timm.create_model, GlimpseBackbone.describe, []

    def offline(name, pretrained, **options):
        if pretrained and name != "test_resnet":
            raise ConnectionError("no network")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return create(name, False, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.setattr(
        GlimpseBackbone, "describe", lambda self, x: seen.append(len(x)) or describe(self, x)
    )
    monkeypatch.setattr(backbones, "_is_reachable", lambda url: True)
    return seen
