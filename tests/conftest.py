import pytest
import torch
from hypothesis import HealthCheck, settings

from camels_ext import _checks
from camels_ext.backends import native_status

pytest.register_assert_rewrite("support")
from support.engines import CPU_FLAGS, HOST_ENGINES, open_engine  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cpu", help="whose kernels to test"
    )
    parser.addoption(
        "--without-native",
        action="store_true",
        help="test an install that has no compiled kernels; without this, their absence fails",
    )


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
            engines += [
                pytest.param(name, marks=[native, pytest.mark.cuda_host]) for name in HOST_ENGINES
            ]
    metafunc.parametrize("engine", engines, indirect=True)


def pytest_collection_modifyitems(config, items):
    left_out = {"gpu"} if config.getoption("--device") == "cpu" else set()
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
