"""The conformance table, on every backend under test."""

import pytest
from support import EXHAUSTIVE

from tensorlab.testing import conformance


@pytest.mark.parametrize("op", conformance.op_names())
def test_op_agrees_with_its_reference(backend, op):
    # PoCL builds slowly. `webgpu` runs the larger cases' plans, and the stand-in their kernels.
    small = backend.name == "opencl" and not EXHAUSTIVE and conformance.select([op], small=True)
    conformance.assert_conforms(backend, [op], small=bool(small))
