"""A driver's own planners, the calls that a kernel lists, and the settings of dialects."""

from types import SimpleNamespace
from unittest import mock

import pytest
from support import gpu_tour, open_backend, vendor_compilers
from support.cupy_stand_in import Machine, open_on, package
from support.dry_driver import DryDriver

import tensorlab as tl
from tensorlab.backends.gpu.backend import GpuBackend
from tensorlab.backends.gpu.dialects import CUDA, HIP, OPENCL
from tensorlab.backends.gpu.driver import Limits
from tensorlab.backends.gpu.planning.vendor import VENDOR_PRODUCTS
from tensorlab.backends.gpu.plans import Dispatch, VendorProduct
from tensorlab.backends.webgpu.wgsl.dialect import WGSL, _library


@pytest.fixture(autouse=True)
def _own_kernel_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORLAB_CACHE_DIR", str(tmp_path / "cache"))


def planned(work, driver=None):
    """The kernels that `work` makes a backend plan, with None for each refusal."""
    backend, kernels = GpuBackend("dry", driver or DryDriver()), []
    plan = backend.plan
    backend._holds = lambda path, plan: True  # the driver computes nothing to compare
    backend.plan = lambda request: kernels.append(plan(request)) or kernels[-1]
    with tl.use_backend(backend):
        work()
    return kernels


def softmax():
    return tl.softmax(tl.ones((2, 3)))


@pytest.fixture
def own(tmp_path):
    """Makes a row of `Driver.planners` whose softmax stores its group's size."""
    (tmp_path / "size.cu").write_text("#define SIZE ((f32)THREADS)")

    def row(value="SIZE", setup="", **options):
        file = tmp_path / f"own{len(list(tmp_path.iterdir()))}.cu"
        body = f"KERNEL {{ {setup} if (THREAD < count) STORE(y, THREAD, {value}); }}"
        file.write_text(f'#include "size.cu"\n#include "tiles.cl"\n{body}')

        def planner(plan):
            sizes = {"count": plan.request.outputs[0].size}
            plan.add("own", 1, {}, {"y": plan.output(0)}, sizes, file=file, **options)

        return "softmax", planner

    return row


def test_a_drivers_own_kernel_runs_with_its_own_threads(own):
    open_backend("opencl")
    with tl.use_backend(tl.create_backend("opencl", strict=True)) as backend:
        backend._driver.planners = [("softmax", lambda plan: None), own(threads=64)]
        assert softmax().tolist() == [[64] * 3] * 2


@pytest.mark.parametrize("flaw", [{"threads": 512}, {"shared_bytes": 4}, {"settings": {"WAYS": 2}}])
def test_a_kernel_that_does_not_suit_falls_to_the_next_planner(own, flaw):
    for rest, wanted in ([], ("tl_softmax", 256)), ([own(threads=32)], ("tl_own", 32)):
        driver = DryDriver()
        driver.planners = [own(**flaw), *rest]
        planned(softmax, driver)
        assert (driver.launched[-1], driver.sources[-1].threads) == wanted


@pytest.mark.parametrize(("static", "granted"), [(0, True), (40_000, False)])
def test_cupy_launches_with_the_threads_and_shared_bytes(own, monkeypatch, static, granted):
    machine = Machine(capability=(8, 6), static_shared_bytes=static)
    launch = mock.create_autospec(package.Function.__call__, side_effect=package.Function.__call__)
    with tl.use_backend(open_on(machine)) as backend:
        machine.dry = True
        monkeypatch.setattr(package.Function, "__call__", launch)
        backend._driver.planners = [own(threads=512, shared_bytes=70_000)]
        softmax()
    _, _, threads, _, shared_bytes, _ = launch.call_args.args
    assert (threads, shared_bytes) == (((512,), 70_000) if granted else ((256,), 0))
    assert machine.calls["funcSetAttribute"] == granted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "usage_of", "architecture"),
    [(CUDA, vendor_compilers.cuda_usage, "sm_80"), (HIP, vendor_compilers.hip_usage, "gfx1100")],
)
def test_dynamic_shared_memory_compiles(own, dialect, usage_of, architecture):
    driver = DryDriver()
    driver.dialect, driver.limits = dialect, Limits(shared_bytes=1024)
    setup = "DYNAMIC_SHARED(f32, space); space[THREAD] = THREAD; BARRIER;"
    driver.planners = [own("space[THREAD ^ 1]", setup, shared_bytes=1024)]
    planned(softmax, driver)
    assert list(usage_of(driver.sources[-1].text, architecture)) == ["tl_own"]


def large_linear():
    x = tl.ones((1024, 1024))
    tl.linear(x, x, x[0])


def test_a_kernel_lists_its_calls_in_order():
    driver = DryDriver()
    driver.planners, driver.vendor_gemm = VENDOR_PRODUCTS, lambda *_: lambda *_: None
    kernel = planned(large_linear, driver)[-1]
    product, epilogue = (call.step for call in kernel.calls)
    assert (type(product), type(epilogue)) == (VendorProduct, Dispatch)
    assert product.product[1:4] == (1024, 1024, 1024) and product.out in epilogue.places
    assert (kernel.launches, kernel.vendor_gemms, kernel.checks_indices) == (2, 1, False)
    launch = SimpleNamespace(buffers=[SimpleNamespace(block=x) for x in "abcde"], offsets=range(5))
    assert kernel.calls[0].arguments(launch) == ["a", 0, "b", 1, "e", 4]


def test_a_product_that_the_library_declines_takes_the_shared_kernel():
    driver = DryDriver()
    driver.planners = VENDOR_PRODUCTS
    assert [call.step.variant.kernel for call in planned(large_linear, driver)[-1].calls] == [
        "gemm"
    ]


def test_a_kernel_says_that_it_checks_indices():
    assert planned(lambda: tl.ones((4, 2))[tl.zeros(3, dtype=tl.int32)])[-1].checks_indices


@pytest.mark.parametrize("dialect", [OPENCL, WGSL], ids=["c", "wgsl"])
def test_a_dialect_takes_every_planned_setting_and_no_other(dialect):
    driver = DryDriver()
    driver.limits = Limits(local_bytes=16 * 1024, argument_bytes=16 * 1024, buffers=16)
    with gpu_tour.low_thresholds():
        kernels = planned(lambda: [visit() for visit in gpu_tour.STOPS.values()], driver)
    # A loss's totals take another fused op. Only cpu has `max_pool_of_planes` and `statistic`.
    assert kernels.count(None) <= 3
    variants = {call.step.variant for kernel in filter(None, kernels) for call in kernel.calls}
    names = {variant.kernel for variant in variants} - {"custom"}
    if dialect is WGSL:  # it may lack a kernel, but has none that the planners do not ask for
        written = {name[3:] for name in _library() if name.startswith("tl_")}
        assert written - names == {"mend"}  # the backend launches that one itself
        names &= written
    for variant in variants:
        if variant.kernel in names:
            assert dialect.source(variant), (variant.kernel, variant.settings)
            more = (*variant.settings, ("STAGES", 2))
            assert dialect.source(variant._replace(settings=more)) is None


def test_wgsl_refuses_a_product_of_several_tiles_for_a_group():
    variant = planned(lambda: tl.ones((2048, 64)) @ tl.ones((64, 2048)))[-1].calls[0].step.variant
    settings = dict(variant.settings)
    assert settings["SPAN"] == 2 and WGSL.source(variant) is None
    assert WGSL.source(variant._replace(settings=tuple((settings | {"SPAN": 1}).items())))
