"""lncc, mutual_information and dice against their definitions."""

import math

import pytest
import torch
import torch.nn.functional as F

import stn
import stn.functional as SF
from stn.functional._ops.filters import lncc_grad_op, lncc_op
from tests.support.draw import FLOATS, assert_near, assert_same_gradients


def exact_lncc(a, b, window, eps=1e-5):
    """Compute LNCC from each window's pixels, subtracting their mean before multiplying."""

    def windows(image):
        image = F.pad(image, [side // 2 for side in reversed(window) for _ in range(2)])
        for dim, side in enumerate(window, 2):
            image = image.unfold(dim, side, 1)
        return image.flatten(2 + len(window))

    inside = windows(torch.ones_like(a))
    weights = inside / inside.sum(-1, True)
    a, b = (windows(x) - (windows(x) * weights).sum(-1, True) for x in (a, b))
    aa, bb, ab = ((x * weights).sum(-1) for x in (a * a, b * b, a * b))
    return ab**2 / ((aa + eps) * (bb + eps))


def exact_information(a, b, weights, bins):
    """Compute mutual information of values in [0, 1] from every value's weight in every bin."""

    def bin_weights(values):
        gap = ((1 + values.flatten(2) * (bins - 3))[..., None] - torch.arange(bins)).abs()
        return ((2 - gap).clamp(min=0) ** 3 - 4 * (1 - gap).clamp(min=0) ** 3) / 6

    joint = (bin_weights(a) * weights.flatten(2)[..., None]).mT @ bin_weights(b)
    joint = joint / joint.sum((2, 3), True) + 1e-30
    return (joint * (joint / joint.sum(2, True) / joint.sum(3, True)).log()).sum((2, 3))


def draw_pair(draw, device, dtypes=FLOATS):
    shape = (draw.randint(1, 2), draw.choice([1, 2]), *draw.sizes(draw.choice([2, 3]), 7))
    dtype = draw.choice(dtypes)
    values = [
        draw.values(shape, dtype),
        draw.values((draw.choice([1, shape[0]]), *shape[1:]), dtype),
    ]
    ours = [draw.laid_out(x, device).requires_grad_() for x in values]
    return ours, [x.double().clone().requires_grad_() for x in values]


def test_lncc_and_its_gradients(device, cases):
    for draw in cases(30):
        images, wide = draw_pair(draw, device)
        window = [draw.choice([1, 3, 5, 11]) for _ in wide[0].shape[2:]]
        ours = SF.lncc(*images, window, eps=0.01, reduction="none")
        exact = exact_lncc(*torch.broadcast_tensors(*wide), window, 0.01)
        assert_near(ours, exact)
        assert_same_gradients(draw, ours, images, exact, wide)


def test_lncc_with_float32_sums(device, cases):
    for draw in cases(6):
        values = [draw.normal(1, 1, 6, 9, 37).sigmoid().float() for _ in range(2)]
        images = [x.to(device, copy=True).requires_grad_() for x in values]
        wide = [x.double().requires_grad_() for x in values]
        ours, exact = lncc_op(*images, [1, 2, 2], 1e-4, False), exact_lncc(*wide, [3, 5, 5], 1e-4)
        assert_near(ours, exact)
        assert_same_gradients(draw, ours, images, exact, wide)


def test_lncc_gradient_of_a_large_volume_has_no_seams_between_slabs(threads):
    # The float64 coefficients of 18 such slices fill the kernel's buffer, so there are two slabs.
    grad, a, b = torch.rand(3, 1, 2, 24, 220, 220, generator=torch.Generator().manual_seed(0))
    ours = lncc_grad_op(grad, a, b, [1, 1, 1], 1e-4, True)
    grad, a, b = (x[..., :6, :6].double() for x in (grad, a, b))
    (exact,) = torch.autograd.grad(exact_lncc(a.requires_grad_(), b, [3] * 3, 1e-4), a, grad)
    assert_near(ours[..., :4, :4], exact[..., :4, :4])


def test_lncc_keeps_faint_detail_on_a_large_offset(device):
    a, b = torch.rand(2, 1, 1, 20, 20, generator=torch.Generator().manual_seed(0))
    a, b = 3000 + a, 1000 + b - a
    ours = SF.lncc(a.to(device), b.to(device), 5, reduction="none")
    assert_near(ours, exact_lncc(a.double(), b.double(), [5, 5]))


def test_lncc_weighs_by_the_mask():
    a, b, weights = torch.rand(3, 2, 2, 8, 8, dtype=torch.float64)
    mask, scores = weights[:1, :1] > 0.5, exact_lncc(a, b, [3, 3])
    assert_near(stn.nn.LNCC(3)(a, b, mask), scores[mask.expand_as(a)].mean())
    assert_near(SF.lncc(a, b, 3), scores.mean())
    assert SF.lncc(a, b, mask=torch.zeros_like(mask)) == 0


@pytest.mark.parametrize("measure", [SF.lncc, SF.dice, SF.mutual_information])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_values_far_outside_the_mask_are_ignored(measure, bad):
    clean, target = torch.rand(2, 1, 1, 24, 24, generator=torch.Generator().manual_seed(0))
    mask, damaged = (torch.arange(24) < 10).expand(1, 1, 24, 24), clean.clone()
    damaged[..., 3, 20] = bad
    scores = [measure(image.requires_grad_(), target, mask=mask) for image in (clean, damaged)]
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(*torch.autograd.grad(sum(scores), (clean, damaged)))


def test_mutual_information_and_its_gradients(device, cases):
    for draw in cases(20):
        images, wide = draw_pair(draw, device, FLOATS[:2])
        bins, weights = draw.choice([4, 9, 32]), draw.normal(*wide[0].shape).clamp(min=0)
        weights.flatten(2)[..., 0] = 1
        mask = draw.laid_out(weights, device)
        ours = SF.mutual_information(
            *images, bins, mask=mask, value_range=(-2, 2), reduction="none"
        )
        exact = exact_information(*[(x / 4 + 0.5).clamp(0, 1) for x in wide], weights, bins)
        torch.testing.assert_close(ours.cpu().double(), exact, atol=1e-5, rtol=0)
        found = torch.autograd.grad(ours.sum(), images)
        for a, b in zip(found, torch.autograd.grad(exact.sum(), wide), strict=True):
            torch.testing.assert_close(a.cpu().double(), b, atol=1e-4, rtol=1e-3)


def test_mutual_information_of_known_cases(device, threads):
    threads(3)
    halves = (torch.arange(200 * 200, device=device).view(1, 1, 200, 200) % 2).float()
    assert SF.mutual_information(halves, 7 - 900 * halves).item() == pytest.approx(math.log(2))
    assert SF.mutual_information(halves, halves.mT).item() == pytest.approx(0, abs=1e-6)
    assert SF.mutual_information(halves, 0 * halves).item() == pytest.approx(0, abs=1e-6)
    damaged = halves.clone()
    damaged[..., :2, :] = torch.nan
    assert SF.mutual_information(halves, damaged).isnan()
    inside = stn.nn.MutualInformation()(halves, damaged, ~damaged.isnan())
    assert inside.item() == pytest.approx(math.log(2))


def test_dice_counts_the_regions_that_are_there():
    numbers = torch.arange(1, 5).view(1, -1, 1, 1)
    a, b = torch.tensor([[1, 1, 1, 2, 0, 3], [1, 2, 2, 2, 0, 0]]).view(2, 1, 1, 2, 3) == numbers
    assert SF.dice(a, b, reduction="none").tolist() == [[0.5, 0.5, 0, 0]]
    assert stn.nn.Dice()(a, b).item() == pytest.approx(1 / 3)
    mask = torch.tensor([1, 0, 0, 1, 1, 0]).view(1, 1, 2, 3)
    assert SF.dice(a, b, mask=mask) == 1
    soft = a.half().requires_grad_()
    SF.dice(soft, b).backward()
    assert soft.grad.isfinite().all() and soft.grad[0, 0, 0, 0] > 0 > soft.grad[0, 0, 0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: SF.lncc(x, x, 4), "window must be odd"),
        (lambda x: SF.lncc(x, x, -1), "window must be odd"),
        (lambda x: SF.lncc(x, x, eps=0), "eps must"),
        (lambda x: SF.lncc(x, x[..., :1]), "target must have shape"),
        (lambda x: SF.lncc(x, x, mask=x[0]), "mask must have shape"),
        (lambda x: SF.lncc(x, x.to("meta")), "target must be on the device"),
        (lambda x: SF.lncc(x[0], x[0]), "input must have shape"),
        (lambda x: SF.mutual_information(x, x, 3), "bins must be from 4"),
        (lambda x: SF.mutual_information(x, x, 10**9), "bins must be from 4"),
        (lambda x: SF.mutual_information(x, x, value_range=(1, 1)), "value_range must"),
        (lambda x: SF.dice(x.long(), x), "input must have a dtype"),
        (lambda x: SF.dice(x, x, reduction="sum"), "reduction must be one of"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 1, 4, 4))
