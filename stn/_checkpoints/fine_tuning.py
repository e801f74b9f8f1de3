"""Fine-tuning: starting a new training run from the trained model given in the `init` setting."""

import logging
from typing import Any

from torch import nn

from stn._base.errors import InputError, list_briefly
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.models import DATA_ARGUMENTS, without_download
from stn._checkpoints.opening import open_checkpoint

log = logging.getLogger(__name__)


def model_section(init: str) -> dict[str, Any]:
    """Return a config's `model` section for the architecture of the checkpoint `init`.

    Options that depend on the data, such as the number of classes, are omitted.
    """
    model = open_checkpoint(init)["model"]
    if "." in str(model.get("name")):
        raise InputError(
            f"init={init} holds the model {model['name']!r}, which is not part of stn-toolkit; "
            f"if you trust that code, add model={model['name']} and the options that the model "
            "was trained with"
        )
    options = {key: value for key, value in model["options"].items() if key not in DATA_ARGUMENTS}
    return {"name": model["name"], **without_download(options)}


def copy_matching_weights(model: nn.Module, checkpoint: Checkpoint, init: str) -> None:
    """Copy the checkpoint's weights into each layer of `model` whose shapes match.

    The other layers keep their initial weights. For example, the last layer is not copied if the
    number of classes differs, and the first layer is not copied if the number of channels differs.
    """
    trained, current = checkpoint["state_dict"], model.state_dict()
    mismatched = [
        key for key in current if key not in trained or trained[key].shape != current[key].shape
    ]
    # If one tensor of a layer doesn't match, skip the whole layer, including its bias.
    skipped_layers = {key.rpartition(".")[0] for key in mismatched}
    copied = {key: trained[key] for key in current if key.rpartition(".")[0] not in skipped_layers}
    if 2 * len(copied) < min(len(current), len(trained)):
        raise InputError(
            f"init={init} doesn't fit the model: {len(mismatched)} of {len(current)} tensors "
            f"differ, such as {list_briefly(mismatched, 3)}; remove model= and experiment= to use "
            "the checkpoint's architecture"
        )
    model.load_state_dict(copied, strict=False)
    log.info(
        "Weights: from %s%s",
        init,
        f", except for {list_briefly(sorted(skipped_layers))}" if skipped_layers else "",
    )
