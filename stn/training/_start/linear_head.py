"""The last layer on a pretrained backbone, solved for on features that are computed once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from stn.models._backbone import GlimpseBackbone
from stn.tasks import _calibration
from stn.training._loop.task_data import TaskData

_DECAYS = (3e-1, 3e-2, 3e-3, 3e-4)  # for features of unit variance; each starts from the last
_LEAST_VARIANCE = 1e-3  # over the mean, so that a feature that hardly stirs isn't blown up
_MOST_ROWS = 20_000  # to choose the decay on, which more would not change


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor
    held_out: Tensor  # each sample's logits from a head that was fitted without its fold


def features_of(model: GlimpseBackbone, data: TaskData, indices: Tensor) -> Tensor:
    """(N, views, F), on the CPU."""
    device, was_training, rows = model.standardize.mean.device, model.training, []
    bar = tqdm(total=len(indices), desc="Features", delay=2, leave=False, disable=None)
    with torch.no_grad(), bar:
        model.eval()
        for batch in data.batches_of(indices):
            images = model.righted(batch.inputs.to(device))[0]
            views = [model.describe(model.view(images, i)) for i in range(model.views)]
            rows.append(torch.stack(views, 1).float().cpu())
            bar.update(len(images))
    model.train(was_training)
    return torch.cat(rows)


def fit_head(features: Tensor, labels: Tensor, folds: Tensor, weights: Tensor) -> Head:
    """Logistic regression, with its decay and its scale chosen by cross-validation.

    Args:
        features: (N, views, F). Each view is a sample, and the answer is their mean.
        folds: each sample's.
        weights: of each class, in the loss.
    """
    centre = features.mean((0, 1))
    variance = (features - centre).square().mean((0, 1))
    scale = (variance + _LEAST_VARIANCE * variance.mean()).sqrt().clamp(min=1e-6)
    rows, classes = (features - centre) / scale, len(weights)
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
        weight / temperature, (bias - weight @ centre) / temperature, logits[best] / temperature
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


def class_weights(data: TaskData) -> Tensor:
    """What `data.balance` and `task.class_weights` would make of each class in training."""
    counts = data.targets[data.splits["train"]].bincount(minlength=data.task.output_size)
    power = {"sqrt": -0.5, "equal": -1.0}.get(str(data.spec.balance), 0.0)
    return counts.clamp(min=1).float() ** power * torch.tensor(
        getattr(data.task, "_weights", None) or 1.0
    )


def install(model: GlimpseBackbone, head: Head) -> None:
    layer = model.classifier[-1]
    assert isinstance(layer, nn.Linear)
    layer.load_state_dict({"weight": head.weight, "bias": head.bias})
