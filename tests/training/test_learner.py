"""The Learner, used with the user's own Lightning Trainer."""

import copy

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import stn
from stn.training import DataModule, Learner, compose, evaluate, predict
from tests.runs import TINY, OwnNet, own_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*many workers")


def trainer_in(folder, **options):
    return Trainer(accelerator="cpu", logger=False, default_root_dir=folder, **options)


def small_model(**options):
    torch.manual_seed(0)
    return stn.models.create("st_cnn", widths=[8], hidden=16, localizer_widths=[4], **options)


def test_plain_loaders_early_stopping_and_checkpoints(tmp_path):
    model = small_model(in_channels=2, image_size=8, num_classes=2)
    loader, (images, labels) = DataLoader(own_dataset(64), 8), own_dataset(64).tensors
    stop = EarlyStopping("val_accuracy", mode="max", patience=2)
    keep = ModelCheckpoint(tmp_path, monitor="val_loss")
    trainer = trainer_in(tmp_path, callbacks=[stop, keep], max_epochs=100)
    trainer.fit(Learner(model), loader, loader)
    assert 2 < trainer.current_epoch < 20 and stop.best_score == 1

    loaded = stn.load(keep.best_model_path)
    loss = torch.nn.functional.cross_entropy(loaded(images), labels)
    assert loss.item() == pytest.approx(keep.best_model_score.item(), rel=1e-5)
    assert (loaded.class_names, loaded.input_shape) == (["0", "1"], [2, 8, 8])
    assert trainer.test(dataloaders=loader, ckpt_path="best")[0]["test_accuracy"] == 1
    torch.testing.assert_close(
        torch.cat(trainer.predict(dataloaders=loader, ckpt_path="best")), loaded(images)
    )
    with pytest.raises(stn.InputError, match="names no data"):
        evaluate(compose([f"checkpoint={keep.best_model_path}"], command="eval"))


def test_only_the_weights_of_the_model_change(tmp_path):
    model = small_model(image_size=8)
    model.classifier[1].weight.data = model.classifier[1].weight.data.contiguous()
    model.classifier[0] = torch.nn.Conv2d(1, 4, 2, padding=0)
    model.classifier[0] = torch.nn.Sequential(model.classifier[0], torch.nn.AdaptiveMaxPool2d(4))

    def settings(network):
        plain = [{k: v for k, v in vars(m).items() if k[0] != "_"} for m in network.modules()]
        return repr(plain), [parameter.stride() for parameter in network.parameters()]

    before = copy.deepcopy(model)
    loader = DataLoader(TensorDataset(torch.rand(8, 1, 8, 8), torch.arange(8)), 4)
    trainer_in(tmp_path, max_epochs=1).fit(Learner(model, compose(TINY)), loader)
    assert settings(model) == settings(before)
    assert not torch.equal(model.classifier[-1].weight, before.classifier[-1].weight)


def test_a_custom_model_is_loaded_into_a_given_instance(tmp_path):
    images = own_dataset().tensors[0]
    loader, model = DataLoader(TensorDataset(images, images.mean((1, 2, 3))), 8), OwnNet(2, 1, 3)
    trainer = trainer_in(tmp_path, max_epochs=1)
    trainer.fit(Learner(model, task=stn.tasks.Regression(loss="huber")), loader, loader)
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(stn.InputError, match="allow="):
        stn.load(path)
    assert torch.equal(stn.load(path, allow=OwnNet(2, 1, 3))(images), model(images))
    error = (model(images)[:, 0] - images.mean((1, 2, 3))).abs().mean()
    assert trainer.callback_metrics["val_mae"].item() == pytest.approx(error.item(), rel=1e-5)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_with_our_data_module_the_commands_open_its_checkpoint(tmp_path, task):
    config = compose([*TINY, "data.distortion=null", f"task={task}"])
    torch.manual_seed(0)
    model = stn.models.create("fcn", num_classes=10 if task == "classification" else 1)
    learner, trainer = Learner(model, config), trainer_in(tmp_path, max_epochs=4)
    trainer.fit(learner, datamodule=DataModule(config["data"]))
    metric = learner.task.headline
    assert learner.progress.samples == 4 * 70 and learner.metrics["val"][metric] > 0.1

    path = f"checkpoint={trainer.checkpoint_callback.best_model_path}"
    report = evaluate(compose([path, "split=val", f"output_dir={tmp_path}/eval"], command="eval"))
    assert report[f"val_{metric}"] == pytest.approx(learner.metrics["val"][metric])
    np.save(tmp_path / "new.npy", torch.rand(3, 28, 28).numpy())
    assert len(predict(compose([path, f"input={tmp_path}/new.npy"], command="predict"))) == 3
