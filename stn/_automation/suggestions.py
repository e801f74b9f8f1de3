"""Pure functions that suggest settings for the data. Each returns a partial config.

The argument `given` holds the settings that the user set, which take priority over suggestions.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import stn.models
from stn._automation import backbones
from stn._base.configs import defaults_in
from stn.training._config.resolve import AUTO, is_unset
from stn.training._config.schema import Config

Given = Mapping[str, Any]

# The suggested number of epochs is this value divided by the size of the training set, within the
# limits below. Training on this many samples takes about a minute on two CPU cores.
_SAMPLES_PER_RUN = 50_000
_MIN_EPOCHS, _MAX_EPOCHS = 12, 240
_MIN_STEPS = 200
_VALIDATIONS = 10
# With fewer validation images than this, the last epoch's weights are kept instead of the best
# epoch's. In an experiment with 25 validation images, the epoch with the best validation score was
# in fact worse than the last epoch.
_MIN_VALIDATION_SAMPLES = 100
_FINE_TUNING_EPOCHS = 4
# Clustering needs this many steps even on a small data set, to find out which prototypes to keep.
_CLUSTERING_EPOCHS, _MIN_CLUSTERING_STEPS = 6, 4200
# The model `st_backbone` has an optional spatial transformer, which `glimpses=0` removes. We
# suggest `glimpses=0` if every model option that the user has set is in this tuple. A value of
# `glimpses` that the user has set overrides the suggestion.
_BACKBONE_OPTIONS = (
    *("name", "backbone", "pretrained", "freeze", "keep_statistics", "earlier_maps"),
    *("glimpses", "hidden", "dropout", "views"),
)


class ImageFacts(NamedTuple):
    """The image size, sample counts and batch size of a data set of images."""

    size: tuple[int, ...]
    training_samples: int
    validation_samples: int
    batch_size: int


def suggested_before_reading(given: Given) -> Config:
    """Suggest a small network that quickly learns to straighten the bundled MNIST digits.

    For any other data, suggest nothing.
    """
    data, model = (given.get(section) for section in ("data", "model"))
    if not (given.get("recipe") and isinstance(data, dict) and data.get("name") == "mnist_sample"):
        return {}
    options: Config = {}
    name = model.get("name") if isinstance(model, dict) else None
    if name in ("cnn", "st_cnn"):
        options["widths"] = [16, 32]
    if name == "st_cnn":
        options |= {"transform": "similarity", "start": 0.7, "glimpse_size": 20}
        options["localizer_widths"] = [16, 32, 64]
        # The equivariance penalty teaches the localizer to predict each digit's rotation angle.
        # That penalty stays the same if all predicted angles are off by a constant, so the identity
        # penalty is added to keep this constant near zero.
        options["penalties"] = {"equivariance": 3.0, "identity": 0.05}
    return {"model": options, "trainer": {"max_epochs": 7}}


def suggested_for_images(given: Given, facts: ImageFacts) -> Config:
    """Suggest the model options, optimizer and number of epochs for classifying image files.

    The suggested values were chosen by comparing alternatives on held-out training images.
    """
    model = given["model"]
    if not given.get("recipe"):
        return {}
    if backbones.is_pretrained(model) or (given.get("init") and model["name"] == "st_backbone"):
        return _for_trained_backbone(given, facts)
    return {} if given.get("init") else _for_new_network(given, facts)


def suggested_for_clustering(given: Given, facts: ImageFacts, is_plain: bool) -> Config:
    """Suggest how to compare images with prototypes, how long to train, and which weights to keep.

    `is_plain` says whether the images show their objects on a plain background.
    """
    if not given.get("recipe"):
        return {}
    steps_per_epoch = math.ceil(facts.training_samples / facts.batch_size)
    epochs = max(_CLUSTERING_EPOCHS, math.ceil(_MIN_CLUSTERING_STEPS / steps_per_epoch))
    # Earlier weights may still have spare prototypes, which hold some of the images.
    suggested: Config = {"trainer": {"max_epochs": epochs}, "save": {"keep": "last"}}
    if is_plain:
        # These two options suppress clutter and uneven lighting. If there is none, they only
        # discard information about the object.
        suggested["model"] = {"focus": None, "local_contrast": None}
    has_own_interval = given.get("callbacks") or given["trainer"].get("val_check_interval")
    if is_unset(given, "trainer.max_epochs") and not has_own_interval:
        suggested["trainer"]["check_val_every_n_epoch"] = math.ceil(epochs / _VALIDATIONS)
    return suggested


def _for_new_network(given: Given, facts: ImageFacts) -> Config:
    """Suggest the settings for a network that is trained from scratch."""
    model, optimizer = given["model"], given["optimizer"]
    suggested: Config = {"model": {}, "optimizer": {}, **_training_length(given, facts)}
    # If the user set a learning rate or another AdamW argument, keep AdamW and don't suggest Muon.
    has_adamw_options = optimizer.keys() - defaults_in("optimizer/adamw").keys()
    is_default = is_unset(given, "optimizer.name") and is_unset(given, "optimizer.lr")
    if is_default and not has_adamw_options and model["name"] in stn.models.names():
        suggested["optimizer"] |= {"name": "muon", "lr": 1e-2}
    if model["name"] in ("cnn", "st_cnn"):
        suggested["model"] |= {"normalize": "data", "widths": [16, 32, 64, 96], "average": True}
    places_window = model.get("localizer") == "heatmap" or model.get("start")
    if model["name"] == "st_cnn" and is_unset(given, "model.transform") and not places_window:
        # `bounds` limits how far the transformer can move and zoom. Without this limit, it learns
        # to crop the same region from every image, and the classifier never sees the rest.
        suggested["model"] |= {"transform": "attention", "bounds": 0.1}
        suggested["model"] |= {"padding_mode": "reflection", "glimpse_size": list(facts.size)}
        suggested["optimizer"]["localizer_lr_scale"] = 0.1
    return suggested


def _training_length(given: Given, facts: ImageFacts) -> Config:
    """Suggest the number of epochs, how often to validate, and which weights to keep."""
    if not is_unset(given, "trainer.max_epochs"):
        return {}
    epochs = round(_SAMPLES_PER_RUN / facts.training_samples)
    epochs = min(max(epochs, _MIN_EPOCHS), _MAX_EPOCHS)
    steps_per_epoch = math.ceil(facts.training_samples / facts.batch_size)
    epochs = max(epochs, math.ceil(_MIN_STEPS / steps_per_epoch))
    suggested: Config = {"trainer": {"max_epochs": epochs}}
    # Callbacks such as early stopping expect a validation after every epoch, and expect the best
    # epoch to be kept. So if the user has set callbacks, don't change how often to validate or
    # which weights to keep. The same applies if the user has set a validation interval.
    if not (given.get("callbacks") or given["trainer"].get("val_check_interval")):
        suggested["trainer"]["check_val_every_n_epoch"] = math.ceil(epochs / _VALIDATIONS)
        if facts.validation_samples < _MIN_VALIDATION_SAMPLES:
            suggested["save"] = {"keep": "last"}
    return suggested


def _for_trained_backbone(given: Given, facts: ImageFacts) -> Config:
    """Suggest the settings for a model with a trained backbone.

    The model's linear head is fitted in a separate step, before gradient descent starts. So if the
    backbone is frozen and nothing else needs training, zero epochs are suggested.
    """
    user_options = {key: value for key, value in given["model"].items() if value != AUTO}
    transformer_options = user_options.keys() - {*_BACKBONE_OPTIONS}
    # Suggest `glimpses=0`, which removes the model's spatial transformer, unless the user has set
    # an option of the spatial transformer. `localizer=angle` does not count as such an option,
    # because it only rotates the input of the whole model.
    if user_options.get("localizer") == "angle":
        transformer_options -= {"localizer"}
    options: Config = {} if transformer_options else {"glimpses": 0}
    model = stn.models.options("st_backbone") | options | user_options
    suggested: Config = {"model": options}
    asks_for_steps = (
        not is_unset(given, "optimizer.lr")
        or given["data"].get("augment") not in (AUTO, None)
        or given["trainer"].get("max_steps") not in (None, -1)
    )
    if not model["freeze"]:
        suggested["trainer"] = {"max_epochs": _FINE_TUNING_EPOCHS}
    elif not (model["glimpses"] or model["hidden"] or asks_for_steps):
        suggested["trainer"] = {"max_epochs": 0}
        options["earlier_maps"] = backbones.supports_earlier_maps(model["backbone"], facts.size)
    if is_unset(given, "optimizer.lr") and model["hidden"] is None:
        suggested["optimizer"] = {"lr": 5e-4, "backbone_lr_scale": 0.05}
        # Freeze the backbone's batch normalization statistics, because the linear head is fitted
        # with them. Updating them would change the head's inputs, and the learning rate suggested
        # above is too low for the head to adapt.
        options["keep_statistics"] = True
    return suggested
