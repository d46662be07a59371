import importlib.util
import sys
from pathlib import Path

import pytest
from support import require

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture
def tools():
    """The module kernel_tools, which needs the built kernels."""
    built = importlib.util.find_spec("tensorlab.backends.cpu._kernels")
    require(built, "the C kernels are not built")
    return importlib.import_module("kernel_tools")
