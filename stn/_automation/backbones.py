"""What is known about a pretrained backbone without its weights, and whether those can be had."""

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

_LARGEST_SIDE = 224  # a larger one gains little, at a multiple of the time
_PROBE_SECONDS = 5


def is_pretrained(model: Mapping[str, Any]) -> bool:
    return model.get("name") == "st_backbone" and model.get("pretrained") is True


def has_timm() -> bool:
    return importlib.util.find_spec("timm") is not None


def own_side(backbone: str) -> int:
    """The side of the images that a backbone's weights were trained on."""
    if backbone.startswith("timm/"):
        if not has_timm():
            return _LARGEST_SIDE  # building the model will name the missing package
        import timm

        name = backbone.removeprefix("timm/")
        try:
            return timm.get_pretrained_cfg(name, allow_unregistered=False).input_size[-1]  # type: ignore[union-attr]
        except RuntimeError:  # building the model will name the mistake
            return _LARGEST_SIDE
    from torchvision import models

    if backbone not in models.list_models(models):
        return _LARGEST_SIDE
    return models.get_model_weights(backbone).DEFAULT.transforms().crop_size[0]


def usual_side(backbone: str) -> int:
    """Its own side, up to 224 pixels. torchvision's vision transformers take only their own."""
    side = own_side(backbone)
    return side if backbone.startswith("vit_") else min(side, _LARGEST_SIDE)


def runs_at(backbone: str, side: int) -> bool:
    """Whether the pretrained backbone takes images of this size."""
    if backbone.startswith("vit_"):
        return side == own_side(backbone)
    return _works(backbone, (side, side), earlier_maps=False)


def gives_maps(backbone: str, size: tuple[int, ...]) -> bool:
    """Whether it supports `earlier_maps`. Most of timm's do, and none of torchvision's."""
    return _works(backbone, size, earlier_maps=True)


def _works(backbone: str, size: tuple[int, ...], earlier_maps: bool) -> bool:
    try:
        with torch.device("meta"), torch.no_grad():
            options: dict[str, Any] = {"backbone": backbone, "earlier_maps": earlier_maps}
            GlimpseBackbone(3, size, 1, glimpses=0, **options).eval()(torch.zeros(2, 3, *size))
    except (ValueError, RuntimeError, AssertionError):
        return False
    return True


class Downloads:
    """Asks each host of weights once, briefly, whether it can be reached.

    Behind a firewall that drops packets, the libraries' own attempts take many minutes.
    """

    def __init__(self) -> None:
        self._answers: dict[str, bool] = {}

    @contextmanager
    def for_model(self, model: Mapping[str, Any]) -> Iterator[None]:
        """Within the block, the model's weights come from the cache if their host is silent."""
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
                raise OSError(f"its weights are not cached, and {host} can't be reached")

    def _can_reach(self, url: str) -> bool:
        if url not in self._answers:
            self._answers[url] = _answers(url)
        return self._answers[url]


def _answers(url: str) -> bool:
    try:
        request = urllib.request.Request(url, method="HEAD")
        urllib.request.urlopen(request, timeout=_PROBE_SECONDS).close()
    except urllib.error.HTTPError:
        pass  # a refusal of this address is an answer too
    except OSError as error:
        log.info(
            "%s can't be reached (%s), so only cached weights are used", url, first_line(error)
        )
        return False
    log.info("Weights that are not cached are downloaded from %s", url)
    return True
