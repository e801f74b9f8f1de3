import platform
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import grid_sample

import stn
import stn.functional as SF
from stn.functional import _patching

close = torch.testing.assert_close


def is_ours():
    """Only our sampler ignores a NaN pixel whose weight is zero."""
    image = torch.tensor([[[[1.0, torch.nan]]]])
    return not grid_sample(image, -torch.ones(1, 64, 64, 2), align_corners=True).isnan().any()


def assert_same_with_patch(call, *inputs, tolerance=1e-4):
    def outcome():
        leaves = [each.detach().requires_grad_() for each in inputs]
        output = call(*leaves)
        weights = torch.linspace(-1, 1, output.numel()).view(output.shape).to(output.dtype)
        return [output, *torch.autograd.grad((output * weights).sum(), leaves)]

    theirs = outcome()
    with stn.patch_torch():
        ours = outcome()
    assert type(ours[0]) is type(theirs[0]) and ours[0].stride() == theirs[0].stride()
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() <= tolerance * other.norm()


def test_it_is_opt_in_nests_and_is_undone():
    assert not is_ours()
    first = stn.patch_torch()
    with stn.patch_torch():
        assert is_ours()
    assert is_ours()
    first.undo()
    first.undo()
    assert not is_ours()


def test_results_strides_and_gradients_are_torchs(monkeypatch):
    monkeypatch.setattr(_patching, "_MIN_ELEMENTS", 1)
    monkeypatch.setattr(_patching, "_MIN_ELEMENTS_TO_PAD", 1)
    torch.manual_seed(0)
    draw = random.Random(0)
    for _ in range(12):
        ndim, align = draw.choice([2, 3]), draw.random() < 0.5
        x = torch.rand(2, draw.choice([1, 3]), *(draw.randint(5, 9) for _ in range(ndim))).double()
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.random() < 0.4 else x
        mode = draw.choice(["bilinear", "bicubic"][: 4 - ndim])
        padding = draw.choice(["zeros", "border", "reflection"])
        assert_same_with_patch(
            lambda x, t: F.grid_sample(x, F.affine_grid(t, x.shape, align), mode, padding, align),
            *(x, torch.randn(2, ndim, ndim + 1).double()),
        )
        for name, options in {
            "max_pool": (3, 2, 1),
            "avg_pool": (2, 1, 1, True, align),
            "adaptive_avg_pool": (3,),
            "adaptive_max_pool": (4,),
        }.items():
            assert_same_with_patch(lambda x: getattr(F, f"{name}{ndim}d")(x, *options), x)
        amounts = [draw.randint(0, 4) for _ in range(2 * ndim)]
        for mode in ("constant", "reflect", "replicate", "circular"):
            assert_same_with_patch(lambda x: F.pad(x, amounts, mode), x)


def test_what_torch_refuses_or_we_lack_is_left_to_torch():
    images, grid = torch.rand(2, 40, 48, 48), torch.rand(2, 64, 64, 2)
    with stn.patch_torch():
        for call, message in (
            (lambda: F.grid_sample(images, grid[:1], align_corners=False), "same batch size"),
            (lambda: F.pad(images, [50] * 4, "reflect"), "Padding size should be less"),
            (lambda: F.max_pool2d(images, 2, padding=2), "pad should be at most half"),
        ):
            with pytest.raises(RuntimeError, match=message):
                call()
        assert F.avg_pool2d(images.bfloat16(), 2).dtype == torch.bfloat16
        assert F.pad(images.to(torch.complex64), [1, 1]).shape == (2, 40, 48, 50)


def shrink(images, theta):
    grid = F.affine_grid(theta, [2, 3, 64, 64], align_corners=False)
    return F.max_pool2d(F.grid_sample(images, grid, align_corners=False), 2)


@pytest.mark.filterwarnings("ignore")
def test_scripting_compiling_and_other_threads_go_on():
    images, theta = torch.rand(2, 3, 8, 8), torch.randn(2, 2, 3) / 2
    expected, results, stop = shrink(images, theta), [], threading.Event()

    def work():
        while not (stop.is_set() and results):
            results.append(torch.allclose(shrink(images, theta), expected, atol=1e-4))

    with stn.patch_torch():
        (thread := threading.Thread(target=work)).start()
    for _ in range(50):
        with stn.patch_torch():
            shrink(images, theta)
    stop.set()
    thread.join()
    assert results and all(results) and not is_ours()
    with stn.patch_torch():
        for make in (torch.jit.script, torch.compile(backend="aot_eager", fullgraph=True)):
            close(make(shrink)(images, theta), expected, atol=1e-4, rtol=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch's own rounding differs elsewhere")
@pytest.mark.parametrize(("side", "new"), [(28, 14), (28, 7), (30, 15), (100, 50)])
def test_nearest_sampling_has_torchs_ties(side, new):
    mask, theta = torch.rand(1, 1, side, side), torch.eye(2, 3)[None]
    for align in (False, True):
        ours, theirs = (
            each.grid_sample(
                mask, each.affine_grid(theta, (1, 1, new, new), align), "nearest", "zeros", align
            )
            for each in (SF, F)
        )
        assert torch.equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_other_libraries_give_the_same_results():
    kornia, monai = pytest.importorskip("kornia"), pytest.importorskip("monai")
    from torchvision.transforms.v2 import functional as vision

    torch.manual_seed(0)
    images, volumes = torch.rand(4, 3, 110, 120).double(), torch.rand(2, 2, 20, 24, 28).double()
    geometry, filters, networks = kornia.geometry, kornia.filters, monai.networks
    flat = torch.eye(3).double() + torch.randn(4, 3, 3) * torch.tensor([0.1, 0.1, 1e-4])[:, None]
    deep = torch.eye(3, 4).double() + 0.1 * torch.randn(2, 3, 4)
    flow, meta = torch.randn(2, 3, 20, 24, 28).double(), monai.data.MetaTensor
    for call, *inputs in (
        (lambda x, m: geometry.warp_affine(x, m[:, :2], (90, 100)), images, flat),
        (lambda x, m: geometry.warp_perspective(x, m, (90, 100), "bicubic"), images, flat),
        (lambda x, m: geometry.warp_affine3d(x, m, (16, 20, 24)), volumes, deep),
        (lambda x: geometry.rotate(x, x.new_tensor(30), padding_mode="reflection"), images),
        (lambda x: geometry.pyrdown(filters.gaussian_blur2d(x, 5, (1.0, 1.0))), images),
        (lambda x: filters.max_blur_pool2d(filters.sobel(x), 3), images),
        (networks.blocks.Warp(), volumes, flow),
        (networks.blocks.DVF2DDF(3), flow),
        (networks.layers.AffineTransform(normalized=True), volumes, deep),
        (lambda x, m: networks.layers.AffineTransform()(meta(x[:]) * 0 + x, m), volumes, deep),
        (lambda x: vision.rotate(x, 30, vision.InterpolationMode.BILINEAR), images),
        (lambda x: vision.pad(x, [3, 5], padding_mode="edge"), images),
    ):
        assert_same_with_patch(call, *inputs, tolerance=1e-6)
    mask = torch.randint(5, (4, 1, 100, 100), dtype=torch.uint8)
    expected = vision.affine(mask, 0, [0, 0], 0.5, [0, 0])
    with stn.patch_torch():
        assert torch.equal(vision.affine(mask, 0, [0, 0], 0.5, [0, 0]), expected)
