"""tensorlab's pytest plugin: a `backend` fixture over the devices, and a `--backend` option.

pytest loads this in every run, so it stands outside the package and imports that only once a test
asks for the fixture.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tensorlab import Backend

_OPTION: dict[str, Any] = {
    "action": "append",
    "dest": "tensorlab_backends",
    "metavar": "NAMES",
    "help": "devices for the `backend` fixture, such as cpu,opencl (default: all that work here)",
}
_NAMES = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensorlab").addoption("--tensorlab-backend", **_OPTION)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None, Any, Any]:
    """Take `--backend` last, and only if the project has no such option of its own."""
    result = yield
    try:
        free = bool(parser.parse_known_and_unknown_args(["--backend=cpu"])[1])
    except pytest.UsageError:
        free = False
    if free:
        parser.getgroup("tensorlab").addoption("--backend", **_OPTION)
    return result


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A project's own `backend` fixture does not ask for this one, so its tests are left alone.
    if "_tensorlab_backend_name" in metafunc.fixturenames:
        metafunc.parametrize("_tensorlab_backend_name", _names(metafunc.config), indirect=True)


def _names(config: pytest.Config) -> list[str]:
    if _NAMES not in config.stash:
        given = ",".join(config.getoption("tensorlab_backends") or ()).lower().split(",")
        names = list(dict.fromkeys(filter(None, map(str.strip, given))))
        if not names:
            import tensorlab as tl

            names = [info.name for info in tl.list_backends() if info.available]
        config.stash[_NAMES] = names
    return config.stash[_NAMES]


@pytest.fixture
def _tensorlab_backend_name(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def backend(_tensorlab_backend_name: str) -> Iterator[Backend]:
    """Each tensorlab device in turn, as the default, with its counters reset."""
    import tensorlab as tl
    from tensorlab.backends.registry import shared_backend

    try:
        device = shared_backend(_tensorlab_backend_name, strict=True)
    except tl.TensorlabError as error:  # passing on a stand-in would prove nothing
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    device.synchronize()
    device.reset_stats()
    with tl.use_backend(device):
        yield device
