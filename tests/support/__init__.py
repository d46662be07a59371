"""What several test files share."""

import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensorlab as tl

ROOT = Path(__file__).parents[2]
BACKENDS = os.environ.get("TENSORLAB_TEST_BACKENDS", "numpy,cpu").split(",")
EXHAUSTIVE = bool(os.environ.get("TENSORLAB_TEST_EXHAUSTIVE"))


def require(present, missing):
    """Skip for want of a tool. Where every tool must be there, as in CI, fail instead."""
    if not present:
        if os.environ.get("TENSORLAB_TEST_REQUIRE_ALL"):
            pytest.fail(missing)
        pytest.skip(missing, allow_module_level=True)


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return require(False, f"{name} cannot be imported: {error}")


@functools.cache
def _opened(name):
    try:
        return tl.create_backend(name, strict=True)
    except tl.BackendUnavailableError as error:
        return str(error)


def open_backend(name):
    """One instance of the backend for the whole test run."""
    found = _opened(name)
    require(not isinstance(found, str), found)
    return found


def compiles_kernels(backend):
    """Whether each new shape or dtype may cost a build, which takes most of a test's time."""
    return backend.name not in ("numpy", "cpu")


def run_python(*args, env=None, timeout=600, **options):
    """Run this interpreter in a new process, with its output captured as text."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
