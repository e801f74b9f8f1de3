"""The last layer on a pretrained backbone, solved for on features that are computed once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from stn.models._backbone import GlimpseBackbone
from stn.tasks import Classification, _calibration
from stn.training._loop.task_data import TaskData

_DECAYS = (3e-1, 3e-2, 3e-3, 3e-4)  # for features of unit variance; each starts from the last
_LEAST_VARIANCE = 1e-3  # over the mean, so that a feature that hardly varies isn't magnified
_MOST_ROWS = 20_000  # to choose the decay on, which more would not change


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor
    held_out: Tensor  # each sample's logits from a head that was fitted without its fold


def fit_to(model: nn.Module, data: TaskData, indices: Tensor) -> Head:
    """Fit a head for the `st_backbone` in `model` to these samples."""
    features = _features_of(model, data, indices)
    return fit_head(features, data.targets[indices], data.folds(indices), _class_weights(data))


def _last_layer(model: nn.Module) -> nn.Module:
    inner = next(module for module in model.modules() if isinstance(module, GlimpseBackbone))
    return inner.classifier[-1]


def _features_of(model: nn.Module, data: TaskData, indices: Tensor) -> Tensor:
    """The inputs (N, views, F) of the last layer, on the CPU."""
    layer, was_training = _last_layer(model), model.training
    device = next(layer.parameters()).device
    rows: list[Tensor] = []
    views: list[Tensor] = []  # the layer is called once for each view of a batch
    bar = tqdm(total=len(indices), desc="Features", delay=2, leave=False, disable=None)
    with torch.no_grad(), bar, layer.register_forward_pre_hook(lambda _, x: views.append(x[0])):
        model.eval()
        for batch in data.batches_of(indices):
            model(batch.inputs.to(device))
            rows.append(torch.stack(views, 1).float().cpu())
            views.clear()
            bar.update(len(batch.inputs))
    model.train(was_training)
    return torch.cat(rows)


def fit_head(features: Tensor, labels: Tensor, folds: Tensor, weights: Tensor) -> Head:
    """Logistic regression, with its decay and its scale chosen by cross-validation.

    Args:
        features: (N, views, F). Each view is a sample, and the answer is their mean.
        folds: the fold of each sample.
        weights: of each class, in the loss.
    """
    center = features.mean((0, 1))
    variance = (features - center).square().mean((0, 1))
    scale = (variance + _LEAST_VARIANCE * variance.mean()).sqrt().clamp(min=1e-6)
    rows, classes = (features - center) / scale, len(weights)
    logits = rows.new_zeros(len(_DECAYS), len(rows), classes)
    for fold in folds.unique() if len(folds.unique()) > 1 else ():
        rest = (folds != fold).nonzero()[:, 0]
        rest = rest[:: 1 + len(rest) * rows.shape[1] // _MOST_ROWS]
        for found, layer in zip(
            logits, _solved(rows[rest], labels[rest], weights, _DECAYS), strict=True
        ):
            found[folds == fold] = F.linear(rows[folds == fold].mean(1), *layer)
    losses = torch.stack([_calibration.losses(each, labels).mean(0) for each in logits])
    best = int(losses.amin(1).argmin())
    temperature = _calibration.best_temperature(losses[best] * len(labels))
    weight, bias = _solved(rows, labels, weights, _DECAYS[: best + 1])[-1]
    weight = weight / scale
    return Head(
        weight / temperature, (bias - weight @ center) / temperature, logits[best] / temperature
    )


def _solved(
    rows: Tensor, labels: Tensor, weights: Tensor, decays: Sequence[float]
) -> list[tuple[Tensor, Tensor]]:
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
    """What `data.balance` and `task.class_weights` would make of each class in training."""
    counts = data.targets[data.splits["train"]].bincount(minlength=data.task.output_size)
    power = {"sqrt": -0.5, "equal": -1.0}.get(str(data.spec.balance), 0.0)
    assert isinstance(data.task, Classification)
    return counts.clamp(min=1).float() ** power * torch.tensor(data.task.loss_weights or 1.0)


def install(model: nn.Module, head: Head) -> None:
    _last_layer(model).load_state_dict({"weight": head.weight, "bias": head.bias})
