"""Unmodified "cuda" scripts under `tensorlab profile`, `run` and `fit`.

The commands change PyTorch for good, so each has a process of its own, which several tests share.
"""

import importlib.util
import json
import math
import re
import struct
from pathlib import Path

import pytest
from support import ROOT, require, run_python

SCRIPTS = Path(__file__).parent / "scripts"
TOUR = SCRIPTS / "tour.py"
MIB, GIB = 2**20, 2**30


def command(folder, *args, needs=()):
    for name in ("torch", *needs):
        require(importlib.util.find_spec(name), f"{name} is not installed")
    return run_python("-m", "tensorlab", *args, cwd=folder)


def profiled(folder, script, *args, backend="dry-run:h100", needs=()):
    """What the script printed first, as JSON, and the report."""
    if isinstance(script, str):
        (folder / "job.py").write_text(script)
        script = "job.py"
    options = ["--backend", backend, "--json", folder / "report.json"]
    done = command(folder, "profile", *options, *args, script, needs=needs)
    assert done.returncode == 0, done.stderr
    first = done.stdout.partition("\n")[0]
    return first and json.loads(first), json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def dry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dry")
    found, report = profiled(folder, TOUR)
    return found | {"report": report, "left": [x.name for x in folder.iterdir()]}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    found, report = profiled(tmp_path_factory.mktemp("real"), TOUR, backend="cpu")
    return found | {"report": report}


@pytest.fixture(params=["dry", pytest.param("real", marks=pytest.mark.slow)])
def tour(request):
    return request.getfixturevalue(request.param)


def by_comment(items):
    """The messages on the tour's lines, by the comments there."""
    lines = TOUR.read_text().splitlines()
    ours = [x for x in items if x["filename"].endswith("tour.py")]
    return {lines[x["lineno"] - 1].partition("# ")[2]: x["message"] for x in ours}


def test_the_script_sees_cuda(tour):
    assert tour["names"] == [["cuda:0 True"], "cpu", "torch.bfloat16"]


def test_masks_and_positions_have_their_true_values(tour):
    assert tour["known"] == [[4, 5], [0, 1, 2, 3, 0, 0], 4, 2.5, [1, 2, 2]]


def test_a_checkpoint_loads_again(tour):
    assert tour["files"] == ["cuda:0", "cpu", [0, 1, 2]]


def test_layers_have_pytorchs_shapes_and_gradients(tour):
    assert tour["layers"] == [[[2, 4, 3, 3], [2, 5, 16], [4, 2, 8], [4, 2, 8]], True]


def test_hidden_waits_get_advice_at_their_lines(tour):
    advice = by_comment(tour["report"]["advice"])
    assert advice["a read"].startswith("read inside a loop: item")
    assert advice["a size"].startswith("hidden wait: index") and "torch.where" in advice["a size"]
    assert advice["printed"].startswith("read inside a loop: print")
    assert "no wait" not in advice


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("second_card", '"cuda:1"'),
        ("distributed", "torch.distributed cannot"),
        ("mesh", "torch.distributed cannot"),
        ("graph", "a CUDA graph cannot"),
        ("extension", "a CUDA extension cannot"),
        ("triton", "a Triton kernel cannot"),
        ("sparse_gradient", "no `sparse=True`"),
        ("sparse", "no sparse tensors"),
        ("quantized", "no quantized tensors"),
        ("nested", "no nested tensors"),
    ],
)
def test_what_needs_a_real_card_is_named(tour, name, words):
    assert tour[name].startswith("UnsupportedError") and words in tour[name]


def test_the_rarer_calls_of_cuda_scripts_work(tour):
    printed = ["tensor([0, 1], device='cuda:0')", "torch.cuda.LongTensor"]
    assert tour["habits"] == [*printed, 7, [True, True, True, False], True]


def test_torch_event_and_torch_stream_take_cuda(tour):
    assert tour["events_of_any_device"] is True


def test_a_scaler_grows_and_its_wait_gets_its_own_remedy(tour):
    assert tour["scaler"] == 8
    assert "fused=True" in by_comment(tour["report"]["advice"])["a scaler"]


def test_what_would_fail_on_the_card_fails(tour):
    assert tour["mistakes"] == []


def test_a_product_of_halves_can_give_float32(tour, request):
    dtype, value = tour["wider_product"]
    assert dtype == "torch.float32"
    assert value == 2**17 or request.node.callspec.id == "dry"


def test_events_have_the_forecasts_time(dry):
    assert 1 < dry["events"] / (8 * GIB / 3.35e9) < 1.3  # ms at the card's full bandwidth


def test_an_upload_that_waits_gets_advice(dry):
    assert "non_blocking=True" in by_comment(dry["report"]["advice"])["an upload"]


def test_torch_cuda_reports_the_card(dry):
    assert dry["card"] == ["NVIDIA H100 SXM", [9, 0], 80]


def test_memory_is_counted_as_the_caching_allocator_does(dry):
    assert dry["memory"] == [[512 / MIB, 2], [8, 22], [20, 22], [20, 22], [52, 54], [12, 20]]


def test_guesses_are_listed_at_their_lines(dry):
    guesses = by_comment(dry["report"]["guesses"])
    assert re.match("torch.compile: .* eager", guesses["compiled"])
    assert "taken as True" in guesses["a read"] and "largest size" in guesses["a size"]


def test_a_dry_run_leaves_no_checkpoint(dry):
    assert dry["left"] == ["report.json"]


def test_run_gives_the_values_of_pytorchs_cpu(tmp_path):
    done = command(tmp_path, "run", "--backend", "cpu", TOUR)
    assert done.returncode == 0, done.stderr
    theirs, ours = json.loads(done.stdout)["values"]
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert "warning: torch.compile" in done.stderr and (tmp_path / "run" / "a.pt").exists()


def test_run_hands_over_the_arguments_and_names_a_missing_extension(tmp_path):
    (tmp_path / "job.py").write_text("import sys\nprint(*sys.argv[1:])\nimport flash_attn_2_cuda")
    done = command(tmp_path, "run", "job.py", "--backend", "its own")
    assert (done.returncode, done.stdout) == (1, "--backend its own\n")
    assert "the script needs a CUDA extension" in done.stderr and "runpy" not in done.stderr


def test_a_script_may_use_another_release_of_torch_for_its_data(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.4.0'")
    (tmp_path / "job.py").write_text("import torch\nprint(torch.__version__)")
    done = command(tmp_path, "run", "--backend", "cpu", "job.py")
    assert (done.returncode, done.stdout) == (0, "2.4.0\n") and "not 2.4.0" in done.stderr


@pytest.mark.slow
def test_ops_are_priced_as_pytorchs_kernels(tmp_path):
    found, _ = profiled(tmp_path, SCRIPTS / "prices.py")
    assert found["foreach"]["launches"] == {"_foreach_mul_": 2}  # of 110 tensors each
    assert found["float32"]["seconds"] > 4 * found["tf32"]["seconds"]
    assert found["flash"]["launches"] == {"attention": 1}
    assert found["flash"]["peak"] < 70 * MIB and found["unfused"]["peak"] > 2 * GIB
    assert found["nhwc"]["launches"] == {"convolution": 1}
    assert found["nchw"]["launches"] == {"convolution": 1, "nchw_to_nhwc": 3}
    assert found["upsample"]["launches"] == {"upsample_bilinear2d": 1}


GPT2 = """
import torch
from tensorlab.benchmark import gpt_steps

sizes = dict(layers=12, dim=768, heads=12, context=1024, batch=16, vocabulary=50304)
gpt_steps.normal = lambda seed, *shape: gpt_steps.np.zeros(shape, "float32")
step = gpt_steps.torch_step(sizes, torch.device("cuda"), bfloat16=True)
while True:
    step()
"""


@pytest.mark.slow
def test_gpt2_takes_what_pytorch_took_on_an_h200_and_an_endless_loop_is_stopped(tmp_path):
    _, report = profiled(tmp_path, GPT2, backend="dry-run:h200")
    assert report["peak_bytes"] == pytest.approx(14.5 * GIB, rel=0.05)
    assert report["seconds"] == pytest.approx(46.7e-3, rel=0.2)
    assert any(note.startswith("Stopped after 10 steps") for note in report["notes"])


def write_hollow_llama(folder, dim, vocabulary):
    """A checkpoint of one layer, whose data is a hole in the file. Returns its bytes."""
    sizes = {"hidden_size": dim, "intermediate_size": dim, "vocab_size": vocabulary}
    config = {"model_type": "llama", "num_hidden_layers": 1, **sizes}
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    squares = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("gate", "up", "down")]
    shapes = dict.fromkeys(("lm_head", "model.embed_tokens"), (vocabulary, dim))
    shapes |= {f"model.{name}": (dim,) for name in norms}
    shapes |= {f"model.layers.0.{name}_proj": (dim, dim) for name in squares}
    header, end = {}, 0
    for name, shape in shapes.items():
        span = [end, end := end + 2 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).ljust(4088).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(4096 + end)
    return end


TUNING = """
import contextlib, json, re, sys
import peft, torch, transformers

with contextlib.redirect_stdout(sys.stderr):
    model = transformers.AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float32)
    transformers.LlamaForCausalLM(model.config).half()  # random weights stay off the host too
    torch.save(model.cuda().state_dict(), "all.pt")
    model.load_state_dict(torch.load("all.pt", map_location="cpu"))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (24, 16))]
    options = dict(bf16=True, tf32=True, gradient_checkpointing=True, num_train_epochs=1)
    transformers.Trainer(
        model, transformers.TrainingArguments("out", **options), train_dataset=data
    ).train()
    ids = model.eval().generate(data[0]["labels"][None].cuda(), max_new_tokens=3, do_sample=True)
print(json.dumps([ids.shape, int(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1])]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak memory")
def test_a_pretrained_model_is_tuned_saved_and_sampled_without_filling_the_host(tmp_path):
    stored = write_hollow_llama(tmp_path / "llama", 4096, 128_000)
    (shape, host_kib), report = profiled(tmp_path, TUNING, needs=("transformers", "peft"))
    assert shape == [1, 19] and 1024 * host_kib < stored / 2
    assert 2 * stored < report["peak_bytes"] < 4 * stored  # float32 weights, and their halves
    assert sum("tokens are made up" in x["message"] for x in report["guesses"]) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_fit_finds_the_largest_batch_of_a_pytorch_script(tmp_path):
    script = "import sys, torch\ntorch.ones(int(sys.argv[1]), 2**30, device='cuda') + 1"
    (tmp_path / "job.py").write_text(script)  # 8 GiB for each of the batch
    done = command(tmp_path, "fit", "job.py", "--cards", "l4", "--json", "--", "{batch}")
    [row] = json.loads(done.stdout)
    assert (row["largest_batch"], row["peak_bytes"]) == (2, 16 * GIB)


@pytest.mark.slow
def test_the_readme_shows_the_example_and_its_real_forecast(tmp_path):
    readme, example = (ROOT / "README.md").read_text("utf-8"), ROOT / "examples/pytorch_llama.py"
    assert example.read_text() in readme
    _, report = profiled(tmp_path, example, "--steps", "2", needs=["transformers"])
    shown = re.search(r"Fits: ([\d.]+) GiB.*\nA step: about ([\d.]+) ms", readme).groups()
    found = report["peak_bytes"] / GIB, 1e3 * report["seconds"]
    assert found == pytest.approx(tuple(map(float, shown)), rel=0.05)
