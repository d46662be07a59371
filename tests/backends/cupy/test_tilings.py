"""How many blocks of each tiled kernel a processor holds, on every kind of NVIDIA card."""

import itertools

import pytest
from support import EXHAUSTIVE, vendor_compilers

import tensorlab as tl
from tensorlab.backends.cupy import convolution
from tensorlab.backends.cupy.attention import ATTENTION_PATHS
from tensorlab.backends.cupy.features import features_of
from tensorlab.backends.gpu.planning.attention.library import LIBRARY_ATTENTION
from tensorlab.backends.gpu.plans import Dispatch, Plan
from tensorlab.backends.gpu.probes.attention import attention_request
from tensorlab.backends.gpu.probes.images import conv_examples
from tensorlab.core import expr
from tensorlab.core.layout import dense
from tensorlab.core.program import Program

# Of one processor, by the CUDA programming guide. The driver takes 1 KiB for each block.
SHARED_KIB = {80: 164, 86: 100, 89: 100, 90: 228, 100: 228, 120: 100}
REGISTERS = 65536
EVERY_OPTION = ("spans", "keep", "bias", "seeds", "dscores")
OPTIONS = ((), ("spans",), ("spans", "seeds"), ("keep", "seeds"), ("bias",), EVERY_OPTION)


def variants(features, paths, dtype, width, options, sharing=1):
    """The kernels of the forward pass, of the backward pass, and of decoding."""
    prefix, found = "dropout_" * ("seeds" in options), {}
    for op, queries in (("attention", 512), ("attention_backward", 512), ("attention", 1)):
        sizes = (4, queries, 512, 12, 12 // sharing, width)
        request = attention_request(prefix + op, dtype, sizes, *options)
        for path in paths:
            planner = next(planner for name, planner in path.planners if name == request.op)
            planner(plan := Plan(request, features.limits))
            found |= {step.variant: None for step in plan.steps if isinstance(step, Dispatch)}
    return [variant for variant in found if "attention" in variant.kernel]


def own_variants(capability, *form):
    found = variants(features_of(False, capability), ATTENTION_PATHS, *form)
    return [variant for variant in found if variant.file]


def resident(capability, variant, registers=255, static_bytes=0):
    """Blocks on a processor. A thread's registers come in eights."""
    by_memory = 1024 * SHARED_KIB[capability] // (variant.shared_bytes + static_bytes + 1024)
    return min(by_memory, REGISTERS // (-(-registers // 8) * 8 * variant.threads))


def least_resident(variant):
    return 1 if dict(variant.settings)["HEAD"] == 256 else 2


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_a_processor_holds_two_blocks_of_heads_to_128_and_one_of_256(capability):
    for width, options in itertools.product((64, 128, 256), OPTIONS):
        found = own_variants(capability, tl.bfloat16, width, options)
        assert len(found) >= 3
        for variant in found:
            assert resident(capability, variant) >= least_resident(variant), variant.settings


def forms_to_compile(capability):
    """Each card gets two heads, and between them they have every head with and without options."""
    if EXHAUSTIVE:
        return itertools.product((tl.bfloat16, tl.float16), (64, 128, 256), OPTIONS, (1, 3))
    return {
        80: [(tl.bfloat16, 256, ("spans",), 4), (tl.float16, 128, ("spans",), 3)],
        86: [(tl.float16, 64, (), 1), (tl.bfloat16, 256, EVERY_OPTION, 2)],
        89: [(tl.bfloat16, 128, ("spans",), 4), (tl.float16, 64, EVERY_OPTION, 1)],
        90: [(tl.bfloat16, 128, ("spans",), 4), (tl.float16, 64, ("spans",), 3)],
        100: [(tl.bfloat16, 64, ("spans", "seeds"), 1), (tl.bfloat16, 128, ("bias",), 1)],
        120: [(tl.bfloat16, 64, ("keep", "seeds"), 1), (tl.float16, 128, (), 2)],
    }[capability]


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_compiled_kernels_have_that_occupancy_and_spill_nothing(capability):
    dialect, misfits = features_of(False, capability).dialect, []
    for form in forms_to_compile(capability):
        for variant in own_variants(capability, *form):
            source = dialect.source(variant)
            used = vendor_compilers.cuda_usage(source.text, f"sm_{capability}")[source.name]
            blocks = resident(capability, variant, used["registers"], used["shared"])
            if used["spilled"] or used["stack"] or blocks < least_resident(variant):
                misfits.append(f"{source.name} {variant.settings}: {blocks} blocks, {used}")
    assert not misfits, "\n".join(misfits)


CONV_TILES = [(128, 128, 8), (128, 64, 8), (64, 128, 8), (64, 64, 8), (128, 64, 4), (64, 64, 4)]


def conv_variants(capability, tile, dtype, monkeypatch):
    """The kernel with a norm, a residual and a ReLU in its epilogue, and that of the weight."""
    monkeypatch.setattr(convolution, "_tile_for", lambda *_: convolution.Tile(*tile))
    forward, weights = conv_examples(dtype)
    sums, scale, shift, residual = map(expr.load, range(4), (dtype, tl.float32, tl.float32, dtype))
    program = Program("matmul", [expr.maximum(sums * scale + shift + residual, 0)], [dtype])
    inputs = (*forward.inputs, dense(tl.float32, (8,)), forward.outputs[0])
    forward = forward._replace(inputs=inputs, attrs=forward.attrs._replace(epilogue=program))
    for request, (_, planner) in zip(
        (forward, weights), convolution._path(dtype).planners, strict=True
    ):
        planner(plan := Plan(request, features_of(False, capability).limits))
        (variant,) = (step.variant for step in plan.steps if step.variant.file)
        yield variant


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_a_processor_holds_two_blocks_of_a_convolution(capability, monkeypatch):
    """Each card compiles one tile, unless the test is exhaustive."""
    dialect, number = features_of(False, capability).dialect, list(SHARED_KIB).index(capability)
    dtype = (tl.bfloat16, tl.float16)[number % 2]
    for tile in CONV_TILES:
        for variant in conv_variants(capability, tile, dtype, monkeypatch):
            assert resident(capability, variant) >= 2, tile
            if tile != CONV_TILES[number] and not EXHAUSTIVE:
                continue
            source = dialect.source(variant)
            used = vendor_compilers.cuda_usage(source.text, f"sm_{capability}")[source.name]
            blocks = resident(capability, variant, used["registers"], used["shared"])
            assert blocks >= 2 and not (used["spilled"] or used["stack"]), (source.name, tile, used)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "gfx942"])
def test_the_kernels_around_the_library_products_compile(architecture):
    is_hip = architecture.startswith("gfx")
    features = features_of(is_hip, 75)
    usage_of = vendor_compilers.hip_usage if is_hip else vendor_compilers.cuda_usage
    found = variants(features, [LIBRARY_ATTENTION], tl.float16, 64, EVERY_OPTION)
    sources = {source.name: source for source in map(features.dialect.source, found)}
    assert set(sources) == {"tl_attention_pack", "tl_attention_weights", "tl_attention_slopes"}
    for name, source in sources.items():
        used = usage_of(source.text, architecture)[name]
        assert not used["spilled"] and used["registers"] <= 128, (name, used)  # so two blocks fit
