import json
import statistics
from array import array

import pytest
from support import require_module
from support.train_support import run_cli

import tensorlab as tl
from tensorlab.benchmark import gpt_steps, runner, worker
from tensorlab.benchmark.kernels import KernelRow, kernel_rows
from tensorlab.benchmark.table import format_report
from tensorlab.benchmark.workload import Settings, all_workloads

SMALL = "layers=1,dim=16,heads=2,context=8,batch=2"


def bench(capsys, *arguments):
    code, out, err = run_cli(capsys, "bench", "--json", "--threads=1", *arguments)
    assert code == 0, (code, out, err)
    summary = json.loads(out)
    return summary, {r["name"]: r for job in summary["workloads"] for r in job["results"]}


def test_the_work_is_counted_as_documented():
    counts = {name: job.work(job.sizes) for name, job in all_workloads().items()}
    assert counts["matmul"].flops == 2 * 1024**3
    assert counts["train"] == (pytest.approx(42.7e9, rel=1e-3), 2048, 0)
    assert counts["attention"].flops == pytest.approx(34.4e9, rel=2e-3)
    assert counts["decode-llama"].bytes_read == 128 * 2 * 1_235_814_400  # Llama 3.2 1B's weights


def test_the_starting_weights_are_all_of_the_models():
    sizes = {"layers": 2, "dim": 8, "heads": 2, "context": 4, "vocabulary": 5}
    model = tl.models.GPT(tl.models.GPTConfig(vocab_size=5, context=4, layers=2, heads=2, dim=8))
    assert not any(model.load_state_dict(dict(gpt_steps.weights(sizes))))


def test_a_run_gives_medians_rates_and_the_share_of_the_limit(capsys):
    only = "--only=tensorlab", "--only=numpy"  # a repeated option adds to the list
    summary, results = bench(capsys, "matmul", "--set=m=33,n=65", "--set=k=17", *only, "--rounds=3")
    (job,) = summary["workloads"]
    assert summary["cpu"] and summary["threads"] == 1
    assert list(results) == ["tensorlab", "numpy"]
    for result in results.values():
        assert len(result["samples"]) == 3
        assert result["seconds"] == statistics.median(result["samples"])
        assert result["gflops"] == pytest.approx(2 * 33 * 65 * 17 / result["seconds"] / 1e9)
        assert result["share_of_fma_limit"] == result["gflops"] / job["fma_limit_gflops"]
    assert results["numpy"]["difference"] < 1e-5
    assert results["tensorlab"]["notes"]["launches"] == 1


FAULTY = """
import os
import numpy as np
from tensorlab.benchmark import worker
from tensorlab.benchmark.workload import Contender, Trial, Workload

def giving(value, megabytes=0):
    def run():
        print("noise")
        return [value + 0 * np.ones(megabytes << 17).size, float(os.environ["OMP_NUM_THREADS"])]
    return lambda settings: Trial(run, read=lambda result: result)

JOB = Workload(name="faulty", summary="faults", contenders=(
    Contender("tensorlab", giving(1.0, megabytes=40)),
    Contender("wrong", giving(1.01)),
    Contender("absent", giving(1.0), ("no_such_peer",)),
    Contender("raises", lambda settings: 1 / 0),
    Contender("dies", lambda settings: os._exit(3)),
))
if __name__ == "__main__":
    worker.all_workloads = lambda: {"faulty": JOB}
    worker.main()
"""


@pytest.mark.slow
def test_a_contender_that_is_wrong_absent_or_broken_is_reported_and_not_timed(monkeypatch):
    names = {"__name__": "faulty"}
    exec(FAULTY, names)
    monkeypatch.setattr(runner, "_WORKER", ["-c", FAULTY])
    job = names["JOB"]
    report = runner.run_workload(job, job.contenders, Settings("cpu", "", 1), rounds=1)
    assert [r.status for r in report.results] == ["ok", "disagrees", "skipped", "failed", "failed"]
    assert [len(r.samples) for r in report.results] == [1, 0, 0, 0, 0]
    assert not report.ok
    assert report.results[0].peak_bytes == pytest.approx(42 << 20, abs=5 << 20)
    text = format_report(report)
    for line in ("wrong disagrees: differs from tensorlab by 0.01", "ZeroDivision", "status 3"):
        assert line in text


def test_results_that_are_not_numbers_or_not_as_many_never_agree():
    assert runner.difference([[1, 2.2], [0]], [[1, 2], [0]]) == pytest.approx(0.1)
    assert runner.difference([[1, float("nan")]], [[1, 2]]) == float("inf")
    assert runner.difference([[1]], [[1, 1]]) == float("inf")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trian", "Did you mean 'train'"),
        ("train --only=torhc", "Did you mean 'torch'"),
        ("train --set=dims=4", "Did you mean 'dim'"),
        ("train --set=dim=0", "NAME=N"),
        ("train --kernels --backend=numpy", "compiled kernels of cpu"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, cause):
    assert cause in run_cli(capsys, "bench", *arguments.split())[0]


@pytest.mark.slow
def test_the_compiled_and_the_eager_step_are_timed(capsys):
    _, results = bench(capsys, "train", "--set", SMALL, "--only=tensorlab*", "--rounds=1")
    assert [result["status"] for result in results.values()] == ["ok"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode-llama", "attention-bf16-backward"])
def test_pytorch_does_the_same_work_in_bfloat16(name):
    require_module("torch")
    job = all_workloads()[name]
    small = {"layers": 2, "dim": 64, "heads": 4, "kv_heads": 2, "mlp_dim": 96, "vocabulary": 99}
    settings = Settings("cpu", "", 2, {**job.sizes, **small, "tokens": 9})
    with tl.use_backend("cpu"):
        trials = [x.setup(settings) for x in job.contenders if "compiled" not in x.name]
        ours, *theirs = (worker._thinned(trial.read(trial.run())) for trial in trials)
    assert max(runner.difference(values, ours) for values in theirs) < job.tolerance / 2


@pytest.mark.slow
def test_two_ranks_are_timed_beside_one(capsys):
    require_module("mpi4py")
    _, results = bench(capsys, "train-ranks", "--set", SMALL, "--rounds=1")
    assert [result["status"] for result in results.values()] == ["ok"] * 3
    assert results["tensorlab-2-ranks"]["notes"]["collective_bytes"] > 4 * 256 * 16


@pytest.mark.slow
def test_the_kernels_of_a_call_are_set_against_their_limits(capsys, tools):
    options = "matmul", "--set=m=33,n=65,k=17", "--only=tensorlab,numpy", "--kernels", "--rounds=1"
    summary, results = bench(capsys, *options)
    (row,), (job,) = results["tensorlab"]["kernels"], summary["workloads"]
    assert (row["name"], row["launches"], row["flops"]) == ("gemm 33x17 17x65", 1, 2 * 33 * 65 * 17)
    assert row["bytes"] == 4 * (33 * 17 + 17 * 65 + 33 * 65)
    assert job["read_limit_gbps"] and not results["numpy"]["kernels"]


def test_kernels_are_listed_by_their_loss():
    rows = [KernelRow("near", 1, 9e9, 0, 1.0), KernelRow("far", 3, 1e9, 1e9, 0.5)]
    result = runner.Result("tensorlab", 2, seconds=1.5, samples=[1.5], kernels=rows)
    text = format_report(runner.Report("job", "", "", {}, [result], 10, 5))
    assert [line.split() for line in text.splitlines()[-2:]] == [
        ["far", "3", "500", "ms", "33.3%", "read", "40%", "20.0%"],
        ["near", "1", "1.00", "s", "66.7%", "FMA", "90%", "6.7%"],
    ]


def test_a_survey_counts_a_slow_task_but_not_one_interruption(tools, monkeypatch):
    # Three tasks on two threads. The last is slow, and the first is held up in one round.
    logs = iter([[1, 1, 3], [90, 1, 3], [1, 1, 3]])

    def survey(is_on):
        seconds = [] if is_on else next(logs)
        return sum(seconds) + 0.5, array("q", [2, 3, *(10**9 * x for x in seconds)]).tobytes()

    x = tl.zeros(4, device=tools.backend.CpuBackend())
    monkeypatch.setattr(tools.native._kernels, "survey", survey)
    (row,) = kernel_rows(lambda: x + x, 3, surveys=True)
    assert (row.tasks, row.seconds, row.serial_seconds, row.span_seconds) == (3, 5.5, 0.5, 4)


@pytest.mark.parametrize("threads", [16, 64])
def test_each_large_kernel_of_a_step_has_a_task_for_most_threads(tools, threads):
    best = next(iter(tools.native.kernel_sets().values()))
    sizes = all_workloads()["train"].sizes | {"layers": 1}
    with tl.use_backend(tools.backend.CpuBackend(tools.native.Target(best, threads))):
        rows = kernel_rows(gpt_steps.tensorlab_step(sizes), 1, surveys=True)
    large = [row for row in rows if row.flops / row.launches > 1e8]
    assert len(large) > 10
    assert [row.name for row in large if row.tasks / row.launches < 0.9 * threads] == []
    assert all(0 < row.span_seconds < row.seconds for row in large)
