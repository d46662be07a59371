import json
import signal
import subprocess
import sys
import time

import pytest
from support import run_python
from support.train_support import (
    TINY,
    losses,
    metrics,
    prose,
    run_cli,
    saved_bits,
    train_json,
    write_prose,
)

import tensorlab as tl
from tensorlab.training import byte_model as training_bytes
from tensorlab.training import loop as training
from tensorlab.training.folder import RunFolder, read_run
from tensorlab.training.text_data import Text


@pytest.fixture
def run(tmp_path):
    """The options of a tiny run with dropout."""
    return [*TINY, f"--data={write_prose(tmp_path / 'text.txt')}", "--dropout=0.1"]


def assert_like_an_unbroken_run(capsys, run, folder, steps):
    unbroken = folder.with_name("unbroken")
    train_json(capsys, *run, f"--steps={steps}", "--out", unbroken)
    assert saved_bits(folder) == saved_bits(unbroken)
    assert losses(folder) == losses(unbroken)


def test_resuming_in_a_new_process_gives_the_same_bits(capsys, run, tmp_path):
    first = train_json(capsys, *run, "--steps=10", "--out", tmp_path / "run")
    resume = ["train", "--out", tmp_path / "run", "--resume", "--steps=20", "--json"]
    done = run_python("-m", "tensorlab", *resume)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["first_loss"] == first["first_loss"]
    assert_like_an_unbroken_run(capsys, run, tmp_path / "run", 20)


def test_resuming_a_finished_run_reports_it_and_changes_nothing(capsys, run, tmp_path):
    first = train_json(capsys, *run, "--steps=3", "--out", tmp_path)
    before = saved_bits(tmp_path), metrics(tmp_path)
    again = train_json(capsys, "--out", tmp_path, "--resume")
    for name in ("steps", "final_loss", "held_out_loss"):
        assert again[name] == first[name]
    assert (saved_bits(tmp_path), metrics(tmp_path)) == before


def test_a_run_is_not_overwritten_or_resumed_as_another(capsys, run, tmp_path):
    out = ["--out", tmp_path / "run"]
    train_json(capsys, *run, "--steps=2", *out)
    before = saved_bits(tmp_path / "run"), metrics(tmp_path / "run")
    other = write_prose(tmp_path / "other.txt", seed=1)
    for arguments, cause in [
        ([], "holds a run already; add --resume"),
        (["--resume", "--heads=4"], "trained with --heads 2, not 4"),
        (["--resume", "--data", other], "another text"),
    ]:
        assert cause in run_cli(capsys, "train", *run, *out, "--steps=4", *arguments)[0]
    writer = RunFolder(tmp_path / "run", 2, resumed=True)
    assert "another run is writing" in run_cli(capsys, "train", *out, "--resume")[0]
    writer.close()
    assert (saved_bits(tmp_path / "run"), metrics(tmp_path / "run")) == before

    (tmp_path / "text.txt").unlink()  # the same text, moved to Windows, and a lower rate
    other.write_bytes(prose().replace("\n", "\r\n").encode("utf-16"))
    train_json(capsys, *out, "--resume", "--steps=3", "--data", other, "--lr=0.0004")
    assert metrics(tmp_path / "run")[-1]["lr"] == pytest.approx(0.0004 * 3 / 40)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_a_signal_saves_and_exits_cleanly(capsys, run, tmp_path, number):
    folder = tmp_path / "run"
    command = [sys.executable, "-m", "tensorlab", "train", *run, "--steps=9999999", "--out", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as p:
        try:
            next(line for line in p.stdout if line.startswith("step"))
            p.send_signal(number)
            out, err = p.communicate(timeout=300)
        finally:
            p.kill()
    step = read_run(folder).extra["step"]
    assert (p.returncode, err) == (0, "")
    assert f"stopped by {number.name} at step {step} " in out
    assert len(metrics(folder)) == step
    assert (
        train_json(capsys, "--out", folder, "--resume", f"--steps={step + 1}")["steps"] == step + 1
    )


def test_a_second_ctrl_c_stops_at_once(monkeypatch):
    usual = signal.getsignal(signal.SIGINT)
    with training._catching_signals() as caught:
        signal.raise_signal(signal.SIGINT)
        later = time.monotonic() + 2
        monkeypatch.setattr(time, "monotonic", lambda: later)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert caught == ["SIGINT"]
    assert signal.getsignal(signal.SIGINT) is usual


# Each victim is a fork of one process, which spares 50 start-ups.
KILLER = """
import contextlib, os, random, signal, sys, time
from tensorlab.cli.main import app
from tensorlab.training.folder import read_run

folder = sys.argv[sys.argv.index("--out") + 1]
log = os.path.join(folder, "metrics.jsonl")
with contextlib.redirect_stdout(None):
    app([*sys.argv[1:], "--steps=2"], standalone_mode=False)  # imports and plans, once for all
random.seed(0)
for _ in range(50):
    size = os.path.getsize(log)
    victim = os.fork()
    if victim == 0:
        app(sys.argv[1:])
    while os.path.getsize(log) <= size:
        assert os.waitpid(victim, os.WNOHANG) == (0, 0)
        time.sleep(0.002)
    time.sleep(random.uniform(0, 0.01))
    os.kill(victim, signal.SIGKILL)
    assert os.waitpid(victim, 0)[1] == signal.SIGKILL
    print(read_run(folder).extra["step"], flush=True)
"""


@pytest.mark.slow
def test_fifty_kills_lose_no_checkpoint_and_change_no_bit(capsys, run, tmp_path):
    folder = tmp_path / "run"
    train_json(capsys, *run, "--steps=1", "--out", folder)
    resume = ["--out", folder, "--resume", "--sample=0"]
    done = run_python("-c", KILLER, "train", *resume, "--steps=800", "--save-every=1", "--json")
    assert done.returncode == 0, done.stderr
    steps = list(map(int, done.stdout.split()))
    assert len(steps) == 50 and steps == sorted(steps) and steps[-1] > 2
    train_json(capsys, *resume, f"--steps={steps[-1] + 1}")
    assert {path.name for path in folder.iterdir()} == {"checkpoint.safetensors", "metrics.jsonl"}
    assert_like_an_unbroken_run(capsys, run, folder, steps[-1] + 1)


def test_a_write_that_runs_out_of_room_keeps_the_last_checkpoint(capsys, run, tmp_path):
    folder = tmp_path / "run"
    train_json(capsys, *run, "--steps=2", "--out", folder)
    limited = (
        "import resource; from tensorlab.cli.main import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)); main()"
    )
    done = run_python("-B", "-c", limited, "train", "--out", folder, "--resume", "--steps=4")
    assert done.returncode == 1
    assert done.stderr.endswith("checkpoint.safetensors: File too large\n")
    assert done.stderr.count("\n") == 1
    assert read_run(folder).extra["step"] == 2
    with open(folder / "metrics.jsonl", "a") as file:
        file.write('{"step": 5, "lo')
    train_json(capsys, "--out", folder, "--resume", "--steps=6", "--sample=0")
    assert_like_an_unbroken_run(capsys, run, folder, 6)


@pytest.mark.parametrize(
    "theirs", ['{"step": 1, "accuracy": 0.9}\n{"step": 2, "accuracy": 1}\n', '{"step": 7}', "notes"]
)
def test_metrics_that_another_program_wrote_are_kept(capsys, run, tmp_path, theirs):
    path = tmp_path / "out" / "metrics.jsonl"
    path.parent.mkdir()
    path.write_text(theirs)
    message, *_ = run_cli(capsys, "train", *run, "--steps=1", "--out", path.parent)
    assert path.read_text() == theirs and "did not write" in message

    path.unlink()
    train_json(capsys, *run, "--steps=1", "--out", path.parent)
    path.write_text(before := path.read_text() + theirs)
    train_json(capsys, "--resume", "--steps=2", "--sample=0", "--out", path.parent)
    assert path.read_text().startswith(before.rstrip() + '\n{"step": 2, "lr"')


def test_a_run_that_died_before_its_first_checkpoint_starts_again(capsys, run, tmp_path):
    train_json(capsys, *run, "--steps=3", "--out", tmp_path)
    (tmp_path / "checkpoint.safetensors").unlink()
    train_json(capsys, *run, "--steps=2", "--out", tmp_path)
    assert [record["step"] for record in metrics(tmp_path)] == [1, 2]


def test_a_float16_run_resumes_to_the_same_bits(capsys, run, tmp_path):
    options = [*run, "--precision=float16"]
    train_json(capsys, *options, "--steps=5", "--out", tmp_path / "whole")
    train_json(capsys, *options, "--steps=2", "--out", tmp_path / "broken")
    train_json(capsys, "--resume", "--steps=5", "--sample=0", "--out", tmp_path / "broken")
    assert saved_bits(tmp_path / "whole") == saved_bits(tmp_path / "broken")


def test_an_update_that_ruins_the_weights_is_not_saved(capsys, run, tmp_path):
    train_json(capsys, *run, "--steps=2", "--out", tmp_path)
    before = saved_bits(tmp_path)
    resume = ["--out", tmp_path, "--resume", "--steps=9", "--save-every=1", "--lr=1e38"]
    message = run_cli(capsys, "train", *resume)[0]
    assert "after step 3, so training stopped; the checkpoint of step 2 stays" in message
    assert saved_bits(tmp_path) == before


def test_one_bad_loss_between_reads_stops_the_run(tmp_path):
    recipe = training_bytes.Recipe(layers=1, dim=16, context=8, batch=1)
    with Text(write_prose(tmp_path / "text.txt"), context=8) as text:
        job = training_bytes.byte_job(training_bytes.new_model(recipe), recipe, text, 20)
        batch, loss = job.batch, job.loss
        job.batch = lambda step: [*batch(step), [float("nan") if step == 6 else 1.0]]
        job.loss = lambda windows, scale: loss(windows) * scale.sum()
        with pytest.raises(tl.InvalidValueError, match="loss is nan at step 7"):
            training.train(job, training.RunOptions(steps=20, out=tmp_path, save_every=5))
    assert read_run(tmp_path).extra["step"] == 5
    assert len(metrics(tmp_path)) == 6


def test_a_saved_run_is_a_model_to_sample_from(capsys, run, tmp_path):
    summary = train_json(capsys, *run, "--steps=30", "--eval-every=20", "--out", tmp_path)
    assert [r["step"] for r in metrics(tmp_path) if "held_out_loss" in r] == [20, 30]
    model = training_bytes.load_run(tmp_path)
    with Text(tmp_path / "text.txt", context=16) as text, tl.no_grad():
        assert training_bytes.held_out_loss(model, text.held_out, 4) == summary["held_out_loss"]


@pytest.mark.parametrize("resume", [["--resume"], []], ids=["resumed", "new"])
def test_a_run_that_was_overtaken_as_it_started_changes_nothing(
    capsys, run, tmp_path, monkeypatch, resume
):
    folder, lock, after = tmp_path / "run", RunFolder._lock, []
    if resume:
        train_json(capsys, *run, "--steps=2", "--out", folder)

    def late(self, where):
        monkeypatch.setattr(RunFolder, "_lock", lock)
        train_json(capsys, *run, "--steps=8", "--out", folder, *resume)
        after.extend((saved_bits(folder), metrics(folder)))
        lock(self, where)

    monkeypatch.setattr(RunFolder, "_lock", late)
    outcome = run_cli(capsys, "train", "--json", *run, "--steps=4", "--out", folder, *resume)[0]
    assert read_run(folder).extra["step"] == 8
    assert [saved_bits(folder), metrics(folder)] == after
    assert ("from step 2 to 8" if resume else "holds a run already") in outcome
