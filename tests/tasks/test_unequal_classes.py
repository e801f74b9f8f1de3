import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stn import InputError
from stn.tasks import Classification
from stn.training import DataModule, compose
from stn.training._loop.sums import Sums
from tests import runs


def test_metrics_are_those_of_the_whole_split():
    true, predicted = torch.tensor([0, 0, 0, 0, 1, 1, 2]), torch.tensor([0, 0, 0, 1, 1, 3, 0])
    task, sums, logits = Classification(), Sums(), F.one_hot(predicted, 5).float()
    for part in torch.arange(7).split(3):
        sums.add_evaluated(task, logits[part], logits[part], true[part])
    metrics = task.metrics(sums.take(1)[1])
    assert metrics["balanced_accuracy"] == pytest.approx((3 / 4 + 1 / 2 + 0) / 3)
    assert metrics["macro_f1"] == pytest.approx((3 / 4 + 1 / 2 + 0 + 0) / 4)


def fitted(weights):
    task, targets = Classification(class_weights=weights), torch.tensor([0] * 16 + [1] * 4 + [2])
    task.class_names = task.source_classes = ["00", "01", "cat"]
    task.output_size = 3
    task.fit(targets, torch.arange(21))
    task.check(torch.zeros(21, 3), targets)
    return task, targets


@pytest.mark.parametrize(
    ("given", "weights"),
    [
        ("equal", [1, 4, 16]),
        ("sqrt", [1, 2, 4]),
        ([3, 1, 2], [3, 1, 2]),
        ({1: 5, "Cat": 2}, [1, 5, 2]),
    ],
)
def test_class_weights(given, weights):
    task, targets = fitted(given)
    logits, each = torch.randn(21, 3), torch.tensor(weights)[targets]
    losses = -logits.log_softmax(1)[torch.arange(21), targets]
    torch.testing.assert_close(
        task.loss(logits, logits, targets), (losses * each).sum() / each.sum()
    )


def test_weights_with_smoothing_give_torchs_loss_without_waiting_for_the_device():
    task, targets = fitted([3, 1, 2])
    task.label_smoothing, logits, targets[0] = 0.1, torch.randn(21, 3), -100
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss = task.loss(logits, logits, targets)
    expected = F.cross_entropy(logits, targets, torch.tensor([3.0, 1, 2]), label_smoothing=0.1)
    torch.testing.assert_close(loss, expected)
    assert not any("masked_select" in event.name for event in profile.events())


@pytest.mark.parametrize("given", ["even", [1, 2], [1, 2, -1], {"dog": 2}, 3])
def test_bad_class_weights_are_named(given):
    with pytest.raises(InputError, match=r"task\.class_weights"):
        fitted(given)


@pytest.mark.parametrize("headline", ["balanced_accuracy", "macro_f1"])
def test_a_balanced_metric_picks_the_best_checkpoint(tmp_path, headline):
    options = [f"task.headline={headline}", "task.class_weights=sqrt", "data.balance=sqrt"]
    summary = runs.run(tmp_path, *options)
    logged = [row[f"val_{headline}"] for row in runs.rows(tmp_path / "metrics.csv")]
    assert summary["headline"] == headline
    assert summary[f"val_{headline}"] == pytest.approx(
        max(map(float, filter(None, logged))), rel=1e-4
    )


def test_balance_evens_out_an_epoch(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((250, 4, 4)), y=np.arange(250) < 25)
    data = DataModule(
        compose([*runs.image_folder_overrides(tmp_path / "a.npz"), "data.balance=equal"])["data"]
    )
    labels = torch.cat([batch.labels for batch in data.train_dataloader()])
    assert labels.bincount().tolist() == [100, 100]
