"""Training avoids the operators that Apple's MPS backend lacks. MPS is imitated on the CPU."""

import sys

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import stn
import stn.functional as SF
from stn.backends import _select
from tests.runs import run

close = torch.testing.assert_close


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.name()
        assert not (name.startswith("aten::") and "adaptive" in name), name
        assert "batch_norm" not in name or args[0].is_contiguous(), name
        if name.startswith("stn::"):  # also check the calls that the reference implementation makes
            with self:
                return OPERATORS[name.removeprefix("stn::")]._run(*args)
        return function(*args, **(kwargs or {}))


OPERATORS = {
    value.name: value
    for name, module in list(sys.modules.items())
    if name.startswith("stn.functional._ops.")
    for value in vars(module).values()
    if isinstance(value, stn.functional._ops.operator.Operator)
}


def test_training_needs_nothing_that_mps_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr("stn._base.devices.is_apple", lambda device: True)
    with _select.using(None):
        for shape, size in (((2, 3, 7, 10), (3, 4)), ((1, 2, 5, 4, 9), (2, 6, 3))):
            for kind in ("max", "avg"):
                x = torch.randint(4, shape).float().requires_grad_()
                name = f"adaptive_{kind}_pool{len(size)}d"
                ours, theirs = (getattr(each, name)(x, size) for each in (SF, F))
                close(ours, theirs)
                close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))
        with LikeMps():
            short = ["trainer.max_steps=1", "data.limit=20", "model.localizer_size=11"]
            assert run(tmp_path, *short)["train_steps"] == 1
