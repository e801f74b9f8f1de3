"""Fits the linear layer (the head) on top of a pretrained backbone, using precomputed features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from stn.models._backbone import GlimpseBackbone
from stn.tasks import Classification, _calibration
from stn.training._loop.task_data import TaskData

# The weight decays to try, for features of unit variance. The fit for each decay starts from the
# weights that were fitted with the previous decay.
_DECAYS = (3e-1, 3e-2, 3e-3, 3e-4)
# This fraction of the mean variance is added to each feature's variance, so that standardizing
# doesn't magnify a feature that is almost constant.
_VARIANCE_FLOOR = 1e-3
# Each cross-validation fit uses at most this many feature vectors. Using more would not change
# which weight decay is chosen.
_MAX_ROWS = 20_000


class FittedHead(NamedTuple):
    """A fitted linear layer, with its cross-validated predictions.

    Attributes:
        weight: The layer's weight, (classes, features).
        bias: The layer's bias, (classes,).
        held_out: Each sample's logits from a layer that was fitted without that sample's fold.
    """

    weight: Tensor
    bias: Tensor
    held_out: Tensor


def fit_to(model: nn.Module, data: TaskData, indices: Tensor) -> FittedHead:
    """Fit the last linear layer of an `st_backbone` model to the samples at `indices`.

    The fitted weights are returned. They are not copied into the model.
    """
    features = _features_of(model, data, indices)
    return fit_head(features, data.targets[indices], data.folds(indices), _class_weights(data))


def _last_layer(model: nn.Module) -> nn.Module:
    inner = next(module for module in model.modules() if isinstance(module, GlimpseBackbone))
    return inner.classifier[-1]


def _features_of(model: nn.Module, data: TaskData, indices: Tensor) -> Tensor:
    """Run the model, and return its last layer's inputs as (N, views, features) on the CPU.

    A view is one of the rotated copies of an image that the model processes.
    """
    layer, was_training = _last_layer(model), model.training
    device = next(layer.parameters()).device
    rows: list[Tensor] = []
    views: list[Tensor] = []  # The hook adds one tensor for each view (rotated copy) of a batch.
    bar = tqdm(total=len(indices), desc="Features", delay=2, leave=False, disable=None)
    with torch.no_grad(), bar, layer.register_forward_pre_hook(lambda _, x: views.append(x[0])):
        model.eval()
        for batch in data.batches_of(indices, data.spec.num_workers):
            model(batch.inputs.to(device))
            rows.append(torch.stack(views, 1).float().cpu())
            views.clear()
            bar.update(len(batch.inputs))
    model.train(was_training)
    return torch.cat(rows)


def fit_head(features: Tensor, labels: Tensor, folds: Tensor, weights: Tensor) -> FittedHead:
    """Fit a logistic regression, choosing its weight decay and temperature by cross-validation.

    Args:
        features: The features of each view (rotated copy) of each image, (N, views, features). Each
            view is a separate training sample, and a prediction averages over the views.
        labels: The class index of each image, (N,).
        folds: The cross-validation fold of each image, (N,).
        weights: The loss weight of each class, (classes,).
    """
    center = features.mean((0, 1))
    variance = (features - center).square().mean((0, 1))
    scale = (variance + _VARIANCE_FLOOR * variance.mean()).sqrt().clamp(min=1e-6)
    rows, classes = (features - center) / scale, len(weights)
    logits = rows.new_zeros(len(_DECAYS), len(rows), classes)
    for fold in folds.unique() if len(folds.unique()) > 1 else ():
        rest = (folds != fold).nonzero()[:, 0]
        rest = rest[:: 1 + len(rest) * rows.shape[1] // _MAX_ROWS]
        for decay_logits, layer in zip(
            logits, _fit_per_decay(rows[rest], labels[rest], weights, _DECAYS), strict=True
        ):
            decay_logits[folds == fold] = F.linear(rows[folds == fold].mean(1), *layer)
    losses = torch.stack([_calibration.losses(each, labels).mean(0) for each in logits])
    best = int(losses.amin(1).argmin())
    temperature = _calibration.best_temperature(losses[best] * len(labels))
    weight, bias = _fit_per_decay(rows, labels, weights, _DECAYS[: best + 1])[-1]
    weight = weight / scale
    return FittedHead(
        weight / temperature, (bias - weight @ center) / temperature, logits[best] / temperature
    )


def _fit_per_decay(
    rows: Tensor, labels: Tensor, weights: Tensor, decays: Sequence[float]
) -> list[tuple[Tensor, Tensor]]:
    """Fit one logistic regression per weight decay with L-BFGS. Return each (weight, bias)."""
    inputs, targets = rows.flatten(0, 1), labels.repeat_interleave(rows.shape[1])
    weight = rows.new_zeros(len(weights), rows.shape[2], requires_grad=True)
    bias = rows.new_zeros(len(weights), requires_grad=True)
    layers = []
    for decay in decays:
        solver = torch.optim.LBFGS(
            [weight, bias], max_iter=40, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss(decay: float = decay) -> Tensor:
            weight.grad = bias.grad = None
            value = F.cross_entropy(F.linear(inputs, weight, bias), targets, weights)
            value = value + decay / 2 * weight.square().sum()
            value.backward()
            return value.detach()

        solver.step(loss)
        layers.append((weight.detach().clone(), bias.detach().clone()))
    return layers


def _class_weights(data: TaskData) -> Tensor:
    """Return each class's loss weight, combining `data.balance` and `task.class_weights`."""
    counts = data.targets[data.splits["train"]].bincount(minlength=data.task.output_size)
    power = {"sqrt": -0.5, "equal": -1.0}.get(str(data.spec.balance), 0.0)
    assert isinstance(data.task, Classification)
    return counts.clamp(min=1).float() ** power * torch.tensor(data.task.loss_weights or 1.0)


def install(model: nn.Module, head: FittedHead) -> None:
    """Copy the fitted weight and bias into the model's last layer."""
    _last_layer(model).load_state_dict({"weight": head.weight, "bias": head.bias})
