import importlib.util

import pytest
import torch

from camels_ext import _checks
from camels_ext.backends import native_status

pytest.register_assert_rewrite("support")
from support.engines import CPU_FLAGS, HOST_ENGINES, open_engine  # noqa: E402

if importlib.util.find_spec("hypothesis"):  # `make test-gpu` does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        max_examples=25,
        deadline=None,
        database=None,
        suppress_health_check=[
            HealthCheck.function_scoped_fixture,
            HealthCheck.differing_executors,
        ],
    )
    settings.load_profile("seeded")

_IS_DEVICE_NAMED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda", "pretend"],
        help="where to test (default: cpu). Naming one adds the tests marked gpu.",
    )
    parser.addoption(
        "--every-order",
        action="store_true",
        help="run the host runner's threads forward and in reverse too, not only in random order",
    )
    parser.addoption(
        "--without-native",
        action="store_true",
        help="test an install that has no compiled kernels; without this, their absence fails",
    )


def pytest_configure(config):
    config.stash[_IS_DEVICE_NAMED] = config.option.device is not None
    config.option.device = config.option.device or "cpu"


def pytest_sessionstart(session):
    if session.config.getoption("--without-native") and native_status("cpu").usable:
        raise pytest.UsageError("--without-native was given, but the kernels are installed")


def pytest_generate_tests(metafunc):
    if "engine" not in metafunc.fixturenames:
        return
    native = pytest.mark.native
    if metafunc.config.getoption("--device") == "cuda":
        engines = ["gpu-reference", pytest.param("gpu", marks=native)]
    else:
        engines = ["reference", *(pytest.param(name, marks=native) for name in CPU_FLAGS)]
        if not metafunc.definition.get_closest_marker("dispatcher"):
            hosts = HOST_ENGINES if metafunc.config.option.every_order else ["cuda-host-random"]
            engines += [pytest.param(name, marks=[native, pytest.mark.cuda_host]) for name in hosts]
    metafunc.parametrize("engine", engines, indirect=True)


def pytest_itemcollected(item):
    if {"engine", "device"} & set(item.fixturenames):
        item.add_marker("on_device")


def pytest_collection_modifyitems(config, items):
    left_out = set() if config.stash[_IS_DEVICE_NAMED] else {"gpu"}
    if config.getoption("--device") != "pretend":
        left_out.add("pretend")
    if config.getoption("--without-native"):
        left_out.add("native")
    dropped = {item for item in items if left_out & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def engine(request):
    with open_engine(request.param) as engine:
        yield engine


@pytest.fixture
def device(request):
    """The one that --device names. The pretend one acts as CUDA, or as MPS if that is given."""
    name = request.config.getoption("--device")
    if name != "pretend":
        yield torch.device(name)
        return
    from support.pretend_device import pretending

    with pretending(like_mps=getattr(request, "param", None) == "mps") as device:
        yield device


@pytest.fixture
def cuda_only(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")


@pytest.fixture
def small_runs(tmp_path):
    from support.small_runs import SmallRuns  # here, as it needs NumPy

    return SmallRuns(tmp_path)


@pytest.fixture
def expected_backend(request):
    return "reference" if request.config.getoption("--without-native") else "native"


@pytest.fixture(autouse=True)
def _fresh_process_state():
    _checks._warned.clear()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)
