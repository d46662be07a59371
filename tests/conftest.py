import gc
import importlib.util
import os
import sys

import pytest
from support import BACKENDS, open_backend, require

import tensorlab as tl
from tensorlab.backends import registry
from tensorlab.runtime.observers import live_runtimes

# Tests name their devices, so the result must not depend on the user's settings or GPU.
os.environ["TENSORLAB_BACKEND"] = "cpu"
os.environ.pop("TENSORLAB_STRICT", None)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the builds and device proofs")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow: run with --slow"))


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Otherwise each collection of garbage would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    tl.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_replays():
    """Whether a call is recorded or replayed must not depend on the tests before it."""
    for runtime in live_runtimes():
        runtime.replays.clear()
        runtime.sightings.clear()


@pytest.fixture(autouse=True)
def _same_default_backend():
    """A command or a script that runs in this process may choose the backend for all of it."""
    before = registry._default, registry._stand_in, registry._override.backend
    yield
    registry._default, registry._stand_in, registry._override.backend = before


@pytest.fixture
def _restless():
    """Threads switch as often as they can, to bring out races."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(scope="session")
def tools():
    """The module kernel_tools, which needs the built kernels."""
    built = importlib.util.find_spec("tensorlab.backends.cpu._kernels")
    require(built, "the C kernels are not built")
    return importlib.import_module("support.kernel_tools")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend in turn, as the default. It is shared, so compare changes of its counters."""
    with tl.use_backend(open_backend(request.param)) as device:
        yield device
