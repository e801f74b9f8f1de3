"""A short training in plain torch, which needs neither Lightning nor Hydra."""

import pytest
import torch
import torch.nn.functional as F

import stn
from stn.backends import report
from stn.data import distortions
from stn.data._mnist import open_sample
from tests.cuda.workloads import deterministic

pytestmark = pytest.mark.slow  # under the emulator


def losses(device, steps, **autocast):
    digits, rts = open_sample(), distortions.create("rts", degrees=15, shift=2)
    generator = torch.manual_seed(0)
    model = stn.models.create("st_fcn", in_channels=1, image_size=28, num_classes=10).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for batch in torch.arange(32 * steps).split(32):
        images, labels = digits.images[batch].to(device) / 255, digits.labels[batch].to(device)
        with torch.autocast(device.type, **autocast):
            inputs, targets = rts(images, labels, generator)
            loss = F.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize("mixed", [False, True])
def test_a_transformer_network_learns(gpu, mixed):
    history = list(losses(gpu, 150, dtype=torch.bfloat16, enabled=mixed))
    assert sum(history[-20:]) / 20 < 1.2  # chance is 2.3


def test_a_deterministic_run_repeats(gpu):
    with deterministic():
        assert list(losses(gpu, 10, enabled=False)) == list(losses(gpu, 10, enabled=False))


def test_the_doctor_is_content(gpu):
    assert [check for check in report() if not check.ok] == []
