"""An augmentation is chosen only where it can't change a label."""

import matplotlib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont

from stn.data.splits.folds import in_folds
from stn.data.variation import variation_of

FONT = f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans-Bold.ttf"


def variation(signs, *, shift=12, degrees=0, sizes=None, inks=None, count=24):
    random, images = np.random.default_rng(0), []
    for place, sign in enumerate(signs):
        for _ in range(count):
            picture = Image.new("L", (64, 64))
            font = ImageFont.truetype(FONT, sizes[place] if sizes else random.integers(22, 31))
            ink = inks[place] if inks else int(random.integers(120, 230))
            ImageDraw.Draw(picture).text(
                32 + random.integers(-shift, shift + 1, 2), sign, ink, font, "mm"
            )
            picture = picture.rotate(random.uniform(-degrees, degrees), Image.Resampling.BILINEAR)
            images.append(np.array(picture) + random.integers(0, 20, (64, 64)))
    labels = torch.arange(len(signs)).repeat_interleave(count)
    return variation_of(torch.tensor(np.array(images))[:, None] / 255, labels, len(signs))


@pytest.mark.parametrize(
    ("signs", "options", "mirrors", "turns"),
    [
        ("bd", {}, False, False),
        ("AHO<>", {}, False, False),
        ("69ox", {"shift": 2}, False, False),
        ("+\N{MULTIPLICATION SIGN}", {}, True, False),
        ("AHO", {}, True, False),
        ("AHO", {"degrees": 180}, True, True),
        ("AHO", {"degrees": 180, "count": 5}, False, False),  # too few to show it
    ],
)
def test_mirrors_and_turns(signs, options, mirrors, turns):
    found = variation(signs, **options)
    assert (found.mirrors, found.turns) == (mirrors, turns)
    names = [step["name"] for step in found.augmentation()]
    assert ("flip" in names) == mirrors and (found.augmentation()[0]["degrees"] == 180) == turns


def test_size_and_brightness_are_left_alone_where_they_are_the_label():
    warp, *_ = variation("OO", sizes=(36, 42), shift=1).augmentation()
    *_, colours = variation("OO", sizes=(40, 40), inks=(170, 220)).augmentation()
    assert warp["scale"] == [1, 1] and colours["brightness"] < 0.03


@pytest.mark.parametrize(("light", "least", "most"), [(0.0, 0, 0.02), (0.08, 0.06, 0.12)])
def test_the_tint_changes_as_the_light_does_and_not_as_the_classes_differ(light, least, most):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(2).repeat_interleave(24)
    paints = torch.tensor([[0.7, 0.4, 0.3], [0.6, 0.5, 0.3]])[labels]
    lights = 1 + light * (2 * torch.rand(48, 3, generator=generator) - 1)
    images = (paints * lights)[..., None, None] * F.pad(torch.ones(32, 32), [16] * 4, value=0.5)
    *_, colours = variation_of(images, labels, 2).augmentation()
    assert least <= colours.get("tint", 0) <= most


def test_textures_that_fill_the_frame_are_cropped_and_not_turned():
    generator = torch.Generator().manual_seed(0)
    grains = [torch.rand(1, 1, side, side, generator=generator) for side in [*range(8, 32)] * 2]
    images = torch.cat([F.interpolate(grain, 64, mode="bilinear") for grain in grains])
    warp, *_ = variation_of(images, torch.arange(2).repeat_interleave(24), 2).augmentation()
    assert warp["degrees"] == 10 and warp["scale"][1] > 1.5


def test_folds_keep_groups_and_neighbouring_names_together():
    names = [f"{label}/IMG_{number}.jpg" for label in "ab" for number in (10, 9, 100, 8, 11, 99)]
    classes, alone = torch.arange(2).repeat_interleave(6), np.arange(12)
    assert in_folds(names, classes, alone, 3).tolist() == [1, 0, 2, 0, 1, 2] * 2
    groups = np.random.default_rng(0).integers(0, 5, 12)
    folds = in_folds(names, classes, groups, 3)
    assert all(len(folds[groups == group].unique()) == 1 for group in set(groups))
