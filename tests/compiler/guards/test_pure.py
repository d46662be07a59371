"""A call is replayed only if all that it ran is ours, is followed, or is listed as pure."""

import builtins
import importlib
import time
import warnings

import numpy as np
import pytest
from support import require_module

import tensorlab as tl

PRELUDE = """
import abc, array, bisect, cmath, collections, contextlib, copy, ctypes, dataclasses, datetime
import decimal, enum, fractions, functools, heapq, importlib, io, itertools, json, logging, math
import numbers, operator, os, random, re, statistics, string, struct, sys, threading, time, types
import typing, warnings, weakref
import ml_dtypes, numpy as np, tensorlab as tl
"""


def defined(setup, expression, **variables):
    """A compiled function of one line, and its globals."""
    variables["__name__"] = "__main__"
    exec(PRELUDE + setup, variables)
    exec(compile(f"def f(x):\n    return x * ({expression})", "<cell>", "exec"), variables)
    return tl.compile(variables["f"]), variables


def calls(function, count=5):
    return [function(tl.ones((1,))).item() for _ in range(count)]


# Each gives 2 while the list `v` is [2], and 3 once it is [3].
BOX = "@dataclasses.dataclass\nclass Box: v: list\nb = Box(v)\n"
PURE = {
    "builtins": ("", "round(max(sorted(map(abs, v)))) * isinstance(v, (list, io.FileIO))"),
    "text": ("", "int('{0.v[0]}'.format(b).translate(str.maketrans('', '')))"),
    "abc": ("", "v[0] * isinstance(v, collections.abc.Sequence)"),
    "array": ("", "array.array('i', v)[0]"),
    "bisect": ("", "bisect.bisect(range(1, 9), v[0])"),
    "cmath": ("", "cmath.sqrt(v[0] ** 2).real"),
    "collections": ("", "collections.Counter(v).most_common(1)[0][0]"),
    "contextlib": ("", "contextlib.ExitStack().enter_context(contextlib.nullcontext(v))[0]"),
    "copy": ("", "copy.copy(b).v[0] + 0 * copy.deepcopy(b).v[0]"),
    "dataclasses": ("", "dataclasses.replace(b).v[0] + 0 * len(repr(Box(1)))"),
    "enum": ("E = enum.IntEnum('E', 'a b c')", "E(v[0]).value"),
    "fractions": ("", "float(fractions.Fraction(2 * v[0], 2))"),
    "functools": ("get = functools.partial(functools.reduce, max)", "get(v)"),
    "heapq": ("", "heapq.nlargest(2, v * 3)[0]"),
    "itertools": ("", "next(itertools.chain(v))"),
    "json": ("", "json.loads(json.dumps(v))[0]"),
    "math": ("", "math.prod(v)"),
    "ml_dtypes": ("", "float(ml_dtypes.bfloat16(v[0]))"),
    "numbers": ("", "v[0] * isinstance(v[0], numbers.Real)"),
    "numpy": ("", "float(np.clip(np.linspace(0, np.maximum(v, 1)[0], 3), 0, 9).max())"),
    "a word": ("ids = {'now': v}", "np.array(list(ids.values())).item()"),
    "a letter": ("layers = [1, 'M']", "v[0] * layers.count('M')"),
    "numpy's settings": ("", "np.errstate(all='ignore')(np.sum)(v).item()"),
    "seeded generator": ("import numpy.random", "int(np.random.default_rng(0).choice(v))"),
    "operator": ("get, first = operator.attrgetter('v'), operator.itemgetter(0)", "first(get(b))"),
    "re": ("", "int(re.search(r'\\d', str(v)).group())"),
    "statistics": ("", "statistics.mean(v)"),
    "string": ("", "int(string.Template('$a').substitute(a=v[0]))"),
    "struct": ("", "struct.unpack('i', struct.pack('i', *v))[0]"),
    "types": ("n = types.SimpleNamespace(v=v)", "int(repr(n)[-3])"),
    "typing": ("T = typing.TypeVar('T')", "typing.cast(T, v)[0]"),
    "weakref": ("", "weakref.ref(b)().v[0]"),
    "a renamed getattr": ("take = getattr", "take(b, 'v')[0]"),
    "a quiet logger": ("log = logging.getLogger('quiet')", "log.debug('a') or v[0]"),
    "an impure import": (
        "def get(x):\n    import time\n    return time.time() if x.ndim == 9 else v[0]",
        "get(x)",
    ),
    "an impure branch": ("", "time.time() + os.getpid() if x.ndim == 9 else v[0]"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", PURE)
def test_pure_code_is_replayed_and_follows_what_it_is_given(case):
    setup, expression = PURE[case]
    function, variables = defined(f"v = [2]\n{BOX}{setup}", expression)
    assert calls(function) == [2] * 5 and function.captures <= 2
    variables["v"][0] = 3
    assert calls(function) == [3] * 5 and function.captures <= 3


IMPURE = {
    "function": ("", "os.getpid()", "getpid"),
    "partial": ("draw = functools.partial(random.random)", "draw()", "random numbers"),
    "map": ("", "next(map(os.cpu_count, ()), 1)", "cpu_count|posix"),
    "class": ("", "datetime.date(1, 1, 1).day", "datetime.date"),
    "subclass": ("class Mine(decimal.Decimal): pass", "float(Mine(1) / 3)", "Decimal"),
    "slot wrapper": ("step = itertools.count().__next__", "step()", "count whose state"),
    "iterator": ("lines = io.StringIO('a' * 9)", "len([*lines])", "StringIO whose state"),
    "ufunc": ("u = np.frompyfunc(random.getrandbits, 1, 1)", "u(3)", "getrandbits"),
    "ctypes": ("g = ctypes.pythonapi.Py_IsInitialized", "g()", "Py_IsInitialized"),
    "numpy's files": ("", "np.fromfile(path, 'u1').size", "fromfile"),
    "numpy's dates": ("", "np.datetime64('now').itemsize", "datetime64"),
    "now in an array": ("", "np.array('now', 'M8[s]').size", "clock"),
    "today, cast": ("", "np.array(['Today']).astype('datetime64[D]').size", "clock"),
    "a date's letter": ("", "np.asarray(b'NOW', '<M').size", "clock"),
    "a unit in a variable": ("u, w = 's', 'won'", "np.array(w[::-1], f'M8[{u}]').size", "clock"),
    "a date's dtype": ("d = np.dtype([('t', 'M8[s]')])", "np.array(('now',), d).size", "clock"),
    "a dtype's name": ("c = {'d': 'M8[s]'}", "np.full(1, 'now', c['d']).size", "clock"),
    "a dtype's class": ("", "np.array('now', np.dtypes.DateTime64DType).size", "DateTime64"),
    "an array of dates": ("a = np.zeros(1, 'M8[s]')", "np.full_like(a, 'now').size", "clock"),
    "a range of days": ("d = datetime.date(2020, 1, 1)", "np.arange(d, 'today').size", "clock"),
    "business days": ("", "int(np.busday_count('2020-01-01', 'today'))", "busday_count"),
    "numpy's errors": ("", "len(np.geterr())", "extobj"),
    "numpy's seed": ("import numpy.random", "np.random.seed(0) or 1", "seed|random"),
    "our files": ("", "tl.load(path)['a']", "reads or writes a file"),
    "our counters": ("", "x.device.stats().live_buffers", "backend's stats"),
    "import": ("", "importlib.import_module('math').pi", "module by its name"),
    "lock": ("lock = threading.RLock()", "lock.acquire()", "acquire"),
    "warning": ("", "warnings.warn('a', DeprecationWarning) or 1", "warn"),
    "frame": ("", "sys._getframe().f_lineno", "_getframe"),
    "cache's counts": ("g = functools.cache(abs)", "g.cache_info().hits", "cache_info"),
    "optimizer": ("", "len(tl.optim.SGD([tl.nn.Parameter(x)]).state)", "makes an optimizer"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("case", IMPURE)
def test_anything_else_runs_eagerly_and_names_the_line(case, tmp_path):
    setup, expression, message = IMPURE[case]
    tl.save({"a": np.ones(1, np.float32)}, path := str(tmp_path / "a.safetensors"))
    with pytest.warns(RuntimeWarning, match=f"runs eagerly.*({message}).*<cell>:2"):
        calls(defined(setup, expression, path=path)[0])


@pytest.mark.slow
def test_numpys_clock_goes_on_when_its_words_are_arguments():
    function = tl.compile(lambda x, *words: x * (np.array(*words).astype(int).item() % 10**6))
    with pytest.warns(RuntimeWarning, match="clock"):
        *_, first = [function(tl.ones(()), "now", "M8[s]").item() for _ in range(5)]
    time.sleep(1.1)
    assert function(tl.ones(()), "now", "M8[s]").item() != first


@pytest.mark.slow
def test_pytorch_is_not_known_to_be_pure():
    function, _ = defined("", "tl.tensor(torch.randn(1))", torch=require_module("torch"))
    with pytest.warns(RuntimeWarning, match="calls torch.randn"):
        assert len(set(calls(function))) == 5


def test_the_list_names_real_code_and_leaves_out_the_impure_builtins():
    from tensorlab.compiler.guards import pure

    for module in {name.partition(".")[0] for name in pure.PURE}:
        assert importlib.util.find_spec(module) or importlib.util.find_spec(f"_{module}")
    written_in_c = {
        name: value for name, value in vars(builtins).items() if type(value) is type(len)
    }
    refused = {name for name, value in written_in_c.items() if pure.effect_of(value)}
    assert refused == {"__import__", "breakpoint", "globals", "input", "open", "print"}


def test_numpys_settings_are_guarded():
    function, _ = defined("", "1 + (np.get_printoptions()['precision'] == 1)")
    assert calls(function) == [1] * 5
    with np.printoptions(precision=1):
        assert calls(function) == [2] * 5


def test_an_optimizer_that_is_made_inside_starts_afresh():
    def fit(target):
        w = tl.nn.Parameter(tl.zeros((1,)))
        optimizer = tl.optim.Adam([w], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            ((w - target) ** 2).sum().backward()
            optimizer.step()
        return w.detach()

    compiled, targets = tl.compile(fit), [tl.full((1,), n) for n in (1.0, 1.0, -1.0, 1.0)]
    with warnings.catch_warnings(action="ignore"):
        assert [compiled(x).item() for x in targets] == [fit(x).item() for x in targets]


def test_a_parameter_that_is_replaced_in_its_group_is_trained():
    a, b = tl.nn.Parameter([0.0]), tl.nn.Parameter([0.0])
    optimizer = tl.optim.SGD([a], lr=1.0)

    @tl.compile
    def step():
        a.grad = b.grad = None
        (a + b).sum().backward()
        optimizer.step()

    step(), step()
    optimizer.param_groups[0]["params"][0] = b
    step()
    assert (a.item(), b.item()) == (-2, -1)


def test_a_moment_that_is_replaced_is_used():
    w = tl.nn.Parameter([0.0])
    optimizer = tl.optim.SGD([w], lr=1.0, momentum=1.0)
    step = tl.compile(lambda: (optimizer.zero_grad(), w.sum().backward(), optimizer.step()))
    step(), step()
    old = optimizer.state[w]["momentum_buffer"]
    optimizer.state[w]["momentum_buffer"] = tl.full((1,), 10.0)
    step()
    assert (w.item(), old.item()) == (-14, 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [None, 8])
def test_a_cached_tensor_is_replayed_while_the_cache_gains_others(size):
    setup = f"@functools.lru_cache({size})\ndef ones(n): return tl.ones((n,))"
    function, variables = defined(setup, "ones(2).sum()")
    for n in range(3, 7):
        assert calls(function) == [2] * 5 and function.captures == 2
        variables["ones"](n)


@pytest.mark.filterwarnings("error")
def test_einops_is_replayed():
    einops = require_module("einops.array_api")
    function = tl.compile(
        lambda x: einops.reduce(einops.rearrange(x, "a b -> b a"), "b a -> b", "sum")
    )
    for rows in (2, 3, 2, 3):
        assert [function(tl.ones((rows, 1))).item() for _ in range(4)] == [rows] * 4
    assert function.captures <= 5  # for each shape, one fills einops's caches


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "expression", ["len(data) / len(rows)", "data[0].size", "data[n].size", "rows[n]['a']"]
)
def test_data_that_is_not_read_may_be_large_and_may_change(expression):
    setup = "data, rows, n = np.zeros((2**25, 1), 'f4'), [{'a': 1}] * 2**18, 1"
    function, variables = defined(setup, expression)
    for variables["data"][5] in range(3):
        variables["rows"][5] = None
        assert calls(function) == calls(variables["f"]) and function.captures == 1


def test_an_index_that_the_call_moves_counts_for_every_item():
    setup = """
rows, n = [1, 2], 0
def move(by):
    global n
    n += by
"""
    function, variables = defined(setup, "move(1) or (rows[n], move(-1))[0]")
    assert calls(function) == [2] * 5
    variables["rows"][1] = 3
    assert calls(function) == [3] * 5
