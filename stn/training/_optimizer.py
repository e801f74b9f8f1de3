"""Optimisers, and learning rates as a function of the step alone.

A scheduler object would carry its length and rate into a resumed run, whatever the config says.
"""

import inspect
import math
from typing import Any

import torch
from torch import nn

import stn.nn
from stn.data._errors import InputError, first_line, unknown
from stn.training._muon import Muon
from stn.training._schema import OPTIMIZER, Config, check_section

_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "muon": Muon,
    "sgd": torch.optim.SGD,
}


def check_optimizer(config: Config) -> None:
    if str(config.get("name")) not in _OPTIMIZERS:
        raise unknown("optimizer.name", config.get("name"), _OPTIMIZERS)
    arguments = inspect.signature(_OPTIMIZERS[config["name"]]).parameters.keys() - {"params"}
    check_section(config, OPTIMIZER, "optimizer.", arguments)
    try:
        make_optimizer(nn.Linear(1, 1), config, fused=False)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"optimizer: {first_line(error)}") from error


def make_optimizer(model: nn.Module, config: Config, fused: bool) -> torch.optim.Optimizer:
    """Groups for the localiser and the rest, each with and without weight decay."""
    localizer = {id(parameter) for parameter in stn.nn.localizer_parameters(model)}
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            members.setdefault((id(parameter) in localizer, parameter.ndim > 1), []).append(
                parameter
            )
    groups = [
        {
            "params": parameters,
            "base_lr": config["lr"] * (config["localizer_lr_scale"] if in_localizer else 1),
            "weight_decay": config["weight_decay"] if decays else 0.0,
        }
        for (in_localizer, decays), parameters in sorted(members.items())
    ]
    options = {key: value for key, value in config.items() if key not in OPTIMIZER}
    if "foreach" not in options:
        options.setdefault("fused", fused or None)
    return _OPTIMIZERS[config["name"]](groups, lr=config["lr"], **options)


def rate_factor(config: Config, step: int, steps: int) -> float:
    """The share of the full learning rate at `step`, counted from 0, of `steps`."""
    if config["schedule"] == "constant":
        return 1.0
    if config["schedule"] == "step":
        return 0.1 ** (3 * step // steps)
    warmup = int(config["warmup"] * steps) if config["schedule"] == "one_cycle" else 0
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
