"""Loading by name, from an imitation of the Hub on this machine."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
from support import require_module
from support.checkpoints import LLAMA, write_llama, write_tokenizer
from support.mock_hub import commit_of, serving
from support.small_models import write_small
from support.train_support import run_cli

import tensorlab as tl

CHAT = [{"role": "user", "content": ""}]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for revision, end in (("main", 257), ("v1", 5)):
        write_llama(tmp_path / "hub" / revision, eos_token_id=end)
        write_tokenizer(tmp_path / "hub" / revision, revision)
    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch) as server:
        yield server


def go_offline(monkeypatch):
    monkeypatch.setattr(require_module("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_revision_chooses_the_files(hub, is_mirror):
    hub.is_mirror = is_mirror
    assert tl.from_pretrained("a/b").eos_token_ids == (257,)
    assert tl.from_pretrained("a/b", revision="v1").eos_token_ids == (5,)
    tokenizer = tl.models.Tokenizer("a/b", revision="v1")
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "v1"
    with pytest.raises(FileNotFoundError, match="at revision 'v2'"):
        tl.from_pretrained("a/b", revision="v2")


@pytest.mark.parametrize(
    ("file", "status", "advice"),
    [
        ("config.json", 403, "login"),
        ("model.safetensors", 500, "later"),
        ("generation_config.json", 500, "later"),
    ],
)
def test_a_refusal_names_its_status_and_its_file(hub, file, status, advice):
    hub.fault = lambda method, name: status if name == file else None
    with pytest.raises(FileNotFoundError, match=f"answered {status} for {file}.*{advice}"):
        tl.from_pretrained("a/b")


def test_a_branch_that_moves_during_a_load_gives_one_commit(hub):
    (hub.root / "v1" / "generation_config.json").write_text('{"eos_token_id": 6}')
    hub.fault = lambda method, file: hub.branches.update({"main": "v1"} if "gen" in file else {})
    assert tl.from_pretrained("a/b").eos_token_ids == (257,)


def pushes(hub):
    """Move main to v1 after the first request of a load, then after the second, and so on."""
    for count in itertools.count(1):
        hub.branches.clear()
        hub.requests.clear()
        hub.fault = lambda *x, n=count: hub.branches.update(
            {"main": "v1"} if hub.requests[n:] else {}
        )
        yield
        if len(hub.requests) <= count:
            return


def test_an_embedder_is_of_one_commit_whenever_the_branch_moves(hub):
    job = embedding_job(hub)
    write_small(hub.root / "v1", "bert", "none")
    path = hub.root / "v1" / "model.safetensors"
    tl.save({name: -x for name, x in tl.load(path).items()}, path)
    wanted = job("a/b")
    assert all(job("a/b") == wanted for _ in pushes(hub))


def test_generate_takes_the_tokenizer_of_its_models_commit(hub, capsys):
    (hub.root / "v1" / "tokenizer.json").write_text("not the same")
    command = "generate", "a/b", "--prompt=x", "--max-new-tokens=1", "--backend=cpu"
    assert run_cli(capsys, *command)[0] == 0
    assert all(run_cli(capsys, *command)[0] == 0 for _ in pushes(hub))


def test_an_adapter_names_the_commit_of_its_base(hub, tmp_path):
    model = tl.nn.add_lora(tl.from_pretrained("a/b"), rank=1, targets="q_proj")
    tl.models.save_adapter(model, tmp_path / "out", format="peft")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["revision"] == commit_of("main")


def test_a_cached_model_costs_one_request(hub):
    tl.from_pretrained("a/b")
    hub.requests.clear()
    tl.from_pretrained("a/b")
    assert hub.requests == [("HEAD", "config.json")]


def test_a_downloaded_repository_works_offline(hub, tmp_path, monkeypatch):
    """The cache has its listing, and no note for each file that it lacks."""
    client = require_module("huggingface_hub")
    api = client.HfApi(endpoint=f"http://127.0.0.1:{hub.server_port}")
    api.snapshot_download("a/b", max_workers=1)
    go_offline(monkeypatch)
    tl.models.save_pretrained(tl.from_pretrained("a/b"), tmp_path / "out")
    for name in ("a/b", tmp_path / "out"):
        tokenizer = tl.models.Tokenizer(name)
        assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "main"


def test_a_file_that_only_an_export_needs_is_fetched_again_for_it(hub, tmp_path):
    hub.fault = lambda method, file: 503 if file == "tokenizer.json" else None
    model = tl.from_pretrained("a/b")
    with pytest.raises(ValueError, match=r"not all the files.*503 for tokenizer.json"):
        tl.models.save_pretrained(model, tmp_path / "out")
    assert tl.from_pretrained(tmp_path / "out").eos_token_ids == (257,)  # no training is lost
    hub.fault = lambda method, file: None
    tl.models.save_pretrained(model, tmp_path / "out")
    tokenizer = tl.models.Tokenizer(tmp_path / "out")
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "main"


def test_a_resnet_of_timms_has_the_names_of_imagenet(hub, tmp_path):
    config = tl.models.ResNetConfig(
        depths=(2, 2, 2, 2), widths=(64, 128, 256, 512), head="classification", labels=("",) * 1000
    )
    folder, named = hub.root / "main", tmp_path / "named" / "main"
    tl.save(tl.models.ResNet(config, dtype=tl.float16).state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text('{"architecture": "resnet18", "num_classes": 1000}')
    with pytest.warns(UserWarning, match="does not name its labels"):
        assert tl.from_pretrained(folder).config.labels[599] == "LABEL_599"
    assert not hub.requests  # a folder needs no network
    named.mkdir(parents=True)
    names = {"id2label": {n: f"thing {n}" for n in range(1000)}}
    (named / "config.json").write_text(json.dumps(names))
    hub.repositories["microsoft/resnet-50"] = named.parent
    assert tl.from_pretrained("timm/resnet18").config.labels[599] == "thing 599"


def chat_job(hub):
    """Each of these optional files changes the answer."""
    (hub.root / "main" / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    (hub.root / "main" / "chat_template.jinja").write_text("newer")

    def job(name):
        return tl.from_pretrained(name).eos_token_ids, tl.models.Tokenizer(name).encode_chat(CHAT)

    return job


def embedding_job(hub):
    folder = write_small(hub.root / "main", "bert", "none")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 4}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_cls_token": true}')
    return lambda name: np.round(tl.models.Embedder(name).embed(["some words"]), 5).tolist()


def outcome(job):
    try:
        return job("a/b")
    except tl.TensorlabError as error:
        assert isinstance(error, FileNotFoundError) and "Hub" in str(error)
        return None


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [chat_job, embedding_job])
@pytest.mark.parametrize("fault", ["drop", 429, 503])
def test_a_fault_at_each_request_gives_the_right_model_or_an_error(hub, tmp_path, prepare, fault):
    job = prepare(hub)
    wanted, full = job(hub.root / "main"), tmp_path / "full"
    assert job("a/b") == wanted
    requests = list(dict.fromkeys(hub.requests))
    if prepare is embedding_job:  # the other job has the requests that the two share
        requests = [x for x in requests if re.search("modules|sentence|Pooling", x[1])]
    shutil.move(tmp_path / "cache", full)
    for request in requests:
        for faults in ([fault], [fault] * 1000):  # once, and for good
            # The other files come from the cache, which keeps this quick.
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            shutil.copytree(full, tmp_path / "cache", symlinks=True)
            for path in (tmp_path / "cache").glob(f"*/*/*/{request[1]}"):
                path.resolve().unlink()
                path.unlink(missing_ok=True)
            count = len(faults)
            hub.fault = lambda *x, at=request, left=faults: left.pop() if x == at and left else None
            found = outcome(job)
            assert len(faults) < count, request
            is_retried = count == 1 and request[0] == "HEAD"  # as the client does
            assert found == wanted or (found is None and not is_retried), request


@pytest.mark.parametrize("prepare", [chat_job, embedding_job])
def test_offline_a_file_outside_the_cache_is_not_absent(hub, tmp_path, monkeypatch, prepare):
    job = prepare(hub)
    wanted = job(hub.root / "main")
    assert job("a/b") == wanted
    go_offline(monkeypatch)
    hub.requests.clear()
    assert job("a/b") == wanted
    entries = [x for x in (tmp_path / "cache").glob("models*/*/*/**/*") if x.is_file()]
    outcomes = []
    for path in entries:  # each file, and each note that there is no such file
        path.rename(tmp_path / "aside")
        outcomes.append(outcome(job))
        (tmp_path / "aside").rename(path)
    assert all(x in (wanted, None) for x in outcomes) and outcomes.count(None) >= 5
    assert not hub.requests


def test_a_config_without_an_end_token_has_that_of_transformers(tmp_path):
    write_llama(tmp_path, eos_token_id=None)
    assert tl.from_pretrained(tmp_path).eos_token_ids == ()
    config = {key: value for key, value in LLAMA.items() if key != "eos_token_id"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert tl.from_pretrained(tmp_path).eos_token_ids == (2,)

    sizes = tl.models.GPTConfig(vocab_size=8, context=8, layers=1, heads=1, dim=8)
    state = tl.models.GPT(sizes).state_dict()
    stored = {name: x.T if ".c_" in name and x.ndim == 2 else x for name, x in state.items()}
    tl.save(stored, tmp_path / "model.safetensors")
    config = {"vocab_size": 8, "n_positions": 8, "n_layer": 1, "n_head": 1, "n_embd": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "gpt2"}))
    assert tl.from_pretrained(tmp_path).eos_token_ids == (50256,)
