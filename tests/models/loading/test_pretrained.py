import json
import socket

import numpy as np
import pytest
from support import require_module, run_python
from support.checkpoints import LLAMA, write_llama, write_tokenizer

import tensorlab as tl

TABLE, NORM = "model.embed_tokens.weight", "model.norm.weight"
IDS = [[5, 9, 200, 7]]


@pytest.fixture
def state(tmp_path):
    return write_llama(tmp_path)


@pytest.mark.parametrize("names", [[TABLE], ["lm_head.weight"], [TABLE, "lm_head.weight"]])
def test_a_tied_weight_loads_from_either_name(tmp_path, state, names):
    table = state.pop(TABLE)
    tl.save(state | dict.fromkeys(names, table), tmp_path / "model.safetensors")
    model = tl.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert np.array_equal(model.lm_head.weight.numpy(), table)


def test_bfloat16_is_kept_and_trains(backend, tmp_path, state):
    halves = {name: x.astype(tl.bfloat16) for name, x in state.items()}
    tl.save(halves, tmp_path / "model.safetensors")
    backend.reset_stats()
    before = backend.stats().live_bytes
    model = tl.from_pretrained(tmp_path)
    assert backend.stats().peak_bytes - before <= sum(x.nbytes for x in halves.values())
    logits = model(IDS)
    exact = tl.from_pretrained(tmp_path, dtype="float32")(IDS).numpy()
    assert logits.dtype == tl.bfloat16
    assert np.abs(logits.numpy() - exact).max() < 0.02 * np.ptp(exact)
    tl.cross_entropy(logits, tl.tensor(IDS)).backward()
    assert all(p.grad.numpy().any() for p in model.parameters())


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_a_quantized_model_is_the_model_of_its_rounded_weights(backend, tmp_path, state, scheme):
    model = tl.from_pretrained(tmp_path, quantize=scheme)
    assert model.lm_head.weight_codes is model.model.embed_tokens.weight_codes
    assert all(p.ndim == 1 for p in model.parameters())
    plain = tl.from_pretrained(tmp_path)
    with tl.no_grad():
        for p in plain.parameters():
            p.copy_(tl.quantize(p, scheme).dequantize() if p.ndim == 2 else p)
    np.testing.assert_allclose(model(IDS).numpy(), plain(IDS).numpy(), atol=1e-4)
    assert model.generate([3], max_new_tokens=6) == plain.generate([3], max_new_tokens=6)
    with pytest.raises(tl.InvalidIndexError, match="size 260"):
        model(tl.tensor([[260]])).numpy()
    weight = model.lm_head.weight.dequantize().numpy()
    model.to("numpy", dtype=tl.bfloat16)
    assert np.array_equal(model.lm_head.weight.dequantize().numpy(), weight)
    assert model(IDS).dtype == tl.bfloat16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor(tmp_path, state, encoding):
    write_tokenizer(tmp_path)
    chat = [{"role": "user", "content": "é"}]
    expected = tl.from_pretrained(tmp_path).config, tl.models.Tokenizer(tmp_path).encode_chat(chat)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert tl.from_pretrained(tmp_path).config == expected[0]
    assert tl.models.Tokenizer(tmp_path).encode_chat(chat) == expected[1]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"model_type": "mamba"},
            tl.UnsupportedError,
            "'mamba' is not supported.*'qwen3'.*'bert'.*'vit'",
        ),
        ({"model_type": None}, tl.FormatError, "no model_type"),
        ({"hidden_act": "relu"}, tl.UnsupportedError, "hidden_act"),
        ({"rope_scaling": {"type": "longrope"}}, tl.UnsupportedError, "longrope"),
        ({"rope_parameters": {"rope_type": "llama3"}}, tl.FormatError, "factor"),
        ({"partial_rotary_factor": 0.5}, tl.UnsupportedError, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, tl.UnsupportedError, "quantization_config"),
        ({"hidden_size": "32"}, tl.FormatError, "hidden_size"),
        ({"hidden_size": 10**30}, tl.FormatError, "hidden_size"),
        ({"hidden_size": 2**30}, tl.FormatError, "absurd"),
        ({"vocab_size": 10**8}, tl.FormatError, "needs floats of shape"),
        ({"num_hidden_layers": 10**9}, tl.FormatError, "claims 1000000000 layers"),
        ({"num_hidden_layers": 1}, tl.FormatError, "no place for: 'model.layers.1"),
        ({"num_key_value_heads": 3}, tl.FormatError, "do not divide"),
        ({"rms_norm_eps": float("nan")}, tl.FormatError, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, tl.FormatError, "true or false"),
        ({"tie_word_embeddings": False}, tl.FormatError, "missing 'lm_head.weight'"),
        ({"eos_token_id": "2"}, tl.FormatError, "eos_token_id"),
    ],
)
def test_a_bad_config(tmp_path, state, changes, error, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    with pytest.raises(error, match=message):
        tl.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, "missing 'model.norm.weight'"),
        ({NORM: np.ones(31, "f")}, r"is float32 \(31,\)"),
        ({NORM: np.ones(32, "i")}, "is int32"),
        ({"norm.weight": np.ones(32, "f")}, "twice"),
        ({"model.norm.bias": np.ones(32, "f")}, "no place for"),
        ({"lm_head.weight": np.ones((260, 32), "f")}, "the two differ"),
    ],
)
def test_a_bad_tensor(tmp_path, state, changes, message):
    kept = {name: x for name, x in (state | changes).items() if x is not None}
    tl.save(kept, tmp_path / "model.safetensors")
    with pytest.raises(tl.FormatError, match=message):
        tl.from_pretrained(tmp_path)


def test_a_shard_outside_the_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside.safetensors"
    state = write_llama(folder)
    (folder / "model.safetensors").rename(outside)
    for shard in ("../outside.safetensors", str(outside), "..\\outside.safetensors", 3, ""):
        index = {"weight_map": dict.fromkeys(state, shard)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(tl.FormatError, match="outside the model's folder"):
            tl.from_pretrained(folder)


def test_files_that_are_missing_or_cut(tmp_path, state):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(tl.FormatError, match="truncated"):
        tl.from_pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(tl.UnsupportedError, match="only as a pickle"):
        tl.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(tl.FormatError, match="not valid JSON"):
        tl.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a name"):
        tl.from_pretrained(tmp_path / "absent")


@pytest.mark.slow  # huggingface-hub tries again for over 20 s
def test_no_network(tmp_path):
    require_module("huggingface_hub")
    with socket.socket() as closed:  # bound but not listening, so every connection is refused
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "no_proxy": "*"}
        command = ("-m", "tensorlab", "generate", "some/model", "--prompt", "a")
        result = run_python(*command, env=settings)
    assert result.returncode == 1
    assert "the Hub cannot be reached" in result.stderr and "Traceback" not in result.stderr
