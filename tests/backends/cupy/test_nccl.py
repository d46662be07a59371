"""Collectives on the stand-in's NCCL, between real ranks. The checks are in nccl_rank.py."""

import os
import re
import subprocess
import sys

import pytest
from support import EXHAUSTIVE, ROOT, require
from support.cupy_stand_in import HAS_COMPILER, hip_libraries, nccl
from support.ranks import launch
from support.vendor_compilers import tool_folder

pytestmark = pytest.mark.slow


def run(folder, device, *checks, ranks=2, site="", **env):
    require(HAS_COMPILER, "the stand-in for CuPy needs g++ on Linux")
    path = [str(ROOT / "tests"), str(site), os.environ.get("PYTHONPATH")]
    env |= {"PYTHONPATH": os.pathsep.join(filter(None, path)), "TMPDIR": str(folder)}
    command = [sys.executable, "-P", ROOT / "tests/support/cupy_programs/nccl_rank.py", device]
    return launch(*[[*command, *checks]] * ranks, env=os.environ | env)


def check(folder, device, *checks, **options):
    done = run(folder, device, *checks, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert tuple(re.findall(r"passed (\w+)", done.stdout)) == checks


def test_two_ranks_follow_the_cpu_and_survive_what_nccl_does_wrong(tmp_path):
    faults = "gives_way", "not_tried", "broken_links", "differing"
    check(tmp_path, "cuda", "losses", "overlap", "missing_events", *faults)


@pytest.mark.skipif(not EXHAUSTIVE, reason="builds many kernels")
def test_three_ranks_train_a_transformer(tmp_path):
    check(tmp_path, "cuda", "losses", "models", ranks=3)


def test_two_ranks_run_through_the_rocm_build_of_cupy(tmp_path):
    site = tool_folder("TENSORLAB_TEST_CUPY_ROCM")
    hip_libraries.build(site, tmp_path)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "CUPY_CACHE_DIR": str(tmp_path)}
    check(tmp_path, "rocm", "losses", site=site, **env)


def test_a_rank_that_dies_ends_the_job(tmp_path):
    done = run(tmp_path, "cuda", "dies")
    assert done.returncode != 0 and "passed" not in done.stdout
    assert "Killed" in done.stdout + done.stderr


def test_the_stand_in_matches_the_header():
    require(HAS_COMPILER, "reading nccl.h needs g++")
    site = tool_folder("TENSORLAB_TEST_CUPY_CUDA")
    constants = {
        "NCCL_UNIQUE_ID_BYTES": nccl.ID_BYTES,
        "ncclSystemError": nccl.SYSTEM_ERROR,
        "ncclInvalidArgument": nccl.INVALID_ARGUMENT,
        "ncclInvalidUsage": nccl.INVALID_USAGE,
        "ncclRemoteError": nccl.REMOTE_ERROR,
    }
    for name, value in vars(nccl.Nccl).items():
        if name.startswith("NCCL_"):
            constants["nccl" + name.removeprefix("NCCL_").capitalize()] = value
    claims = [f"{name} == {value}" for name, value in constants.items()]
    header = (site / "nccl/include/nccl.h").read_text()
    for method, letters in hip_libraries.COLLECTIVES.items():
        function = f"nccl{method[0].upper()}{method[1:]}"
        sizes = ", ".join("8" if letter == "q" else "4" for letter in letters)
        claims.append(f"std::is_same_v<decltype(sizes_of({function})), Sizes<{sizes}>>")
        theirs = re.findall(r"(\w+)[,)]", re.search(rf" {function}\([^;]*;", header)[0])
        ours = getattr(nccl.NcclCommunicator, method).c_types
        # CuPy passes the communicator as `self`, and shortens some names.
        pairs = zip(ours, [x for x in theirs if x != "comm"], strict=True)
        assert all(mine in other for mine, other in pairs), function
    text = """#include <nccl.h>
    #include <type_traits>
    template <int... sizes> struct Sizes {};
    template <class... T> Sizes<sizeof(T)...> sizes_of(ncclResult_t (*)(T...));
    """ + "".join(f'static_assert(({claim}), "{claim}");\n' for claim in claims)
    folders = site / "nccl/include", *site.glob("cublas-headers/targets/*/include")
    command = ["g++", "-std=c++17", "-fsyntax-only", *(f"-I{x}" for x in folders), "-xc++", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
