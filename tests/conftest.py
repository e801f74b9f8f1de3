import pytest
import torch

from tests.cuda.emulator import EMULATORS
from tests.support import backends


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help="comma-separated backends for the operator tests (default: all that run here); "
        "`emulator` is the CUDA kernels on the host; see tests/support/backends.py; "
        "an entry with a slash is the command of a kernel server, see tests/support/remote.py",
    )
    parser.addoption("--rounds", type=int, default=1, help="multiplies the number of random cases")
    parser.addoption("--seed", type=int, default=0, help="seed of the random cases")
    parser.addoption(
        "--shards", type=int, default=1, help="number of parts to split each `sharded` test into"
    )
    parser.addoption(
        "--second-device",
        action="store_true",
        help="collect tests/second_device, whose simulated GPU changes torch for the whole process",
    )


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "second_device" and not config.option.second_device:
        return True
    return None


def pytest_itemcollected(item):
    if "cases" in getattr(item, "fixturenames", ()):
        item.add_marker("random")


def pytest_generate_tests(metafunc):
    shards = metafunc.config.option.shards
    if shards > 1 and metafunc.definition.get_closest_marker("sharded"):
        parts = [slice(first, None, shards) for first in range(shards)]
        metafunc.parametrize("cases", parts, ids=lambda part: f"part{part.start}", indirect=True)
    # `gpu` is a device too, for the tests of what only the CUDA kernels do.
    given = {
        mark.args[0]
        for mark in metafunc.definition.iter_markers("parametrize")
        if mark.kwargs.get("indirect")
    }
    for fixture in {"device", "gpu"}.intersection(metafunc.fixturenames) - given:
        marks = dict.fromkeys(EMULATORS, pytest.mark.cuda_host)
        params = [
            pytest.param(name, id=name.rsplit("/", 1)[-1], marks=marks.get(name, ()))
            for name in _backends_for(metafunc, fixture)
        ]
        metafunc.parametrize(fixture, params, indirect=True)


def _backends_for(metafunc, fixture):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    few = marks & {"both_paths", "default_backend"}
    if chosen := metafunc.config.getoption("backends"):
        return [name for name in chosen.split(",") if not (few and "/" in name)]
    if fixture == "gpu":
        return ["emulator", *backends.GPUS]
    names = backends.on_both_paths() if few else backends.every_backend()
    return [name for name in names if not ("default_backend" in few and name.endswith("-python"))]


@pytest.fixture(autouse=True, scope="session")
def private_state(tmp_path_factory):
    """Keeps the records of the tests' runs out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def device(request):
    """Runs a test once on each backend, and gives the device to put its tensors on."""
    with backends.using_backend(request.param) as device:
        yield device


@pytest.fixture
def gpu(request):
    """Like `device`, but runs a test only on the CUDA emulator and on a GPU if there is one."""
    with backends.using_backend(request.param) as device:
        yield device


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
