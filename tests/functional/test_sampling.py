"""grid_sample, warp and affine_grid on random shapes, strides, dtypes and options."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import stn
import stn.functional as SF
from tests.support import oracle
from tests.support.draw import FLOATS, assert_near, assert_same_gradients

MODES = ("nearest", "bilinear", "bilinear", "bicubic")
PADDINGS = ("zeros", "border", "reflection", "circular")
pytestmark = pytest.mark.filterwarnings("ignore:Since version 1.3.0")


def draw_problem(draw, dtypes=FLOATS):
    ndim = draw.choice([2, 2, 3])
    batch = draw.randint(1, 3)
    shared = draw.choice([None, None, "image", "source"])
    shape = (1 if shared == "image" else batch, draw.channels(), *draw.sizes(ndim, 7))
    image = draw.values(shape, draw.choice(dtypes))
    size = draw.sizes(ndim, 11 if ndim == 2 else 4)
    per_axis = tuple(draw.choice(PADDINGS) for _ in range(ndim))
    options = {
        "mode": draw.choice(MODES),
        "padding_mode": per_axis if draw.flag(0.3) else draw.choice(("zeros", *PADDINGS)),
        "align_corners": draw.flag(),
        "fill": draw.choice([0, 0, 3]),
    }
    return image, 1 if shared == "source" else batch, size, options


def source_dtype(draw, image):
    if not image.is_floating_point():
        return draw.choice(FLOATS)
    return draw.choice([image.dtype, torch.promote_types(image.dtype, torch.float32)])


def draw_grid(draw, batch, size, image, coords):
    spread = 0.8 if coords.startswith("normalized") else 0.6 * min(image.shape[2:]) + 1
    return (spread * draw.normal(batch, *size, len(size))).to(source_dtype(draw, image))


def draw_theta(draw, batch, ndim):
    theta = torch.eye(ndim + 1) + 0.4 * draw.normal(batch, ndim + 1, ndim + 1)
    theta[:, ndim] = (
        0.25 * draw.normal(batch, ndim + 1).clamp(-1, 1) + torch.eye(ndim + 1)[ndim] * 1.5
    )
    return theta if draw.flag(0.4) else theta[:, :ndim]


def expected(image, pixels, options):
    padding = options["padding_mode"]
    paddings = [padding] * pixels.shape[-1] if isinstance(padding, str) else padding
    return oracle.sample(
        image, pixels, options["mode"], paddings, options["align_corners"], options["fill"]
    )


def compare(draw, device, call, image, source, to_pixels, options):
    inputs = [draw.laid_out(t, device).requires_grad_() for t in (image, source)]
    exact_inputs = [t.double().requires_grad_() for t in (image, source)]
    pixels = to_pixels(exact_inputs[1])
    ours, exact = call(*inputs), expected(exact_inputs[0], pixels, options)
    assert ours.dtype == image.dtype

    # The rounding error of a float32 coordinate grows with its magnitude.
    noise = 2e-6 * (10 + max(pixels.abs().max().item(), *image.shape[2:]))
    mask = oracle.clear_of_kinks(pixels)
    compared = mask if options["mode"] == "nearest" else torch.ones_like(mask)
    assert_near(ours * compared.to(device), exact * compared, noise=noise)
    assert_same_gradients(draw, ours, inputs, exact, exact_inputs, mask=mask, noise=4 * noise)


@pytest.mark.sharded
def test_grid_sample(device, cases):
    for draw in cases(120):
        image, batch, size, options = draw_problem(draw)
        coords = draw.choice(["normalized", "normalized", "pixel", "offset", "normalized_offset"])
        compare(
            draw,
            device,
            lambda x, grid: SF.grid_sample(x, grid, coords=coords, **options),
            image,
            draw_grid(draw, batch, size, image, coords),
            lambda grid: oracle.to_pixels(grid, image.shape[2:], options["align_corners"], coords),
            options,
        )


@pytest.mark.sharded
def test_either_gradient_of_grid_sample_alone(device, cases):
    """One kernel computes both gradients together, but each gradient alone has its own kernel."""
    for draw in cases(24):
        image, batch, size, options = draw_problem(draw, [torch.float32])
        grid = draw_grid(draw, batch, size, image, "normalized")
        inputs, exact = [t.to(device) for t in (image, grid)], [image.double(), grid.double()]
        which = draw.randrange(2)
        wanted = [side[which].requires_grad_() for side in (exact, inputs)]
        pixels = oracle.to_pixels(exact[1], image.shape[2:], options["align_corners"])
        assert_same_gradients(
            draw,
            SF.grid_sample(*inputs, **options),
            wanted[1:],
            expected(exact[0], pixels, options),
            wanted[:1],
            mask=oracle.clear_of_kinks(pixels),
            noise=3e-4,
        )


@pytest.mark.parametrize("size", [(3, 4), (2, 3, 4)])
def test_gradients_for_every_order_and_crop_of_a_grid(device, cases, size):
    (draw, *_), shape = cases(1), (2, *size, len(size))
    exact_inputs = [draw.normal(*each).requires_grad_() for each in ((2, 2, *size), shape)]
    for order, margin in itertools.product(itertools.permutations(range(len(shape))), (0, 1)):
        store = torch.zeros([shape[dim] + margin for dim in order], device=device).double()
        grid = store.permute([order.index(dim) for dim in range(len(shape))])
        grid = grid[tuple(map(slice, shape))].copy_(exact_inputs[1].detach())
        inputs = [t.detach().to(device).requires_grad_() for t in (exact_inputs[0], grid)]
        ours = SF.grid_sample(*inputs, align_corners=False)
        exact = F.grid_sample(*exact_inputs, align_corners=False)
        assert_same_gradients(draw, ours, inputs, exact, exact_inputs)


@pytest.mark.sharded
def test_warp(device, cases):
    for draw in cases(120):
        image, batch, size, options = draw_problem(draw)
        align = options["align_corners"]
        compare(
            draw,
            device,
            lambda x, theta: SF.warp(x, theta, size, **options),
            image,
            draw_theta(draw, batch, len(size)).to(source_dtype(draw, image)),
            lambda theta: oracle.to_pixels(
                oracle.matrix_grid(theta, size, align), image.shape[2:], align
            ),
            options,
        )


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 3, 150, 170), (135, 140)),
        ((1, 17, 130, 140), (90, 100)),
        ((2, 31, 9, 13), (21, 19)),
        ((1, 2, 30, 36, 40), (21, 35, 45)),
        ((1, 16, 18, 20, 26), (19, 18, 31)),
    ],
)
def test_warp_through_windows(device, cases, shape, size):
    """At these sizes the CPU kernel copies the image in patches, or interleaves its channels."""
    if stn.backend(device) == "cuda" and device.type == "cpu":
        pytest.skip("too large to emulate")
    for draw, padding in zip(cases(4), itertools.cycle((*PADDINGS[:3], None))):
        padding = padding or tuple(draw.choice(PADDINGS[:3]) for _ in size)
        align = draw.flag()
        options = {"mode": "bilinear", "padding_mode": padding, "align_corners": align, "fill": 0}
        draw.laid_out = lambda tensor, device: tensor.to(device)
        image = draw.values(shape, torch.float32)
        theta = draw_theta(draw, shape[0], len(size))[:, : len(size)].float()

        def to_pixels(theta):
            return oracle.to_pixels(oracle.matrix_grid(theta, size, align), shape[2:], align)

        call = functools.partial(SF.warp, size=size, **options)
        compare(draw, device, call, image.clone(), theta.clone(), to_pixels, options)

        # A NaN pixel gives NaN at the points that read it, and leaves all others bit-identical.
        clean, marks = call(image.to(device), theta.to(device)).cpu(), draw.normal(*shape) > 3.5
        corrupted = call(image.masked_fill(marks, math.nan).to(device), theta.to(device)).cpu()
        reads = call(marks.float().to(device), theta.to(device)).cpu() > 0
        assert torch.equal(corrupted.isnan(), reads) and torch.equal(
            corrupted[~reads], clean[~reads]
        )


@pytest.mark.sharded
def test_grid_sample_is_torchs_at_kinks_and_ties(device, cases):
    for draw in cases(60):
        ndim, align = draw.choice([2, 3]), draw.flag()
        sizes = [draw.choice([1, 2, 4, 8]) + align * draw.flag(0.9) for _ in range(ndim)]
        image = draw.normal(2, draw.choice([1, 5]), *sizes)
        grid = (draw.normal(2, *[5] * ndim, ndim) * 12).round() / 8  # exact in any arithmetic
        options = (draw.choice(MODES[: 4 if ndim == 2 else 2]), draw.choice(PADDINGS[:3]), align)
        inputs = [draw.laid_out(t.float(), device).requires_grad_() for t in (image, grid)]
        exact_inputs = [t.float().double().requires_grad_() for t in (image, grid)]
        ours, exact = SF.grid_sample(*inputs, *options), F.grid_sample(*exact_inputs, *options)
        assert_near(ours, exact)
        assert_same_gradients(draw, ours, inputs, exact, exact_inputs)


@pytest.mark.parametrize(
    ("shape", "size", "layout"),
    [
        ((1, 1, 90, 300), (70, 259), "contiguous"),  # threads share one plane
        ((1, 3, 12, 14, 16), (9, 10, 133), "contiguous"),
        ((1, 21, 100, 90), (40, 41), "contiguous"),  # channels in several passes
        ((1, 8, 40, 50), (60, 140), "channels_last"),
        ((1, 1100, 3, 4), (5, 4), "contiguous"),
        ((1, 1100, 3, 4), (5, 4), "channels_last"),
        ((300, 1, 6, 7), (8, 9), "contiguous"),
    ],
)
def test_work_shared_by_threads(device, cases, threads, shape, size, layout):
    threads(3)
    (draw, *_), ndim = cases(1), len(size)
    image, theta = draw.normal(*shape), draw_theta(draw, shape[0], ndim)[:, :ndim]
    exact_inputs = [t.float().double().requires_grad_() for t in (image, theta)]
    grid = F.affine_grid(exact_inputs[1], [*shape[:2], *size], False)
    mask = oracle.clear_of_kinks(oracle.to_pixels(grid, shape[2:], False))
    for call in (
        lambda x, t: SF.warp(x, t, size),
        lambda x, t: SF.grid_sample(x, SF.affine_grid(t, [*shape[:2], *size])),
    ):
        inputs = [draw.laid_out(t.float(), device, layout).requires_grad_() for t in (image, theta)]
        grid = F.affine_grid(exact_inputs[1], [*shape[:2], *size], False)
        ours, exact = call(*inputs), F.grid_sample(exact_inputs[0], grid, align_corners=False)
        assert_near(ours, exact, noise=2e-4)
        assert_same_gradients(draw, ours, inputs, exact, exact_inputs, mask=mask, noise=5e-4)


def test_affine_grid(device, cases):
    for draw in cases(50):
        ndim, batch, align = draw.choice([2, 3]), draw.randint(1, 4), draw.flag()
        theta = draw.values((batch, ndim, ndim + 1), draw.choice(FLOATS))
        size = [batch, 2, *draw.sizes(ndim, 12)]
        ours_in, exact_in = (
            draw.laid_out(theta, device).requires_grad_(),
            theta.double().requires_grad_(),
        )
        ours, exact = SF.affine_grid(ours_in, size, align), F.affine_grid(exact_in, size, align)
        assert ours.dtype == theta.dtype
        assert_near(ours, exact)
        assert_same_gradients(draw, ours, [ours_in], exact, [exact_in])


def test_uint8_is_rounded_and_clamped(device, cases):
    for draw in cases(30):
        image, batch, size, options = draw_problem(draw, [torch.uint8])
        grid = draw_grid(draw, batch, size, image, "normalized")
        pixels = oracle.to_pixels(grid.double(), image.shape[2:], options["align_corners"])
        ours = SF.grid_sample(draw.laid_out(image, device), grid.to(device), **options)
        error = ours.cpu() - expected(image.double(), pixels, options).clamp(0, 255)
        assert ours.dtype == torch.uint8
        assert (error * oracle.clear_of_kinks(pixels)).abs().max() < 0.53


def test_nearest_copies_integers_exactly(device, cases):
    dtypes = [
        torch.bool,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.uint16,
        torch.uint64,
    ]
    for draw in cases(30):
        image, batch, size, options = draw_problem(draw, dtypes)
        fill = (
            1
            if image.dtype == torch.bool
            else draw.choice([torch.iinfo(image.dtype).min, torch.iinfo(image.dtype).max])
        )
        grid = draw_grid(draw, batch, size, image, "normalized")
        options.update(mode="nearest", fill=fill)
        ours = SF.grid_sample(draw.laid_out(image, device), grid.to(device), **options)

        pixels = oracle.to_pixels(grid.double(), image.shape[2:], options["align_corners"])
        numbers = torch.arange(image.numel()).view(image.shape).double()
        chosen = expected(numbers, pixels, {**options, "fill": -1}).round().long()
        values = [*image.flatten().tolist(), fill]
        keep = oracle.clear_of_kinks(pixels).expand_as(chosen).flatten().tolist()
        pairs = zip(ours.flatten().tolist(), chosen.flatten().tolist(), keep, strict=True)
        assert ours.dtype == image.dtype
        assert all(value == values[i] for value, i, counts in pairs if counts)


EXTREME = [math.nan, math.inf, -math.inf, 3e38, -3e38, 1e10, -(2.0**31), 2.0**31]


def test_extreme_points_do_not_affect_other_points(device, cases):
    for draw in cases(50):
        image, batch, size, options = draw_problem(draw, [torch.float32, torch.float64])
        coords = draw.choice(["normalized", "pixel", "offset"])
        ordinary = draw_grid(draw, batch, size, image, coords)
        extreme = draw.normal(*ordinary.shape) > 1
        grid = ordinary.masked_scatter(
            extreme, ordinary.new_tensor(draw.choices(EXTREME, k=ordinary.numel()))
        )
        inputs = [draw.laid_out(t, device).requires_grad_() for t in (image, grid)]
        output = SF.grid_sample(*inputs, coords=coords, **options)
        image_grad, grid_grad = torch.autograd.grad(output, inputs, torch.ones_like(output))

        padding = options["padding_mode"]
        names = [padding] * len(size) if isinstance(padding, str) else padding
        repeats = torch.tensor([name in PADDINGS[2:] for name in names])
        undefined = (grid.isnan() | (grid.isinf() & repeats)).any(-1)
        assert torch.equal(output.isfinite().cpu(), ~undefined.unsqueeze(1).expand_as(output))
        assert torch.equal(grid_grad.isnan().cpu(), undefined.unsqueeze(-1).expand_as(grid))
        assert image_grad.isfinite().all()
        baseline = SF.grid_sample(inputs[0], ordinary.to(device), coords=coords, **options)
        untouched = ~extreme.any(-1).unsqueeze(1).expand_as(output).to(device)
        assert torch.equal(output[untouched], baseline[untouched])


def test_extreme_matrices_do_not_affect_other_images(device, cases):
    for draw in cases(40):
        image, _, size, options = draw_problem(draw, [torch.float32, torch.float64])
        ordinary = draw_theta(draw, 2, len(size)).to(image.dtype)
        theta = ordinary.clone()
        for _ in range(draw.randint(1, 4)):
            theta[0, draw.randrange(theta.shape[1]), draw.randrange(theta.shape[2])] = draw.choice(
                [0, *EXTREME]
            )
        inputs = [draw.laid_out(t, device).requires_grad_() for t in (image[:1], theta)]
        output = SF.warp(*inputs, size, **options)
        image_grad, theta_grad = torch.autograd.grad(output, inputs, torch.ones_like(output))
        assert torch.equal(output[1], SF.warp(inputs[0], ordinary.to(device), size, **options)[1])
        assert image_grad.isfinite().all() and theta_grad[1].isfinite().all()
        if theta.isfinite().all():
            assert output.isfinite().all()
