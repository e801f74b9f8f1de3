import pytest
import torch

from stn.training._loop.muon import Muon, orthogonalize
from tests.runs import interrupt, resume, run, same_weights


@pytest.mark.parametrize("shape", [(30, 70), (70, 30), (24, 300)])
@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(shape, scale):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scale
    u, _, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    core = u.T @ orthogonalize(matrix).double() @ vh.T
    assert core.diagonal().min() > 0.6 and core.diagonal().max() < 1.25
    assert (core - core.diagonal().diag()).abs().max() < 1e-2


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalize(torch.zeros(30, 40)).any()


def test_thin_tensors_use_adamw_and_hidden_weights_get_a_step_of_similar_size():
    torch.manual_seed(0)
    grads = [torch.randn(shape) for shape in ((10, 50), (50,), (32, 16, 3, 3))]
    results = []
    for kind in (Muon, torch.optim.AdamW):
        results.append([torch.zeros_like(grad, requires_grad=True) for grad in grads])
        for weight, grad in zip(results[-1], grads, strict=True):
            weight.grad = grad
        kind(results[-1], 0.1, (0.9, 0.99)).step()
    ours, adamws = results
    torch.testing.assert_close(ours[:2], adamws[:2])
    assert ours[2].square().mean().sqrt().item() == pytest.approx(0.2 * 0.1, rel=0.3)
    assert (ours[2] * grads[2]).sum() < 0 and ours[2].grad is grads[2]


def test_a_resumed_run_ends_on_the_same_weights(tmp_path):
    muon = ["optimizer=muon", "model.hidden=32"]
    run(tmp_path / "whole", *muon)
    interrupt(tmp_path / "broken", 7, *muon)
    resume(tmp_path / "broken")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
