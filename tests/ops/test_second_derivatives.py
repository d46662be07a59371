"""Gradients of gradients, for every op of the conformance table that has a gradient."""

import math

import numpy as np
import pytest
from support import EXHAUSTIVE, compiles_kernels

import tensorlab as tl
from tensorlab.testing import conformance


def free_inputs(case):
    floats = (tl.float32, tl.float64)
    return [i for i, x in enumerate(case.inputs) if x.dtype in floats and not x.constant]


def cases_of(op, count):
    """Some small cases with different labels, and some with different inputs."""
    cases = [
        case
        for case in conformance.select([op], small=True)
        if free_inputs(case)
        and not case.raises
        and case.op != "astype"  # differences cannot see through its rounding
        and "float16" not in case.name
        and all(0 < math.prod(x.shape) <= 1500 for x in case.inputs)
    ]
    cases = [case for case in cases if case.gradient] or cases
    groups = list({case.label: case for case in cases}.values()), cases[::-1]
    return list({c: 0 for group in groups for c in group[:: len(group) // count + 1]})


class Problem:
    """A loss of a case's results, at a point off the kinks and extremes that the table seeks."""

    def __init__(self, case):
        rng = np.random.default_rng(0)
        self.case, self.free = case, free_inputs(case)
        self.arrays = [np.asarray(x.draw(rng)) for x in case.inputs]
        self.directions = {i: rng.standard_normal(self.arrays[i].shape) for i in self.free}
        for i in self.free:
            tame = np.clip(np.nan_to_num(self.arrays[i]), -5, 5)
            self.arrays[i] = np.float32(tame * rng.uniform(0.9, 0.99, tame.shape) + 0.003)

    def gradients(self, device, dtype, shift=0, create_graph=False):
        with tl.use_backend(device):
            tensors = [
                tl.tensor(array + shift * self.directions[i], dtype=dtype, requires_grad=True)
                if i in self.free
                else tl.tensor(array, dtype=dtype if array.dtype == tl.float32 else array.dtype)
                for i, array in enumerate(self.arrays)
            ]
            tl.manual_seed(0)
            found = self.case.run(*tensors)
        found = found if isinstance(found, (tuple, list)) else [found]
        outputs = [y for y in found if y.requires_grad and all(y is not x for x in tensors)]
        if not outputs:
            return None, None
        leaves = [tensors[i] for i in self.free]
        # The sine makes the gradient that the op is given depend on the inputs too.
        loss = sum(tl.sin(y + 0.3).sum() for y in outputs) + sum(0 * x.sum() for x in leaves)
        return leaves, tl.grad(loss, leaves, create_graph=create_graph)

    def differences(self, dtype, step):
        """The Hessian times the directions, from first derivatives alone."""
        above, below = (self.gradients("numpy", dtype, shift)[1] for shift in (step, -step))
        pairs = zip(above or (), below or (), strict=True)
        return [(a.numpy() - b.numpy()) / (2 * step) for a, b in pairs]


def check(case, backend, dtype, limit):
    """False if the case has no gradient here."""
    problem = Problem(case)
    try:
        expected = problem.differences(tl.float64, 1e-6)
    except (tl.UnsupportedError, tl.DTypeError, tl.AutogradError):
        if not case.gradient:
            return False
        expected, dtype, limit = problem.differences(tl.float32, 2e-3), tl.float32, 1e-2
    if not expected or not all(np.isfinite(x).all() for x in expected):
        return False
    leaves, first = problem.gradients(backend, dtype, create_graph=True)
    weights = [tl.tensor(v, dtype=dtype, device=backend) for v in problem.directions.values()]
    scale = max(1e-3, *(np.abs(x).max() for x in expected))
    for found, wanted in zip(tl.grad(first, leaves, gradient=weights), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, 0, limit * scale, err_msg=case.name)
    return True


def check_op(op, backend, dtype, limit, count):
    cases = cases_of(op, count)
    checked = [check(case, backend, dtype, limit) for case in cases]
    assert any(checked) or not any(case.gradient for case in cases)


OPS = [op for op in conformance.op_names() if cases_of(op, 1)]


@pytest.mark.parametrize("op", OPS)
def test_every_op_has_its_second_derivative(op):
    check_op(op, tl.get_backend("numpy"), tl.float64, 1e-5, 2)


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_fused_kernels_give_the_same(backend, op):
    is_sampled = compiles_kernels(backend) and not EXHAUSTIVE
    if is_sampled and op not in ("attention", "layer_norm", "softmax", "cross_entropy", "linear"):
        pytest.skip("builds many kernels; set TENSORLAB_TEST_EXHAUSTIVE")
    check_op(op, backend, tl.float32, 1e-3, 1 if is_sampled else 5)
