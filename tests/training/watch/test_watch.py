import math
import re
import warnings
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch import nn

from stn import models
from stn.nn import HeatmapLocalizer, MLPLocalizer, SpatialTransformer
from stn.training.watch import (
    CollapseWarning,
    IdleWarning,
    LearningCurves,
    TransformerStatistics,
    WarpPictures,
    save_warps,
)

ORANGE = (0xFF, 0x9F, 0x1C)


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = models.create(
            "st_cnn", 1, 12, 3, widths=[4], localizer_widths=[4], dropout=0.5
        )

    def training_step(self, batch):
        loss = self.model(batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(batch).square().mean(), batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(folder, watched):
    torch.manual_seed(0)
    task, batches = Task(), list(torch.rand(6, 4, 1, 12, 12))
    callbacks = [
        WarpPictures(task.model, lambda: torch.rand(4, 1, 12, 12), folder),
        TransformerStatistics(task.model, batches[0]),
        LearningCurves(folder),
    ]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    L.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=CSVLogger(folder, name="", version="", flush_logs_every_n_steps=1),
        log_every_n_steps=1,
        callbacks=callbacks if watched else [],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(task, loader, loader)
    return task.state_dict()


def fake_trainer(step=5, rank=0):
    rows = []
    logger = SimpleNamespace(log_metrics=lambda metrics, step: rows.append(metrics))
    return SimpleNamespace(
        global_step=step,
        is_global_zero=rank == 0,
        sanity_checking=False,
        loggers=[logger],
        rows=rows,
    )


def fixed(transform, parameters, **options):
    layer = SpatialTransformer(MLPLocalizer(1, size=4), transform, **options)
    layer.head.linear.bias.data = torch.as_tensor(parameters)
    return nn.Sequential(layer)


def test_a_watched_run_leaves_its_files_and_the_same_weights(tmp_path):
    weights = fit(tmp_path / "watched", True)
    torch.testing.assert_close(weights, fit(tmp_path / "plain", False), atol=0, rtol=0)
    folder = tmp_path / "watched"
    assert [int(path.stem) for path in sorted((folder / "frames").iterdir())] == [0, 10, 12]
    with Image.open(folder / "warps.gif") as animation:
        assert animation.n_frames == 3
    for name in ("warps.png", "curves.png"):
        with Image.open(folder / name) as image:
            assert np.asarray(image).std() > 10
    assert "transformer/outside" in (folder / "metrics.csv").read_text()


def preview(model, inputs, folder):
    WarpPictures(model, inputs, folder).on_test_end(fake_trainer(), None)
    with Image.open(folder / "warps.png") as image:
        return np.asarray(image).astype(int)


def test_the_outline_is_where_the_transformer_looks(tmp_path):
    top_right = fixed("attention", [0.5, -0.5, math.log(0.5)])
    tile = preview(top_right, torch.zeros(1, 1, 28, 28), tmp_path)[10:94, 10:94]
    rows, columns = np.nonzero((tile == ORANGE).all(-1))
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (0, 41, 41, 83)


@pytest.mark.parametrize("name", [name for name in models.names() if name != "st_backbone"])
def test_every_model_can_be_drawn_and_measured(name, tmp_path):
    model = models.create(name, 2, 20)
    inputs, trainer = torch.rand(2, 2, *model.image_size), fake_trainer()
    WarpPictures(model, inputs, tmp_path).on_test_end(trainer, None)
    assert [path.name for path in tmp_path.iterdir()] == ["warps.png"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", CollapseWarning)
        TransformerStatistics(model, inputs).on_validation_end(trainer, None)
    assert len(trainer.rows) == (name not in ("fcn", "cnn"))
    assert all(module.training for module in model.modules())


def test_statistics():
    model, trainer = fixed("similarity", [0, 0, -0.5, math.log(0.5)]), fake_trainer()
    TransformerStatistics(model, torch.rand(2, 1, 20, 30)).on_validation_end(trainer, None)
    expected = {"scale": 0.5, "rotation": math.degrees(0.5), "outside": 0, "folded": 0}
    # Over an 8x8 grid from corner to corner, each coordinate has a mean square of 3/7.
    cos, sin = math.cos(0.5) / 2, math.sin(0.5) / 2
    squares = 2 * (cos - 1) ** 2 + (sin * 1.5) ** 2 + (sin / 1.5) ** 2
    expected |= {"variety": 0, "travel": math.sqrt(squares * 3 / 7) / 2}
    expected = {f"transformer/{name}": value for name, value in expected.items()}
    assert trainer.rows == [pytest.approx(expected, abs=1e-3)]


@pytest.mark.parametrize(
    ("transform", "parameters", "message"),
    [
        ("attention", [math.nan] * 3, "not finite.*localizer_lr_scale"),
        ("attention", [30.0, 0, 0], "100% of its sampling points fall outside.*model.bounds"),
        ("attention", [0, 0, 1.4], "zoomed out to 4.1.*model.penalties.scale"),
        ("attention", [0, 0, -4.0], "shrunk.*model.penalties.scale"),
        ("attention", [0.7, 0.7, -1.5], "blank.*model.penalties.identity"),
        ("tps", [0.0, 0, 0.9, 0, -0.9, 0, 0, 0] * 4, "folds.*model.penalties.folding"),
    ],
)
def test_each_collapse_is_drawn_and_reported_once(transform, parameters, message, tmp_path):
    inputs = torch.zeros(2, 1, 20, 20)
    inputs[..., 6:13, 6:13] = torch.rand(7, 7)
    model = fixed(transform, parameters)
    save_warps(model, inputs, tmp_path / "figure.png")
    preview(model, inputs, tmp_path)
    callback = TransformerStatistics(model, inputs)
    with pytest.warns(CollapseWarning, match=message) as caught:
        for _ in range(2):
            callback.on_validation_end(fake_trainer(), None)
    assert len(caught) == 1


def test_other_ranks_do_nothing(tmp_path):
    model, inputs, trainer = fixed("rigid", [0.0] * 3), torch.rand(2, 1, 8, 8), fake_trainer(0, 1)
    callback = WarpPictures(model, inputs, tmp_path)
    for hook in (callback.on_train_start, callback.on_train_end, callback.on_test_end):
        hook(trainer, None)
    TransformerStatistics(model, inputs).on_validation_end(trainer, None)
    assert not trainer.rows
    assert not list(tmp_path.iterdir())


def test_a_resumed_run_continues_the_animation(tmp_path):
    model, inputs = fixed("rigid", [0.0] * 3), torch.rand(2, 1, 8, 8)
    WarpPictures(model, inputs, tmp_path).on_train_start(fake_trainer(0), None)
    WarpPictures(model, inputs, tmp_path).on_train_end(fake_trainer(30), None)
    with Image.open(tmp_path / "warps.gif") as animation:
        assert animation.n_frames == 2


def test_an_image_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    callback = WarpPictures(fixed("rigid", [0.0] * 3), torch.rand(2, 1, 8, 8), tmp_path / "file")
    with pytest.warns(UserWarning, match="Could not write warps.png"):
        callback.on_test_end(fake_trainer(), None)


def test_curves_from_a_file_that_ends_in_half_a_row(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,train_loss,val_loss\n1,2.0,\n2,nan,1.5\n3,1e")
    LearningCurves(tmp_path).on_fit_end(fake_trainer(), None)
    assert (tmp_path / "curves.png").exists()


@pytest.mark.parametrize(
    ("weight", "bias", "symptom"),
    [(0, 0, "has moved by only 0.0%"), (0, 0.3, "between samples.*heatmap"), (0.2, 0, None)],
)
def test_a_transformer_that_does_nothing_is_named(weight, bias, symptom):
    torch.manual_seed(0)
    model = nn.Sequential(SpatialTransformer(MLPLocalizer(1, size=4), "translation"))
    nn.init.normal_(model[0].head.linear.weight, std=weight)
    nn.init.constant_(model[0].head.linear.bias, bias)
    statistics = TransformerStatistics(model, torch.randn(16, 1, 4, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        statistics.on_train_end(SimpleNamespace(global_step=50, is_global_zero=True), None)
    assert [each.category for each in caught] == [IdleWarning] * bool(symptom)
    assert not symptom or re.search(symptom, str(caught[0].message))


def test_feature_maps_are_drawn_in_color_and_heat_maps_get_a_panel(tmp_path):
    def draw(localizer, images):
        return preview(SpatialTransformer(localizer), images, tmp_path)

    maps = torch.zeros(1, 16, 12, 12)
    maps[0, 5, :6], maps[0, 9, :, :4] = 30, 20  # the first channels are empty
    tile = draw(MLPLocalizer(16), maps)[14:90, 14:90]
    assert len(np.unique(tile.reshape(-1, 3), axis=0)) == 4 and tile.max() == 255
    dense, heat = (draw(kind(16), maps) for kind in (MLPLocalizer, HeatmapLocalizer))
    assert heat.shape[1] - dense.shape[1] == 86
    assert np.abs(heat[10:94, 96:180] - ORANGE).sum(2).min() < 40
