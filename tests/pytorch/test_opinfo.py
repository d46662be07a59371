"""Every op agrees with the CPU on PyTorch's own samples, forward and backward."""

import json

import pytest
from support import EXHAUSTIVE, ROOT, require_module, run_python

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.skipif(not EXHAUSTIVE, reason="set TENSORLAB_TEST_EXHAUSTIVE")


def sweep(*options):
    require_module("torch"), require_module("expecttest")
    done = run_python("-m", "support.opinfo", *options, cwd=ROOT / "tests", timeout=3600)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr
    *ops, table = map(json.loads, done.stdout.splitlines())
    assert {op["name"]: op["failures"] for op in ops if op["failures"]} == {}
    return ops, table


def on_device(ops):
    return sum(op["on_device"] > 0 and not op["on_host"] for op in ops)


def test_two_samples_of_each_op_as_replays():
    ops, _ = sweep("--samples", 2, "--turns", 3)
    assert on_device(ops) >= 500


@exhaustive
def test_every_sample():
    ops, table = sweep()
    assert on_device(ops) >= 500
    assert table["table"] - len(table["not_reached"]) >= 285


@exhaustive
def test_other_dtypes():
    sweep("--samples", 2, "--dtypes", "int64,bool,bfloat16")
