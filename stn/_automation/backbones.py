"""Looks up properties of pretrained backbones, and checks that their weights can be downloaded."""

import importlib.util
import logging
import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from stn._base.errors import first_line
from stn.models._backbone import GlimpseBackbone

log = logging.getLogger(__name__)

# The upper limit, in pixels, of the default image side length for a pretrained backbone. Larger
# images improve the accuracy only a little, and take several times as long to process.
_MAX_SIDE = 224
_PROBE_SECONDS = 5


def is_pretrained(model: Mapping[str, Any]) -> bool:
    return model.get("name") == "st_backbone" and model.get("pretrained") is True


def has_timm() -> bool:
    return importlib.util.find_spec("timm") is not None


def pretraining_side(backbone: str) -> int:
    """Return the side, in pixels, of the images that the backbone was pretrained on."""
    if backbone.startswith("timm/"):
        if not has_timm():
            return _MAX_SIDE  # The missing package is reported later, when the model is built.
        import timm

        name = backbone.removeprefix("timm/")
        try:
            return timm.get_pretrained_cfg(name, allow_unregistered=False).input_size[-1]  # type: ignore[union-attr]
        except RuntimeError:  # The invalid name is reported later, when the model is built.
            return _MAX_SIDE
    from torchvision import models

    if backbone not in models.list_models(models):
        return _MAX_SIDE
    return models.get_model_weights(backbone).DEFAULT.transforms().crop_size[0]


def default_side(backbone: str) -> int:
    """Return the default image side for a backbone: its pretraining size, up to 224 pixels.

    The limit doesn't apply to torchvision's vision transformers, which accept only their
    pretraining size.
    """
    side = pretraining_side(backbone)
    return side if backbone.startswith("vit_") else min(side, _MAX_SIDE)


def accepts_side(backbone: str, side: int) -> bool:
    """Return whether the pretrained backbone accepts square images with `side` pixels per side."""
    if backbone.startswith("vit_"):
        return side == pretraining_side(backbone)
    return _forward_succeeds(backbone, (side, side), earlier_maps=False)


def supports_earlier_maps(backbone: str, size: tuple[int, ...]) -> bool:
    """Return whether the backbone supports the `earlier_maps` option of `st_backbone`.

    That option makes the model use the backbone's intermediate feature maps too. Most of timm's
    backbones support it, and none of torchvision's do.
    """
    return _forward_succeeds(backbone, size, earlier_maps=True)


def _forward_succeeds(backbone: str, size: tuple[int, ...], earlier_maps: bool) -> bool:
    """Return whether a forward pass succeeds. It runs on the meta device and needs no weights."""
    try:
        with torch.device("meta"), torch.no_grad():
            options: dict[str, Any] = {"backbone": backbone, "earlier_maps": earlier_maps}
            GlimpseBackbone(3, size, 1, glimpses=0, **options).eval()(torch.zeros(2, 3, *size))
    except (ValueError, RuntimeError, AssertionError):
        return False
    return True


class Downloads:
    """Checks with one short request whether a server of pretrained weights is reachable.

    Behind a firewall that drops packets, timm and torchvision would take many minutes to give up.
    """

    def __init__(self) -> None:
        self._reachable: dict[str, bool] = {}

    @contextmanager
    def for_model(self, model: Mapping[str, Any]) -> Iterator[None]:
        """Disable weight downloads inside the `with` block if the download server is unreachable.

        The model's backbone can then load only pretrained weights that are already cached. For a
        torchvision backbone whose weights are not cached, an `OSError` is raised immediately.
        """
        is_timm = str(model.get("backbone")).startswith("timm/")
        if not is_pretrained(model) or (is_timm and not has_timm()):
            yield
        elif not is_timm:
            self._require_torchvision_weights(model["backbone"])
            yield
        else:
            from huggingface_hub import constants

            was_offline = constants.HF_HUB_OFFLINE
            constants.HF_HUB_OFFLINE = was_offline or not self._can_reach(constants.ENDPOINT)
            try:
                yield
            finally:
                constants.HF_HUB_OFFLINE = was_offline

    def _require_torchvision_weights(self, backbone: str) -> None:
        from torchvision import models

        if backbone in models.list_models(models):
            host, _, file = models.get_model_weights(backbone).DEFAULT.url.rpartition("/")
            is_cached = os.path.exists(os.path.join(torch.hub.get_dir(), "checkpoints", file))
            if not (is_cached or self._can_reach(host)):
                raise OSError(
                    f"the weights of {backbone} are not cached, and {host} can't be reached; check "
                    "the network connection"
                )

    def _can_reach(self, url: str) -> bool:
        if url not in self._reachable:
            self._reachable[url] = _is_reachable(url)
        return self._reachable[url]


def _is_reachable(url: str) -> bool:
    """Return whether the server at `url` responds within a few seconds, and log the result."""
    try:
        request = urllib.request.Request(url, method="HEAD")
        urllib.request.urlopen(request, timeout=_PROBE_SECONDS).close()
    except urllib.error.HTTPError:
        pass  # An HTTP error status still shows that the server is reachable.
    except OSError as error:
        log.info(
            "%s can't be reached (%s), so only cached weights are used", url, first_line(error)
        )
        return False
    log.info("Weights that are not cached are downloaded from %s", url)
    return True
