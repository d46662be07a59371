import json

import numpy as np
import pytest
from support import BACKENDS, open_backend, require_module
from support.checkpoints import write_llama, write_tokenizer
from support.small_models import assert_close, write_small
from typer.testing import CliRunner

import tensorlab as tl
from tensorlab.cli.main import app

TEXTS = ["Two Words", "a", "Grüße, 世界", "one that is far longer than the limit of tokens"]


def write_settings(folder, pooling, *further, **text):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {x: f"2_{x}" for x in further}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(kinds.items())
    ]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, values in {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **pooling},
        "sentence_bert_config.json": {"max_seq_length": 20, **text},
        "tokenizer_config.json": {"pad_token": "</s>", "tokenizer_class": "TokenizersBackend"},
    }.items():
        (folder / name).write_text(json.dumps(values))


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(write_small(tmp_path / "model", "bert", "none"))
    return tmp_path / "model"


def test_the_files_choose_pooling_truncation_and_norm(backend, folder):
    model, tokenizer = tl.from_pretrained(folder), tl.models.Tokenizer(folder)
    states = [model([tokenizer.encode(text)[:20]]).numpy()[0] for text in TEXTS]
    flags = {f"pooling_mode_{x}": True for x in ("cls_token", "max_tokens", "mean_tokens")}
    write_settings(folder, flags, "Normalize")
    wanted = np.array([[*x[0], *x.max(0), *x.mean(0)] for x in states])
    embedder, done = tl.models.Embedder(folder), []
    found = embedder.embed(TEXTS, batch_size=3, report=done.append)
    assert_close(found, wanted / np.linalg.norm(wanted, axis=1, keepdims=True))
    assert found.dtype == np.float32 and done == [3, 4]
    assert embedder.embed([]).shape == (0, 96)


def test_refusals(folder, tmp_path):
    embedder = tl.models.Embedder(folder)
    for texts, message in [
        ("a text", "list of strings"),
        (["a", None], r"texts\[1\]"),
        (["a", "b", ""], r"texts\[2\] has no tokens"),  # this tokenizer adds none
    ]:
        with pytest.raises(tl.TensorlabError, match=message):
            embedder.embed(texts, batch_size=2)
    write_settings(folder, {}, "LSTM")
    with pytest.raises(tl.UnsupportedError, match="LSTM"):
        tl.models.Embedder(folder)
    for key, value in {"processor_kwargs": {"do_lower_case": True}, "query_length": 4}.items():
        write_settings(folder, {}, **{key: value})
        with pytest.raises(tl.UnsupportedError, match=key):
            tl.models.Embedder(folder)
    write_llama(tmp_path / "llama")
    with pytest.raises(tl.UnsupportedError, match="no encoder"):
        tl.models.Embedder(tmp_path / "llama")


@pytest.mark.parametrize("with_peer", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lowercasing_spares_the_special_tokens(tmp_path, with_peer):
    require_module("tokenizers")
    folder = write_small(tmp_path, "bert", "none")
    write_settings(folder, {"pooling_mode_mean_tokens": True}, do_lower_case=True)
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb")
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    wanted = tl.from_pretrained(folder)([[2, 5, 3, 6, 3]]).numpy().mean(1)
    if with_peer:
        peer = require_module("sentence_transformers").SentenceTransformer(str(folder))
        wanted = peer.encode(["A[SEP]B"])
    assert_close(tl.models.Embedder(folder).embed(["A[SEP]B"]), wanted)


def write_prompts(folder, default=None):
    values = {"prompts": {"query": "q: ", "passage": "text: "}, "default_prompt_name": default}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(values))


def write_dense(folder, activation="Tanh", **more):
    random = np.random.default_rng(0)
    shapes = {"linear.weight": (8, 32), "linear.bias": (8,)}
    shapes |= {"residual.weight": (8, 32)} if more else {}
    weights = {key: random.normal(0, 0.2, x).astype(np.float32) for key, x in shapes.items()}
    (folder / "2_Dense").mkdir(exist_ok=True)
    tl.save(weights, folder / "2_Dense" / "model.safetensors")
    values = {"in_features": 32, "out_features": 8, "bias": True, **more}
    values["activation_function"] = f"torch.nn.modules.activation.{activation}"
    (folder / "2_Dense" / "config.json").write_text(json.dumps(values))
    return weights


def test_named_prompts_that_are_not_pooled_and_a_dense_layer(backend, folder):
    write_settings(folder, {"include_prompt": False}, "Dense")
    write_prompts(folder, "passage")
    weights, embedder = write_dense(folder), tl.models.Embedder(folder)
    for name, prompt in (("query", "q: "), (None, "text: ")):
        states = embedder.model([embedder.tokenizer.encode(prompt + "Two")]).numpy()[0]
        mean = states[len(prompt) :].mean(0)
        wanted = np.tanh(weights["linear.weight"] @ mean + weights["linear.bias"])
        assert_close(embedder.embed(["Two", "and longer"], prompt_name=name)[0], wanted)
    assert embedder.too_long(["a" * 17, "a" * 18], prompt_name="query") == [1]
    with pytest.raises(tl.InvalidValueError, match="'query', 'passage'"):
        embedder.embed(["a"], prompt_name="question")
    write_settings(folder, {"pooling_mode": ["cls", "max"]}, "Dense")
    with pytest.raises(tl.FormatError, match=r"expected the tensors .*\(8, 64\)"):
        tl.models.Embedder(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "activation", "more"),
    [
        ("cls", "Tanh", {}),
        ("max", "GELU", {}),
        ("mean", "ReLU", {"use_residual": True}),
        ("weightedmean", "SiLU", {}),
        ("lasttoken", "Sigmoid", {}),
    ],
)
def test_prompts_and_dense_against_sentence_transformers(folder, mode, activation, more):
    write_settings(folder, {"pooling_mode": mode, "include_prompt": False}, "Dense", "Normalize")
    write_prompts(folder)
    write_dense(folder, activation, **more)
    peer = require_module("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    for name in (None, "query"):
        found = tl.models.Embedder(folder).embed(TEXTS, prompt_name=name)
        assert_close(found, peer.encode(TEXTS, prompt_name=name))


def test_the_command_counts_cut_lines_and_holds_no_file_while_it_works(
    folder, tmp_path, monkeypatch
):
    write_settings(folder, {})
    file, embed, seen = tmp_path / "texts", tl.models.Embedder.embed, []
    file.write_text("\n".join(TEXTS))

    def watched(*args, **options):  # what a kill at this moment would leave
        seen.extend(x.name for x in tmp_path.iterdir())
        return embed(*args, **options)

    monkeypatch.setattr(tl.models.Embedder, "embed", watched)
    with pytest.raises(FileNotFoundError):
        run("embed", folder, file, "--out", tmp_path / "no folder" / "vectors.npy")
    with pytest.warns(UserWarning, match="1 of 4 lines are cut .* 20 tokens, the first on line 4"):
        assert "(1 cut)" in run("embed", folder, file, "--out", tmp_path / "vectors.npy").stdout
    assert sorted(seen) == ["model", "texts"]


def run(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", " \r")]
)
@pytest.mark.filterwarnings("ignore:.*lines are cut")
def test_the_command_writes_a_row_for_each_line(folder, tmp_path, encoding, end):
    texts, file, out = [*TEXTS, "one\u2028line"], tmp_path / "texts", tmp_path / "vectors.npy"
    file.write_bytes((end.join(texts) + 3 * end).encode(encoding))
    assert "5 vectors of 32" in run("embed", folder, file, "--out", out).stdout
    assert np.array_equal(np.load(out), tl.models.Embedder(folder).embed(texts))


def test_a_command_that_fails_loses_no_file(folder, tmp_path):
    file, out = tmp_path / "texts", tmp_path / "vectors.npy"
    out.write_text("earlier")
    for data, model, target, message in [
        (b" \n\n", folder, out, "has no text"),
        (b"caf\xe9", folder, out, "save it as UTF-8"),
        (b"a", tmp_path, out, "no config.json"),
        (b"a", folder, file, "is the file of texts"),
    ]:
        file.write_bytes(data)
        with pytest.raises(tl.TensorlabError, match=message):
            run("embed", model, file, "--out", target)
        assert (file.read_bytes(), out.read_text()) == (data, "earlier")
    file.write_text("some text " * 50)
    with pytest.raises(tl.UnsupportedError, match="does not write text"):
        run("finetune", folder, "--data", file, "--out", tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
def test_each_pooling_against_sentence_transformers(folder, tmp_path, mode):
    write_settings(folder, {"pooling_mode": mode}, do_lower_case=True)
    peer = require_module("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    peer.save(str(tmp_path / "newest"), create_model_card=False)
    for path in (folder, tmp_path / "newest"):
        for device in BACKENDS if mode == "max" else ["cpu"]:
            embedder = tl.models.Embedder(path, device=open_backend(device))
            assert_close(embedder.embed(TEXTS), peer.encode(TEXTS))


@pytest.mark.slow
def test_minilm_against_sentence_transformers():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "", " [SEP] ", "word " * 400]
    peer = require_module("sentence_transformers").SentenceTransformer(name, device="cpu")
    assert_close(tl.models.Embedder(name).embed(texts, batch_size=4), peer.encode(texts))


def test_the_command_gives_a_forecast_on_a_dry_run(folder, tmp_path):
    file, out = tmp_path / "texts", tmp_path / "vectors.npy"
    file.write_text("one\ntwo")
    text = run("embed", folder, file, "--out", out, "--backend", "dry-run:l4").output
    assert "Fits: " in text and "texts/s" not in text and not out.exists()
