"""`Group.distribute` on real ranks. The checks themselves are in `support/rank_checks.py`."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import support
from support import BACKENDS, open_backend
from support.checkpoints import write_llama, write_tokenizer
from support.ranks import launch
from support.train_support import TINY, losses, run_cli, saved_bits, train_json, write_prose

import tensorlab as tl
from tensorlab.distributed.group import imagined_group
from tensorlab.training.folder import read_run

CHECKS = Path(support.__file__).with_name("rank_checks.py")
COMMAND = [sys.executable, "-m", "tensorlab"]


def check(folder, backends, *names):
    """Make these checks on one rank for each of `backends`, and return what they print."""
    command = [sys.executable, "-P", CHECKS, folder, *names]
    done = launch(*[["env", f"TENSORLAB_BACKEND={name}", *command] for name in backends])
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"passed ([a-z_]+)\n", done.stdout) == list(names)
    return done.stdout


def test_two_ranks_follow_one_process(tmp_path):
    names = "losses", "overflow", "overlap", "shared_gradients", "checkpoints", "misuse"
    others = "sharded_no_sync", "ranks_stay_alike", "own_masks", "new_byte_model"
    check(tmp_path, ["cpu"] * 2, *names, *others)


LOADS_ALONE = """
import tensorlab as tl
group = tl.distributed.init()
model = group.distribute(tl.nn.Linear(4, 4, device="cpu"), shard={})
weights = tl.nn.Linear(4, 4, device="cpu").state_dict()
optimizer = tl.optim.AdamW(model.parameters())
if group.rank == 0:
    {}
model(tl.ones((1, 4), device="cpu")).sum().backward()
"""


@pytest.mark.parametrize(
    ("shard", "what"),
    [
        (False, "weights"),
        pytest.param(True, "weights", marks=pytest.mark.slow),
        pytest.param(False, "an optimizer's state", marks=pytest.mark.slow),
    ],
)
def test_what_only_one_rank_has_loaded_is_not_trained(shard, what):
    load = "optimizer.load_state_dict(optimizer.state_dict())"
    load = "model.load_state_dict(weights)" if what == "weights" else load
    done = launch(*[[sys.executable, "-c", LOADS_ALONE.format(shard, load)]] * 2)
    assert done.returncode != 0
    assert f"rank 0 has loaded {what} that rank 1 has not" in done.stderr


WRITES_ALONE = """
import tensorlab as tl
group = tl.distributed.init()
model = group.distribute(tl.nn.Linear(4, 4, device="cpu"))
optimizer = tl.optim.SGD(model.parameters())

def step(x):
    model(x).sum().backward()
    optimizer.step()

run = {}
for n in range(7):
    if group.rank == 1 and n in (3, 5):
        with tl.no_grad():
            model.bias[0] += 1
            if n == 3:  # which does no harm
                model.bias[0] -= 1
    run(tl.ones((1 + (n == 2) * group.rank, 4), device="cpu"))  # once, one rank captures alone
    if group.rank == 0:
        print(n, flush=True)
"""


@pytest.mark.parametrize("run", ["tl.compile(step)", pytest.param("step", marks=pytest.mark.slow)])
def test_a_write_on_one_rank_is_not_trained(run):
    done = launch(*[[sys.executable, "-c", WRITES_ALONE.format(run)]] * 2)
    assert done.returncode != 0 and done.stdout.split() == list("01234")
    assert "bias differs between ranks 0 and 1" in done.stderr


def test_gpus_is_refused_where_a_job_would_not_use_nccl(monkeypatch):
    card = tl.get_backend("dry-run:h100")
    monkeypatch.setenv("TENSORLAB_FAST_PATHS", "0")
    with pytest.raises(tl.UnsupportedError, match="a job would use MPI"):
        imagined_group(2, card)


@pytest.mark.slow
def test_three_and_four_ranks_follow_one_process_and_read_each_others_checkpoints(tmp_path):
    features = "recomputed", "adapters", "halves", "own_optimizer", "accumulation"
    others = "compiled_module", "large_tensors", "pretrained", "built_in_pieces", "checkpoints"
    check(tmp_path, ["cpu"] * 3, "losses", *features, *others, "stored_small")
    said = check(tmp_path, ["cpu"] * 4, "losses", "memory", "checkpoints")
    shares = re.findall(r"holds ([\d.]+)%, and ([\d.]+)% at the peak", said)
    assert len(shares) == 4 and max(float(x) for pair in shares for x in pair) <= 35


@pytest.mark.slow
@pytest.mark.parametrize("other", [name for name in ("opencl", "webgpu") if name in BACKENDS])
def test_a_rank_on_another_device_exchanges_through_the_host(tmp_path, other):
    open_backend(other)
    check(tmp_path, ["cpu", other], "built_in_pieces", "shared_gradients")


KILLED = """
import os, sys
from tensorlab.cli.main import main
from tensorlab.io import checkpoint

gather, calls = checkpoint.resolved, []

def dies_in_the_second_save(*args, **kwargs):
    calls.append(None)
    if len(calls) == 60:  # a save has 48 tensors
        os.kill(os.getpid(), 9)
    return gather(*args, **kwargs)

checkpoint.resolved = dies_in_the_second_save
main()
"""


@pytest.mark.slow
def test_a_sharded_run_that_is_killed_resumes_to_the_same_bits(capsys, tmp_path):
    data = write_prose(tmp_path / "text.txt")
    run = [*TINY, f"--data={data}", "--backend=cpu", "--dropout=0.1", "--steps=9", "--save-every=3"]
    train = [*COMMAND, "train", *run, "--shard", "--json", "--out"]
    broken = [*train, tmp_path / "broken"]
    assert launch(broken, [sys.executable, "-c", KILLED, *broken[3:]]).returncode != 0
    assert read_run(tmp_path / "broken").extra["step"] == 3
    assert launch(*[[*broken, "--resume"]] * 2).returncode == 0
    done = launch(*[[*train, tmp_path / "whole", "--sample=20"]] * 2)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["sample"]
    assert saved_bits(tmp_path / "broken") == saved_bits(tmp_path / "whole")
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    assert sorted(os.listdir(tmp_path / "broken")) == sorted(os.listdir(tmp_path / "whole"))
    assert train_json(capsys, "--out", tmp_path / "whole", "--resume", "--steps=10")["steps"] == 10


@pytest.mark.slow
def test_a_sharded_finetune_makes_the_adapter_of_one_process(capsys, tmp_path):
    write_llama(model := tmp_path / "model", eos_token_id=None)
    write_tokenizer(model)
    run = ["finetune", model, "--data", write_prose(tmp_path / "text.txt"), "--backend=cpu"]
    run += ["--context=32", "--steps=4", "--gradient-checkpointing", "--json", "--out"]
    code, out, _ = run_cli(capsys, *run, tmp_path / "one")
    done = launch(*[[*COMMAND, *run, tmp_path / "two", "--shard"]] * 2)
    assert (code, done.returncode, done.stderr) == (0, 0, "")
    alone, sharded = (json.loads(text)["held_out_loss"] for text in (out, done.stdout))
    assert sharded == pytest.approx(alone, abs=1e-4)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    one, two = (tl.load(tmp_path / name / "adapter.safetensors") for name in ("one", "two"))
    assert one.keys() == two.keys()
    for name in one:
        np.testing.assert_allclose(two[name].numpy(), one[name].numpy(), 0, 1e-4, err_msg=name)
