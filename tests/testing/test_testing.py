"""The checks themselves: each must be able to fail."""

import json
from collections import Counter

import numpy as np
import pytest
from support import require_module
from typer.testing import CliRunner

import tensorlab as tl
from tensorlab.backends.numpy import backend as numpy_backend
from tensorlab.cli.main import app
from tensorlab.core import composites, derivatives, expr
from tensorlab.runtime.contract import kernels
from tensorlab.testing import assert_close, conformance, gradcheck, references
from tensorlab.testing.case import Case
from tensorlab.testing.inputs import Input, given


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ([1.0, 2.5], [1, 2], r"1 of 2 elements differ.*at \(1,\): got 2.5, expected 2"),
        ([np.nan], [1.0], "got nan"),
        ([1.0], [np.inf], "expected inf"),
        ([np.inf], [-np.inf], "got inf"),
        ([2**30], [2**30 + 1], "rtol 0"),
        ([1.0, 1.0], [[1.0, 1.0]], "shapes differ"),
        (1.0, [1.0, 1.0], "shapes differ"),
    ],
)
def test_assert_close_fails(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(tl.tensor(actual), expected)


def test_assert_close_follows_the_coarser_dtype():
    values = np.array([[0.1, np.nan, np.inf]])
    assert_close(tl.Matrix.from_numpy(values), tl.tensor(values, dtype=tl.bfloat16, device="numpy"))
    with pytest.raises(AssertionError):
        assert_close(tl.tensor(values), tl.tensor(values, dtype=tl.bfloat16), rtol=1e-5, atol=0)
    with pytest.raises(AssertionError):
        assert_close(np.array([2**62]), np.array([2**62 + 1]))


def test_gradcheck_names_the_wrong_gradient():
    a, b = tl.tensor([1.0, 2.0]), tl.tensor([3.0, 4.0])
    with pytest.raises(AssertionError, match=r"0.001: input 1 by 5.00e-01$"):
        gradcheck(lambda a, b: a + b * b.detach(), a, b)
    with pytest.raises(AssertionError, match="input 0 by inf"):
        gradcheck(tl.log, -a)
    assert list(gradcheck(lambda a, b: a + b * b.detach(), a.requires_grad_(), b)) == ["input 0"]


def test_gradcheck_covers_parameters_and_changes_nothing():
    layer, x = tl.nn.Linear(3, 2), tl.randn((4, 3))
    weight = layer.weight.numpy()
    layer.bias.requires_grad = False
    errors = gradcheck(layer, x)
    assert list(errors) == ["input 0", "weight"]
    assert 0 < max(errors.values()) < 1e-5
    assert (x.requires_grad, layer.weight.grad, layer.weight.device) == (False, None, x.device)
    np.testing.assert_array_equal(layer.weight, weight, strict=True)


def test_gradcheck_refuses_to_check_nothing():
    with pytest.raises(tl.InvalidValueError, match="no float tensor"):
        gradcheck(tl.exp, tl.arange(3))
    with pytest.raises(tl.DTypeError, match="must return"):
        gradcheck(tl.argmax, tl.ones(3))


@pytest.mark.parametrize(
    "case",
    [
        Case("value", [Input((5,))], lambda x: x * 1.0001, np.copy),
        Case("last bit", [given([1])], lambda x: x + 2.0**-23, np.copy, slack=0),
        Case("nan", [given([-1])], tl.log, np.abs),
        Case("dtype", [Input((5,))], lambda x: x.astype(tl.float64), np.copy),
        Case("shape", [Input((5,))], lambda x: x[None], np.copy),
        Case("count", [Input((5,))], lambda x: (x, x), np.copy),
        Case("gradient", [Input((5,))], lambda x: x * x.detach(), np.square, gradient=True),
        Case("no gradient", [Input((5,))], tl.Tensor.detach, np.copy, gradient=lambda dy, x: dy),
        Case("no error", [Input((5,))], tl.copy, np.copy, raises=tl.InvalidIndexError),
    ],
    ids=lambda case: case.op,
)
def test_a_wrong_case_fails(case):
    assert not case.check(tl.get_backend("numpy")).ok


def test_case_names_are_distinct():
    counts = Counter(case.name for case in conformance.select())
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_public_op_has_a_case():
    def is_op(name):
        function = getattr(tl, name)
        is_formula = isinstance(function, type(tl.add))
        return is_formula or getattr(function, "__module__", "").startswith("tensorlab.ops.")

    others = {
        "tensor",
        "from_dlpack",
        "manual_seed",
        "get_rng_state",
        "QuantizedWeight",
        "quantize",
    }
    others |= {"Function", "gpu_kernel", "autocast"}  # these make or change ops
    others |= {"randperm", "multinomial"}  # tests/ops/test_sampling.py checks their distributions
    assert set(filter(is_op, tl.__all__)) - others - set(conformance.op_names()) == set()


class Recorder(numpy_backend.NumpyBackend):
    """Notes each kernel that it is asked for, and each node of an elementwise program."""

    def __init__(self):
        super().__init__()
        self.asked = set()

    def plan(self, request):
        self.asked.add(request.op)
        if request.op == "elementwise":
            programs = request.attrs, request.attrs.lowered()
            self.asked |= {step.op for program in programs for step in program.steps}
        return super().plan(request)


def test_the_small_cases_reach_every_kernel_and_node():
    backend = Recorder()
    conformance.assert_conforms(backend, small=True)
    fused = {"gemm", "sum_squares", "sum_squares_pair", "optimizer_step", "mixed_step"}
    for op in ("softmax", "norm", "cross_entropy", "attention"):
        fused |= {op, f"{op}_backward"}
    nodes = {*expr.FLOAT_UNARY, *composites.EXPANSIONS, *derivatives._RULES}
    nodes |= {"index", "quot", "not", "and", "or", "xor", "shl", "shr", "mulhi", "le", "eq", "ne"}
    assert (kernels.PRIMITIVES | fused | nodes) - backend.asked == set()


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_the_reference_generator_gives_the_known_answers_of_random123(counter, key, expected):
    assert " ".join(f"{int(word):08x}" for word in references.philox(counter, key)) == expected


def test_references_and_their_gradients_agree_with_pytorch():
    torch = require_module("torch")
    functional, rng, ref = torch.nn.functional, np.random.default_rng(0), references
    x, row, targets = rng.normal(size=(5, 7)), rng.normal(size=7), np.array([1, -100, 6, 0, 1])

    def attention(*qkv):
        heads = (t.swapaxes(1, 2) for t in qkv)
        return functional.scaled_dot_product_attention(*heads, is_causal=True).swapaxes(1, 2)

    layer, rms = ({"eps": 0.1, "centered": centered} for centered in (True, False))
    for name, arrays, options, peer in [
        ("softmax", [x], {}, lambda x: x.softmax(-1)),
        ("log_softmax", [x], {}, lambda x: x.log_softmax(-1)),
        ("norm", [x, row, -row], layer, lambda x, w, b: functional.layer_norm(x, (7,), w, b, 0.1)),
        ("norm", [x, row], rms, lambda x, w: functional.rms_norm(x, (7,), w, 0.1)),
        ("causal_attention", rng.normal(size=(3, 2, 5, 3, 4)), {}, attention),
        (
            "cross_entropy",
            [x],
            {"targets": targets},
            lambda x: functional.cross_entropy(x, torch.tensor(targets)),
        ),
    ]:
        tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
        y = peer(*tensors)
        dy = rng.normal(size=tuple(y.shape))
        y.backward(torch.tensor(dy))
        assert_close(getattr(ref, name)(*arrays, **options), y.detach())
        found = getattr(ref, f"{name}_gradient")(dy, *arrays, **options)
        for gradient, t in zip(found if len(arrays) > 1 else [found], tensors, strict=False):
            assert_close(gradient, t.grad)
    assert_close(ref.gelu(x), functional.gelu(torch.tensor(x)))
    assert_close(ref.gelu_tanh(x), functional.gelu(torch.tensor(x), approximate="tanh"))


def check(*args):
    return CliRunner().invoke(app, ["check", *args])


def test_check_prints_the_worst_error_of_each_op():
    result = check("numpy", "--op", "exp, tanh", "--op", "sort")
    rows = [line.split() for line in result.stdout.splitlines()[1:4]]
    assert result.exit_code == 0
    assert [(row[0], row[-1]) for row in rows] == [("exp", "ok"), ("sort", "ok"), ("tanh", "ok")]
    assert 0 < float(rows[0][2]) < float(rows[0][3])


def test_check_fails_on_a_kernel_that_drops_its_last_element(monkeypatch):
    def short(a, b, out, attrs):
        tail = -1 if a.shape[-1] % 16 == 1 else None
        numpy_backend._matmul(a[..., :tail], b[..., :tail, :], out, attrs)

    monkeypatch.setitem(numpy_backend.PRIMITIVE_FUNCTIONS, "matmul", short)
    result = check("numpy", "--op", "matmul,sum", "--small", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["ops"]["sum"]["failed"]) == (1, False, 0)
    assert report["ops"]["matmul"]["failed"] == report["failed"] == len(report["failures"]) > 0
    assert report["ops"]["matmul"]["worst_error"] > 0.1
    assert "FAILED matmul float32[17,33]" in check("numpy", "--op", "matmul", "--small").stdout


def test_check_says_why_it_skips(monkeypatch):
    monkeypatch.setattr(numpy_backend.NumpyBackend, "dtypes", tl.Backend.dtypes - {tl.float64})
    result = check("numpy", "--op", "softmax", "--small")
    assert result.exit_code == 0
    assert "0 failed, 1 skipped (numpy has no float64)" in result.stdout


def test_check_never_falls_back_and_refuses_unknown_ops():
    assert isinstance(check("numpy:7").exception, tl.BackendUnavailableError)
    assert "Did you mean 'matmul'" in str(check("numpy", "--op", "matmull").exception)
