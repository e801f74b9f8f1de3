import contextlib

import pytest
import torch

import stn
from stn.backends import _cpu, _select
from tests.cuda.emulator import EMULATORS
from tests.support.remote import RemoteBackend


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help="comma-separated backends for the operator tests (default: all that run here); "
        "`emulator` is the CUDA kernels on the host; "
        "an entry with a slash is the command of a kernel server, see tests/support/remote.py",
    )
    parser.addoption("--rounds", type=int, default=1, help="multiplies the random cases")
    parser.addoption("--seed", type=int, default=0, help="of the random cases")
    parser.addoption("--shards", type=int, default=1, help="parts of each test marked `sharded`")
    parser.addoption("--no-skips", action="store_true", help="a skipped test fails")


def pytest_generate_tests(metafunc):
    shards = metafunc.config.option.shards
    if shards > 1 and metafunc.definition.get_closest_marker("sharded"):
        parts = [slice(first, None, shards) for first in range(shards)]
        metafunc.parametrize("cases", parts, ids=lambda part: f"part{part.start}", indirect=True)
    if "device" not in metafunc.fixturenames:
        return
    if chosen := metafunc.config.getoption("backends"):
        names = chosen.split(",")
    else:
        # runnable() raises if nothing was compiled: the tests demand the native path.
        names = [*_cpu.runnable(), "reference", "emulator", *["cuda"] * torch.cuda.is_available()]
    marks = dict.fromkeys(EMULATORS, pytest.mark.cuda_host)
    params = [pytest.param(n, id=n.rsplit("/", 1)[-1], marks=marks.get(n, ())) for n in names]
    metafunc.parametrize("device", params, indirect=True)


@pytest.fixture
def device(request):
    """Runs a test once on each backend, and gives the device to put its tensors on."""
    name = request.param
    with contextlib.ExitStack() as stack:
        if name == "cuda":
            assert stn.backend("cuda") == "cuda"
            yield torch.device("cuda")
            assert stn.backend("cuda") == "cuda", "the kernels were given up during this test"
            return
        if "/" in name:
            native = stack.enter_context(RemoteBackend(name))
        elif name in EMULATORS:
            native = EMULATORS[name]()
        else:
            native = None if name == "reference" else _cpu.load(name)
        stack.enter_context(_select.using(native))
        yield torch.device("cpu")


@pytest.fixture
def cases(request):
    """cases(n) gives n seeded sources of random choices, or a multiple of n with --rounds."""
    from tests.support.draw import Draw

    options, part = request.config.option, getattr(request, "param", slice(None))

    def generate(count):
        for index in range(count * options.rounds)[part]:
            seed = f"{request.node.originalname} {options.seed} {index}"
            print("case:", seed)  # shown if the test fails
            yield Draw(seed)

    return generate


@pytest.fixture
def threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips"):
        report.outcome = "failed"
    return report
