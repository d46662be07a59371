"""The extension as setup.py builds it for Windows and macOS. Windows's Python runs under Wine."""

import os
import runpy
import shutil
import struct
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import EXHAUSTIVE, ROOT, require, require_module

import tensorlab as tl

pytestmark = pytest.mark.slow
WINE = shutil.which("wine64", path=f"{os.environ['PATH']}{os.pathsep}/usr/lib/wine")


def cross_build(system, processor, include, prefix, library):
    """Build `library`, unoptimised: that takes a fraction of the time."""
    require_module("setuptools")
    require_module("ziglang")
    setup = runpy.run_path(str(ROOT / "setup.py"))
    compiler = setup["zig_compiler"](system, processor)
    compiling, linking = setup["system_flags"](system, include, prefix)
    compiling += ["-O0", "-fno-sanitize=undefined", "-Wall", "-Werror"]
    sources = [path for unit in setup["UNITS"] for path in (ROOT / setup["SOURCES"]).glob(unit)]
    objects = setup["compile_all"](compiler, compiling, sources, library.parent)
    setup["link"](compiler, linking, objects, library)


@pytest.mark.parametrize(("processor", "code"), [("x86_64", 0x01000007), ("arm64", 0x0100000C)])
def test_the_extension_links_for_macos(tmp_path, processor, code):
    if processor == "x86_64" and not EXHAUSTIVE:  # the Windows build compiles the same kernels
        pytest.skip("set TENSORLAB_TEST_EXHAUSTIVE")
    library = tmp_path / "_kernels.abi3.so"
    cross_build("darwin", processor, sysconfig.get_path("include"), None, library)
    assert struct.unpack_from("<2I", library.read_bytes()) == (0xFEEDFACF, code)
    # Python's functions are found when it loads, so the linker lets any missing name through.
    lister = shutil.which("llvm-nm")
    require(lister, "llvm-nm is not installed")
    names = subprocess.check_output([lister, "-m", library], text=True).splitlines()
    left_open = [line for line in names if "(undefined)" in line and "libSystem" not in line]
    assert left_open
    assert [line for line in left_open if "_Py" not in line] == []
    assert any(line.endswith(") external _PyInit__kernels") for line in names)


ON_WINDOWS = """
import json, subprocess, sys, threading, time
import tensorlab as tl
from tensorlab.backends.cpu import backend, native
from tensorlab.testing import conformance
from tensorlab.training.folder import RunFolder

assert sys.platform == "win32"
sets = native.kernel_sets()
print(*sets)
# This build is slow, and the sets share their source: the first runs a case of each op, and the
# others only show that they can be called.
cases = list({case.op: case for case in reversed(conformance.select(small=True))}.values())
for isa in sets.values():
    device = backend.CpuBackend(native.Target(isa, threads=3))
    for case in cases:
        result = case.check(device, 0)
        assert result.ok, result
    cases = [case for case in cases if case.op in ("add", "softmax", "matmul")]

# Threads that compete for the pool and then end, with its workers now awake and now asleep.
x, sums = tl.ones((200, 200)), []
def multiply():
    for pause in (0, 0, 0.02) * 3:
        time.sleep(pause)
        sums.append((x @ x).sum().item())
threads = [threading.Thread(target=multiply) for _ in range(3)]
for thread in threads: thread.start()
for thread in threads: thread.join()
assert sums == [200**3] * 27, sums

def train(*options):
    command = [sys.executable, "-c", "from tensorlab.cli.main import main; main()", "train"]
    command += ["--layers", "1", "--dim", "16", "--context", "16", "--out", "run", "--json"]
    return json.loads(subprocess.check_output([*command, *options]))
first = train("--steps", "10")
assert first["final_loss"] < first["first_loss"], first
train("--steps", "12", "--resume")

held = RunFolder("run", 12, resumed=True)
try:
    RunFolder("run", 12, resumed=True)
    sys.exit("two runs write to one folder")
except tl.InvalidValueError as error:
    assert "another run" in str(error)
"""


def test_the_windows_build_conforms_and_trains_under_wine(tools, tmp_path):
    require(WINE, "wine64 is not installed")
    windows = os.environ.get("TENSORLAB_TEST_WINDOWS_PYTHON")
    require(windows, "TENSORLAB_TEST_WINDOWS_PYTHON is not set; see .ci/setup/systems.sh")
    package = tmp_path / "tensorlab"
    shutil.copytree(Path(tl.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    cross_build("win32", "amd64", Path(windows, "include"), windows, tmp_path / "_kernels.pyd")
    shutil.move(tmp_path / "_kernels.pyd", package / "backends/cpu")
    (tmp_path / "program.py").write_text(ON_WINDOWS)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all", "TENSORLAB_NUM_THREADS": "3"}
    env["WINEDLLOVERRIDES"] = "ucrtbase=n,b"  # Microsoft's C library, which comes with that Python
    done = subprocess.run(
        [WINE, Path(windows, "python.exe"), "program.py"],
        cwd=tmp_path,
        env=env,
        input="",
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [x for x in tools.native.kernel_sets() if x != "amx"]  # Linux's
