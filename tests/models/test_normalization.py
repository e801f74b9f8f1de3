import pytest
import torch

import stn
from stn.training import compose
from tests import runs
from tests.models.helpers import build_perturbed

NORMALIZED = [name for name in stn.models.names() if "normalize" in stn.models.options(name)]


@pytest.mark.parametrize("name", [name for name in NORMALIZED if name != "polar"])
def test_a_fixed_mean_and_std_match_normalizing_the_input(name):
    options = {"padding_mode": "border"} if "padding_mode" in stn.models.options(name) else {}
    mean, std = [0.2, 0.4, 0.6], 0.25
    inside, images = build_perturbed(name, normalize={"mean": mean, "std": std}, **options)
    before = (images - torch.tensor(mean).view(3, *[1] * (images.dim() - 2))) / std
    torch.testing.assert_close(
        inside(images), build_perturbed(name, **options)[0](before), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", NORMALIZED)
def test_per_image_ignores_the_exposure(name):
    model, images = build_perturbed(name, normalize="image")
    plain, _ = build_perturbed(name)
    change = [(each(images) - each(0.6 * images)).abs().max() for each in (model, plain)]
    assert change[0] < 0.1 * change[1]


@pytest.mark.parametrize(
    "setting", ["data", "z", {"mean": 0}, {"mean": [0, 0], "std": 1}, {"mean": 0, "std": 0}]
)
def test_bad_settings_raise_an_error_that_names_the_option(setting):
    with pytest.raises(ValueError, match="normalize"):
        build_perturbed("cnn", normalize=setting)


@pytest.mark.parametrize("setting", ["data", "log"])
@pytest.mark.slow
def test_normalization_is_stored_in_checkpoints_and_exports(tmp_path, setting):
    runs.run(tmp_path, f"model.normalize={setting}", "data.distortion=null", "trainer.max_epochs=1")
    if setting == "data":  # MNIST has a mean of 0.131 and a standard deviation of 0.308.
        stored = runs.read(tmp_path)["model"]["options"]["normalize"]
        assert stored["mean"] + stored["std"] == pytest.approx([0.131, 0.308], abs=0.015)
    # The export command compares the outputs of the exported file with those of the model.
    stn.training.export(
        compose([f"checkpoint={tmp_path}", f"output={tmp_path}/m.onnx"], command="export")
    )
    assert (tmp_path / "m.onnx").exists()
