"""Builds optimizers, and computes the learning rate from the step number alone.

torch's schedulers are not used, because their saved state includes the total number of steps and
the learning rate. Resuming would restore those old values, even if the config has changed them.
"""

import inspect
import math
from typing import Any

import torch
from torch import nn

import stn.nn
from stn._base.errors import InputError, first_line
from stn._base.registry import Registry
from stn._base.settings import check_arguments, check_keys
from stn.training._config.schema import Optimizer
from stn.training._loop.muon import Muon

_OPTIMIZERS = Registry[torch.optim.Optimizer](
    "optimizer",
    {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "muon": Muon, "sgd": torch.optim.SGD},
)


def check_optimizer(settings: Optimizer) -> None:
    make = _OPTIMIZERS.find("optimizer.name", settings.name)
    known = {*inspect.signature(make).parameters, *Optimizer.model_fields} - {"params"}
    check_keys(settings.others, known, "optimizer.")
    check_arguments(make, settings.others, "optimizer.")
    try:
        make_optimizer(nn.ModuleDict({"backbone": nn.Linear(1, 1)}), settings, fused=False)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"optimizer: {first_line(error)}") from error


def make_optimizer(model: nn.Module, settings: Optimizer, fused: bool) -> torch.optim.Optimizer:
    """Return an optimizer with parameter groups for the localizers, the backbone and the rest.

    Each of these parts has its own learning rate. Weight decay applies only to parameters with more
    than one dimension.
    """
    groups = _parameter_groups(model, settings)
    make, options = _OPTIMIZERS.find("optimizer.name", settings.name), settings.others
    if "foreach" not in options and "fused" in inspect.signature(make).parameters:
        options.setdefault("fused", fused or None)
    return make(groups, lr=settings.lr, **options)


def _parameter_groups(model: nn.Module, settings: Optimizer) -> list[dict[str, Any]]:
    scales = [1, settings.localizer_lr_scale, settings.backbone_lr_scale or 0]
    parts = dict.fromkeys(map(id, stn.nn.localizer_parameters(model)), 1)
    if settings.backbone_lr_scale is not None:
        backbones = [m for name, m in model.named_modules() if name.split(".")[-1] == "backbone"]
        if not backbones:
            raise InputError(
                "optimizer.backbone_lr_scale is set, but the model has no submodule called "
                "'backbone'; set optimizer.backbone_lr_scale=null"
            )
        parts |= dict.fromkeys(map(id, nn.ModuleList(backbones).parameters()), 2)
    members: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for weight in model.parameters():
        if weight.requires_grad:
            members.setdefault((parts.get(id(weight), 0), weight.ndim > 1), []).append(weight)
    return [
        {
            "params": parameters,
            "base_lr": settings.lr * scales[part],
            "weight_decay": settings.weight_decay if decays else 0.0,
        }
        for (part, decays), parameters in sorted(members.items())
    ]


def renumber_moments(
    model: nn.Module, state: dict[int, Any], saved: Optimizer, settings: Optimizer
) -> dict[int, Any]:
    """Convert a per-parameter state from the optimizer of `saved` to that of `settings`.

    torch identifies a parameter by its position in the optimizer. The backbone has its own groups
    only if `backbone_lr_scale` is set, so setting or unsetting that key changes the positions.
    """
    if (saved.backbone_lr_scale is None) == (settings.backbone_lr_scale is None):
        return state
    before, now = (
        [weight for group in _parameter_groups(model, each) for weight in group["params"]]
        for each in (saved, settings)
    )
    positions = {weight: position for position, weight in enumerate(now)}
    return {positions[before[position]]: moments for position, moments in state.items()}


def load_moments(optimizer: torch.optim.Optimizer, state: dict[int, Any]) -> None:
    """Load the optimizer's per-parameter state, but keep the learning rates from the config."""
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    # Give each state tensor, such as Adam's moments, the memory layout of its weight. Fused
    # optimizers assume that both tensors store their elements in the same order, but the state may
    # have been saved on a device that used another layout.
    for weight, moments in optimizer.state.items():
        for name, moment in moments.items():
            if torch.is_tensor(moment) and moment.ndim and moment.shape == weight.shape:
                moments[name] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)


class Schedule:
    """Sets the optimizer's learning rates at each step.

    A constant schedule sets them only once, so that a callback is free to change them later.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, settings: Optimizer, steps: int) -> None:
        self._optimizer, self._settings, self._steps = optimizer, settings, steps
        self._factor = 1.0
        self._learning_rates: list[float] | None = None

    def move_to(self, step: int) -> None:
        if self._learning_rates is not None and self._settings.schedule == "constant":
            return
        self._check_unchanged()
        self._factor = lr_factor(self._settings, min(step, self._steps - 1), self._steps)
        for group in self._optimizer.param_groups:
            group["lr"] = group.setdefault("base_lr", group["lr"]) * self._factor
        self._learning_rates = [group["lr"] for group in self._optimizer.param_groups]

    def current_lr(self) -> float:
        """Return the current learning rate.

        The result is not multiplied by `localizer_lr_scale` or `backbone_lr_scale`.
        """
        self._check_unchanged()
        first = self._optimizer.param_groups[0]
        fraction = first["lr"] / first["base_lr"] if first["base_lr"] else self._factor
        return self._settings.lr * fraction

    def _check_unchanged(self) -> None:
        groups = zip(self._optimizer.param_groups, self._learning_rates or (), strict=False)
        if self._settings.schedule != "constant" and any(g["lr"] != lr for g, lr in groups):
            raise InputError(
                "a callback changes the learning rate, which the schedule would undo; set "
                "optimizer.schedule=constant to let the callback control the learning rate"
            )


def lr_factor(settings: Optimizer, step: int, steps: int) -> float:
    """Return the fraction of the full learning rate to use at `step` (from 0) out of `steps`."""
    if settings.schedule == "constant":
        return 1.0
    if settings.schedule == "step":
        return 0.1 ** (3 * step // steps)
    warmup = int(settings.warmup * steps) if settings.schedule == "one_cycle" else 0
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
