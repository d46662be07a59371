"""Every function of the namespace gives what array-api-strict gives: values, dtypes and shapes.

What is allowed to differ is in docs/array-api.md.
"""

import inspect
import itertools
import operator
import os
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EXHAUSTIVE, compiles_kernels, require_module
from support.array_api_calls import BINARY, CALLS, FLOATS, SPECIAL, UNARY, Draw
from support.strategies import seeded

import tensorlab as tl
import tensorlab.array_api as xp

EXAMPLES = int(os.environ.get("TENSORLAB_TEST_EXAMPLES", "6"))

# The results that have a default dtype, which is 32 bits wide here and 64 there.
INDICES = ["argmax", "argmin", "argsort", "count_nonzero", "nonzero", "searchsorted"]
INDICES += ["linalg.matrix_rank"]
CREATED = ["arange", "asarray", "empty", "eye", "full", "ones", "zeros"]
TOTALS = ["sum", "prod", "cumulative_sum", "cumulative_prod", "linalg.trace"]
# Their sums cancel, so an error is measured against the largest result.
SUMS = ("linalg", "linspace", "mean", "std", "var", "logaddexp")


@pytest.fixture(scope="module")
def strict():
    module = require_module("array_api_strict")
    with module.ArrayAPIStrictFlags(api_version="2024.12"):
        yield module


def converted(value, library):
    if isinstance(value, (np.ndarray, np.generic)):
        return library.asarray(np.array(value))
    if isinstance(value, np.dtype):
        return getattr(library, value.name)
    return [converted(x, library) for x in value] if isinstance(value, list) else value


def run(library, name, args, options):
    options = {key: converted(value, library) for key, value in options.items()}
    return operator.attrgetter(name)(library)(*converted(list(args), library), **options)


def has_default_dtype(name, position, args, options):
    if options.get("dtype") is not None:
        return False
    if name in TOTALS:
        return args[0].dtype.kind != "f" and args[0].dtype.itemsize < 8
    if name in CREATED:
        return not isinstance(args[0], np.ndarray)
    return name in INDICES or (name.startswith("unique") and position > 0)


def assert_same_array(name, found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if name.startswith("empty"):
        return
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(found, wanted)
        return
    info, is_sum = np.finfo(wanted.dtype), name.startswith(SUMS)
    rtol = 0 if name in ("nextafter", "copysign") else 16 * info.eps
    scale = max(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1) if is_sum else 0
    np.testing.assert_allclose(found, wanted, rtol, rtol * scale + (info.tiny if rtol else 0))
    # The standard leaves open which zero is the larger.
    if (name in UNARY or name in BINARY) and name not in ("maximum", "minimum"):
        signed = ~np.isnan(wanted) | (name == "copysign")
        np.testing.assert_array_equal(np.signbit(found)[signed], np.signbit(wanted)[signed])


def check(strict, name, args, options):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        wanted = run(strict, name, args, options)
    try:
        found = run(xp, name, args, options)
        tl.get_backend().synchronize()  # a GPU reports an overflow at the next wait
    except OverflowError:  # where NumPy wraps
        floats = [x.astype(np.float64) if isinstance(x, np.ndarray) else x for x in args]
        with np.errstate(all="ignore"):
            assert np.nanmax(np.abs(np.asarray(run(strict, name, floats, options)))) >= 2**31
        return
    if name == "can_cast" and found and not wanted:  # the standard leaves other kinds open
        source, target = (getattr(x, "dtype", x) for x in args)
        assert np.can_cast(source, target) and np.dtype(source).kind != np.dtype(target).kind
    elif name in ("can_cast", "isdtype"):
        assert found is wanted
    elif name == "result_type":
        assert converted(found, strict) == wanted
    elif name in ("finfo", "iinfo"):
        fields = vars(wanted) | {"dtype": found.dtype}
        assert {key: (value, type(value)) for key, value in found._asdict().items()} == {
            key: (value, type(value)) for key, value in fields.items()
        }
        assert converted(found.dtype, strict) == wanted.dtype
    else:
        several = isinstance(wanted, (tuple, list))
        assert isinstance(found, list) == isinstance(wanted, list)
        assert getattr(found, "_fields", None) == getattr(wanted, "_fields", None)
        pairs = zip(found, wanted, strict=True) if several else [(found, wanted)]
        for position, (ours, theirs) in enumerate(pairs):
            assert type(ours) is tl.Tensor and ours.device is tl.get_backend()
            array = np.from_dlpack(theirs)
            if name == "unique_values":  # in any order there
                array = np.sort(array)
            if has_default_dtype(name, position, args, options) and array.itemsize == 8:
                array = array.astype(f"{array.dtype.kind}4")
            assert_same_array(name, ours.numpy(), array)


@pytest.mark.parametrize("name", CALLS)
def test_function(strict, backend, name):
    @seeded(EXAMPLES // 2 if compiles_kernels(backend) and not EXHAUSTIVE else EXAMPLES)
    @given(st.data())
    def agrees(data):
        check(strict, name, *CALLS[name](Draw(data, backend.dtypes)))

    agrees()


@pytest.mark.parametrize("name", [x for x, kinds in (UNARY | BINARY).items() if FLOATS[0] in kinds])
def test_special_cases(strict, backend, name):
    """Each special value, or each pair of them, and the ends of the range."""
    for dtype in backend.dtypes & set(FLOATS):
        info = np.finfo(dtype)
        values = [*SPECIAL, -np.nan, info.max, info.min, 4 * info.tiny, -4 * info.tiny]
        grid = itertools.product(values, repeat=1 + (name in BINARY))
        check(strict, name, list(np.array(list(grid), dtype).T.copy()), {})


def test_every_name_of_the_standard_is_there_with_its_options(strict):
    later = {"broadcast_shapes", "isin"}  # than 2024.12
    left_out = {"complex64", "complex128", "uint16", "uint64", "fft", "Device"}
    names = {x for x in strict.__all__ if "strict" not in x.lower()} - later - left_out
    names = names - {"__version__"} | {f"linalg.{x}" for x in strict.linalg.__all__}
    functions = set()
    for name in sorted(names):
        ours, theirs = (operator.attrgetter(name)(library) for library in (xp, strict))
        if inspect.isfunction(theirs):
            functions.add(name)
            parameters = inspect.signature(theirs).parameters.values()
            named = {p.name: p for p in parameters if p.kind not in (0, p.VAR_POSITIONAL)}
            inspect.signature(ours).bind(*[p for p in parameters if p.kind == 0], **named)
            for key, own in inspect.signature(ours).parameters.items():
                if key in named and named[key].default != own.default:
                    assert type(named[key].default).__name__ in ("Undef", "type"), (name, key)
        elif isinstance(theirs, (float, str)) or theirs is None:
            assert repr(ours) == repr(theirs) or name == "__array_api_version__"
    # The reference has `imag` only for complex types.
    assert functions - CALLS.keys() == {"__array_namespace_info__", "imag"}
