"""The vendors' own compilers take every kernel, and fit it in registers.

Each architecture but sm_86 and sm_89 gets every kernel in each of its tile sizes, and a twelfth of
the variants that between them use every type, setting and function. TENSORLAB_TEST_EXHAUSTIVE=1
gives every architecture all variants, which takes many minutes.
"""

import functools
import itertools
import re
from importlib import resources

import pytest
from support import EXHAUSTIVE, require, vendor_compilers
from support.cupy_stand_in import HAS_COMPILER, kernels
from support.cupy_stand_in.table import all_texts

import tensorlab as tl
from tensorlab.backends.cupy.attention import ATTENTION_PATHS
from tensorlab.backends.cupy.convolution import CONVOLUTION_PATHS
from tensorlab.backends.cupy.features import features_of
from tensorlab.backends.cupy.matvec import MATVEC_PATHS
from tensorlab.backends.gpu.plans import Dispatch, Plan
from tensorlab.backends.gpu.probes.products import quantized_request
from tensorlab.core.layout import dense
from tensorlab.runtime.contract.decoding import Projections
from tensorlab.runtime.contract.kernels import Request
from tensorlab.runtime.contract.quantized import SCHEMES, Quantized

pytestmark = pytest.mark.slow

CAPABILITIES = (80, 86, 89, 90)  # that have the tensor-core kernels
NEWEST = (100, 120)
ARCHITECTURES = {
    False: ("sm_75", *(f"sm_{capability}" for capability in CAPABILITIES)),
    True: ("gfx90a", "gfx942", "gfx1100"),
}


@functools.cache
def name_of(text):
    return kernels.entry_name(text)[1]


def first_with_each(texts, traits):
    """The texts that have a trait which no earlier text of their kernel has."""
    seen, chosen = set(), []
    for text in texts:
        own = {(name_of(text), trait) for trait in traits(text)}
        if not own <= seen:
            seen |= own
            chosen.append(text)
    return chosen


def tile_size(text):
    return re.findall(r"#define SPAN \d", text) or [""]


@functools.cache
def words(text):
    """The types, settings and functions that a text uses."""
    settings = re.findall(r"^#define [A-Z_]+ \w+$|^typedef \w+ idx", text, re.MULTILINE)
    types = re.findall(r"^#define \w+_(?:stored|widen) (.*)", text, re.MULTILINE)
    program = text.partition("#define PROGRAM")[2].partition("} while (0)")[0]
    return [*settings, *types, *re.findall(r"(\w+)\(", program)]


def share(texts, number):
    if EXHAUSTIVE:
        return texts
    everywhere = first_with_each(texts, tile_size)
    others = [text for text in first_with_each(texts, words) if text not in everywhere]
    return everywhere + sorted(others, key=name_of)[number::12]


@pytest.mark.parametrize("hip", [False, True], ids=["nvrtc", "hiprtc"])
def test_every_kernel_compiles_without_spills(hip):
    require(HAS_COMPILER, "the stand-in for CuPy needs g++ on Linux")
    (vendor_compilers.hiprtc if hip else vendor_compilers.nvrtc)()
    usage_of = vendor_compilers.hip_usage if hip else vendor_compilers.cuda_usage
    texts = [text for text in all_texts(hip) if not name_of(text).startswith("tl_mma_")]
    files = (resources.files("tensorlab.backends.gpu") / "c").iterdir()
    written = {f"tl_{f.name.partition('.')[0]}" for f in files if "\nKERNEL {" in f.read_text()}
    assert written <= set(map(name_of, texts)), "no conformance case reaches one of the kernels"

    spills = []
    for number, architecture in enumerate(ARCHITECTURES[hip], 5 * hip):
        if architecture in ("sm_86", "sm_89") and not EXHAUSTIVE:
            continue  # a thread has the same registers as on sm_80
        chosen = share(texts, number)
        assert list(usage_of(chosen[0], architecture)) == [name_of(chosen[0])]  # as it is, alone
        usage = usage_of(kernels.join(chosen), architecture)
        print(f"{architecture}: {len(usage)} of {len(texts)} variants")
        for position, text in enumerate(chosen):
            if (used := usage[f"entry_{position}"])["spilled"]:
                kind = re.findall(r"#define (?:SPAN|(?:q|a|x)_widen) .*|typedef \w+ idx", text)
                spills.append(f"{architecture} {name_of(text)} {kind}: {used}")
    assert not spills, "\n".join(spills)


def own_sources(features, requests):
    """The kernels in files of their own that fast paths give these requests."""
    sources = {}
    for request, path in itertools.product(requests, features.fast_paths):
        for planner in (planner for op, planner in path.planners if op == request.op):
            planner(plan := Plan(request, features.limits))
            variants = [step.variant for step in plan.steps if isinstance(step, Dispatch)]
            sources |= {features.dialect.source(x): None for x in variants if x.file}
    return list(sources)


def with_projections(products):
    """Each product, and then the first one's weight as two gated layers."""
    products = list(products)
    x, weight, scales = (*products[0].inputs, None)[:3]
    layer = (weight, scales, None) if scales else (dense(x.dtype, weight.shape[::-1]), None, None)
    attrs = Projections((products[0].attrs,) * 2, gated=True)
    return [*products, Request("projections", (x, *layer * 2), products[0].outputs, attrs)]


def tensor_core_requests(capability):
    """Each capability gets a third. test_tilings.py compiles attention's."""
    products = [x for path in MATVEC_PATHS for x in with_projections(path.examples())]
    for scheme, dtype in itertools.product(("q4_k", "q6_k", "nf4"), (tl.float32, tl.float16)):
        sizes = Quantized(scheme, SCHEMES[scheme].block, 32, 256)
        products += with_projections([quantized_request(sizes, 5, dtype, dtype)])
    if EXHAUSTIVE:
        return products
    turn = (*CAPABILITIES, *NEWEST).index(capability)
    return products[turn % 3 :: 3]


@pytest.mark.parametrize("capability", [*CAPABILITIES, *NEWEST])
def test_tensor_core_kernels_fit_registers_and_shared_memory(capability):
    features = features_of(False, capability)
    sources = own_sources(features, tensor_core_requests(capability))
    files = (resources.files("tensorlab.backends.cupy") / "kernels").iterdir()
    written = {f"tl_mma_{f.name.partition('.')[0]}" for f in files if "\nKERNEL {" in f.read_text()}
    tiled = {x for x in written if "attention" in x or "conv" in x}  # see test_tilings.py
    assert written - tiled == {source.name for source in sources}
    misfits = []
    for source in sources:
        used = vendor_compilers.cuda_usage(source.text, f"sm_{capability}")[source.name]
        used["shared"] += source.shared_bytes
        if used["spilled"] or used["stack"] or used["shared"] > features.limits.shared_bytes:
            settings = re.findall(r"^#define ([A-Z]+ \d+)$", source.text, re.MULTILINE)
            misfits.append(f"{source.name} {settings}: {used}")
    assert not misfits, "\n".join(misfits)


def test_older_cards_and_amd_get_none_of_them():
    requests = [*tensor_core_requests(90), *ATTENTION_PATHS[0].examples()]
    requests += CONVOLUTION_PATHS[0].examples()
    for features in (features_of(False, 75), features_of(True, 90), features_of(False, 90, False)):
        assert not own_sources(features, requests)


GREEDY = """extern "C" __global__ void __launch_bounds__(1024) greedy(volatile float* x) {
    float kept[300];
    _Pragma("unroll") for (int i = 0; i < 300; i++) kept[i] = x[threadIdx.x];
    _Pragma("unroll") for (int i = 0; i < 300; i++) x[threadIdx.x] = kept[i];
}"""


@pytest.mark.parametrize(
    ("usage_of", "architecture"),
    [(vendor_compilers.cuda_usage, "sm_80"), (vendor_compilers.hip_usage, "gfx1100")],
)
def test_a_planted_spill_and_a_planted_error_are_seen(usage_of, architecture):
    assert usage_of(GREEDY, architecture)["greedy"]["spilled"] > 0
    with pytest.raises(vendor_compilers.CompileError, match="missing"):
        usage_of(GREEDY.replace("= kept", "= missing"), architecture)
