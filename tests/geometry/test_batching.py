"""Mappings as batches. The oracle is the whole batch's result, indexed as a tensor."""

import numpy as np
import pytest
import torch

from stn import geometry
from stn.registration._steps import _Bounded, _InPlane
from tests.geometry.helpers import random_mapping, random_points

close = torch.testing.assert_close


class Wave(geometry.Mapping):
    """A user's mapping, with a tensor per sample and a shared tensor that looks like one."""

    def __init__(self, heights, phases, frequencies):
        super().__init__(heights, 2)
        self.phases, self.settings = phases, {"frequencies": [frequencies]}
        self.frequencies = frequencies

    def map_points(self, points):
        frequency = (self.frequencies + self.settings["frequencies"][0]).mean()
        angles = frequency * points.flip(-1) + self.phases[:, None]
        return points + self.coefficients[:, None] * angles.sin()


def wave(count):
    return Wave(0.1 * random_points(2, count), 3 * random_points(2, count), torch.arange(count) / 3)


def fitted(count):
    points = random_points(2, count, 6)
    return geometry.ThinPlateSpline.fit(points, points + 0.05 * points.flip(1), aspect=(3, 2))


def builtin(name, ndim=2):
    return lambda count: random_mapping(name, ndim, count=count)


KINDS = {
    **{name: builtin(name) for name in ("projective", "tps", "bspline", "displacement", "polar")},
    "signal": builtin("tps", 1),
    "fitted": fitted,
    "chain": lambda n: builtin("affine")(1) @ builtin("tps")(n) @ builtin("displacement")(1),
    "inverse": lambda n: builtin("bspline")(n).inverse(),
    "inverse polar": lambda n: builtin("polar")(n).inverse(),
    "user": wave,
    "user's inverse in a chain": lambda n: builtin("rigid")(n) @ wave(n).inverse(),
    "registration": lambda n: _InPlane(_Bounded(builtin("displacement")(n))).inverse(),
}
every_kind = pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)


@every_kind
@pytest.mark.parametrize("count", [1, 2, 3])
def test_indexing_selects_samples(build, count):
    mapping = build(count)
    points, last = random_points(mapping.ndim, 4, 5), count - 1
    mask = torch.arange(count) != 1
    cases = [
        (-1, [last]),
        (np.int64(0), [0]),
        (torch.tensor(last), [last]),
        (slice(None, None, 2), list(range(0, count, 2))),
        (slice(None, None, -1), list(range(last, -1, -1))),
        ([last, 0, -1, last], [last, 0, last, last]),
        (np.arange(count)[::-1], list(range(last, -1, -1))),
        (mask, mask.nonzero()[:, 0].tolist()),
        (mask.tolist(), mask.nonzero()[:, 0].tolist()),
    ]
    grid = mapping.grid(3)
    mapped = mapping.to_input(points[None])
    for index, rows in cases:
        part = mapping[index]
        assert len(part) == len(rows)
        close(part.to_input(points[: len(rows)]), mapped[rows, range(len(rows))])
    close(mapping[[last, 0]][1].grid(3), grid[:1])
    close(torch.cat([part.grid(3) for part in mapping]), grid)
    close(mapping[[last]].to_output(points[:1]), mapping.to_output(points[:1])[[last]])


@every_kind
def test_an_empty_selection_is_true_and_samples_nothing(build):
    part = build(2)[[]]
    assert part and len(part) == 0 and list(part) == []
    assert part.sample(torch.zeros(0, 1, *[4] * part.ndim, dtype=torch.float64)).shape[0] == 0


@every_kind
def test_to_converts_every_part_and_keeps_the_original(build):
    mapping = build(2)
    grid = mapping.grid(3)
    for dtype in (torch.float32, torch.bfloat16):
        close(mapping.to("cpu", dtype).grid(3), grid.float(), atol=1e-4, rtol=0)
    assert type(mapping.to(dtype=torch.float32)) is type(mapping)
    assert torch.equal(mapping.grid(3), grid)


def test_to_moves_every_tensor():
    assert (builtin("polar")(2) @ wave(2))[[1, 1]].to("meta").grid(3).is_meta


def test_gradients_reach_the_selected_samples_unless_detached():
    heights, phases = (torch.full((3, 2), 0.1, requires_grad=True) for _ in range(2))
    shifts = torch.zeros(3, 2, requires_grad=True)
    mapping = Wave(heights, phases, torch.ones(3)) @ geometry.Translation()(shifts)
    mapping[[2, 0, 2]].grid(4).sum().backward()
    for tensor in (heights, phases, shifts):
        assert not tensor.grad[1].any() and tensor.grad[0].all()
        close(tensor.grad[2], 2 * tensor.grad[0])
    assert not mapping.detach().grid(4).requires_grad
    assert not mapping[1].detach().grid(4).requires_grad


def test_a_selection_keeps_its_class():
    matrices, field = builtin("affine")(3), builtin("displacement")(3)
    close(matrices[1].theta, matrices.theta[1:2])
    close(field[1:].displacement, field.displacement[1:])


@pytest.mark.parametrize(
    ("index", "error"),
    [
        *[(index, IndexError) for index in (3, -4, [0, 3], torch.tensor([True, False]))],
        *[(index, TypeError) for index in (0.5, True, None, (0, 1), [0.5], torch.eye(2).long())],
    ],
)
def test_a_bad_index_is_an_error(index, error):
    with pytest.raises(error):
        builtin("affine")(3)[index]


def test_indexing_compiles_and_exports():
    class Model(torch.nn.Module):
        def forward(self, parameters, index):
            mapping = geometry.Affine()(parameters).then(geometry.BSpline()(field))
            return mapping[index].detach().to(torch.float64)[1:].grid(3)

    field, inputs = 0.1 * torch.rand(1, 2, 6, 6), (0.1 * torch.rand(3, 6), torch.tensor([2, 0, 2]))
    expected = Model()(*inputs)
    # torch 2.11 can't list the attributes of an object in a graph, so it splits the graph there.
    compiled = torch.compile(Model(), backend="eager", fullgraph=torch.__version__ >= "2.14")
    close(compiled(*inputs), expected)
    close(torch.export.export(Model(), inputs).module()(*inputs), expected)
