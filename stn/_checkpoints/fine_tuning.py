"""`init=`: starting a new run from a trained model."""

import logging
from typing import Any

from torch import nn

from stn._base.errors import InputError, list_briefly
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.models import FROM_DATA, without_download
from stn._checkpoints.opening import open_checkpoint

log = logging.getLogger(__name__)


def model_section(init: str) -> dict[str, Any]:
    """The config's `model` section that builds the trained model's like, for any data."""
    model = open_checkpoint(init)["model"]
    if "." in str(model.get("name")):
        raise InputError(
            f"init={init} holds the model {model['name']!r}, which is not part of stn-toolkit; "
            f"if you trust that code, add model={model['name']} and its options"
        )
    options = {key: value for key, value in model["options"].items() if key not in FROM_DATA}
    return {"name": model["name"], **without_download(options)}


def take_weights(model: nn.Module, checkpoint: Checkpoint, init: str) -> None:
    """Copy the tensors that fit. Other classes or channels leave the last or first layer fresh."""
    trained, own = checkpoint["state_dict"], model.state_dict()
    unfit = [key for key in own if key not in trained or trained[key].shape != own[key].shape]
    fresh = {key.rpartition(".")[0] for key in unfit}  # a bias goes with its weight
    taken = {key: trained[key] for key in own if key.rpartition(".")[0] not in fresh}
    if 2 * len(taken) < min(len(own), len(trained)):
        raise InputError(
            f"init={init} doesn't fit the model: {len(unfit)} of {len(own)} tensors differ, such "
            f"as {list_briefly(unfit, 3)}; leave out model= and experiment= to take its architecture too"
        )
    model.load_state_dict(taken, strict=False)
    log.info(
        "Weights: from %s%s", init, f", but for {list_briefly(sorted(fresh))}" if fresh else ""
    )
