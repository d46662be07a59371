import gc

import pytest


@pytest.fixture(autouse=True)
def _no_stray_releases():
    """A collection would show other tests' tensors being released inside a profile."""
    gc.disable()
    yield
    gc.enable()
