"""Load, then save: other libraries compute from the export what tensorlab computes."""

import json
import shutil

import numpy as np
import pytest
from support import require_module
from support.checkpoints import write_llama, write_tokenizer
from support.gguf_files import contents, converted_llama, write
from support.small_models import write_small

import tensorlab as tl
from tensorlab.models import Tokenizer, load_adapter, save_adapter, save_pretrained

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "was", "fine", "how", "dull"]
TEXT = "the film was fine"


def read(path):
    return json.loads(path.read_text())


def change(path, **values):
    path.write_text(json.dumps((read(path) if path.exists() else {}) | values))


def write_llama_with_tokenizer(folder):
    write_llama(folder)
    write_tokenizer(folder)
    change(folder / "tokenizer_config.json", eos_token="</s>")
    return folder


def write_encoder(folder, head, kind="bert"):
    write_small(folder, kind, head)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    change(folder / "tokenizer_config.json", model_max_length=24)
    return folder


def write_sentence_files(folder):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    change(folder / "sentence_bert_config.json", max_seq_length=4)
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    change(folder / "1_Pooling" / "config.json", word_embedding_dimension=32, **pooling)


def test_the_files_and_settings_outlive_their_folder(tmp_path):
    base, out = write_llama_with_tokenizer(tmp_path / "base"), tmp_path / "out"
    change(base / "config.json", stray={"a": [1]}, pretraining_tp=1)
    change(base / "generation_config.json", eos_token_id=[257, 3], temperature=0.7)
    (base / "notes.txt").write_text("not the model's")
    config, generation = read(base / "config.json"), read(base / "generation_config.json")
    tokenizer, model = (base / "tokenizer.json").read_bytes(), tl.from_pretrained(base)
    shutil.rmtree(base)
    save_pretrained(model, out)
    assert config.items() <= read(out / "config.json").items()
    assert read(out / "generation_config.json") == generation
    assert (out / "tokenizer.json").read_bytes() == tokenizer and not (out / "notes.txt").exists()


@pytest.mark.parametrize("ends", [(2, 7), (7,), ()])
def test_changed_end_tokens_outrank_the_older_files(tmp_path, ends):
    write_llama(tmp_path)
    change(tmp_path / "generation_config.json", eos_token_id=2, top_k=3)
    loaded = tl.from_pretrained(tmp_path)
    for model in (tl.models.Llama(loaded.config), loaded):
        model.eos_token_ids = ends
        save_pretrained(model, tmp_path)
        assert tl.from_pretrained(tmp_path).eos_token_ids == ends
        assert read(tmp_path / "generation_config.json")["top_k"] == 3


def test_files_of_another_model_do_not_change_the_export(tmp_path):
    out = write_llama_with_tokenizer(tmp_path / "out")
    write_sentence_files(out)
    model = tl.from_pretrained(base := write_encoder(tmp_path / "base", "none"))
    save_pretrained(model, out)
    assert np.array_equal(*(tl.models.Embedder(x).embed([TEXT]) for x in (base, out)))


def test_new_labels_leave_the_settings_of_the_old_task_behind(tmp_path):
    require_module("tokenizers")
    base, out = write_encoder(tmp_path / "base", "classification"), tmp_path / "out"
    old = {"problem_type": "regression", "sbert_ce_default_activation_function": "x"}
    change(base / "config.json", **old, stray=1)
    write_sentence_files(base)
    save_pretrained(tl.from_pretrained(base, labels=["no", "yes"]), out)
    saved = read(out / "config.json")
    assert saved["id2label"] == {"0": "no", "1": "yes"} and saved["stray"] == 1
    assert not old.keys() & saved.keys() and not (out / "modules.json").exists()
    assert Tokenizer(out).encode(TEXT) == [2, 5, 6, 7, 8, 3]


def test_a_tokenizer_is_saved_without_its_model(tmp_path):
    out = write_llama_with_tokenizer(tmp_path / "out")
    Tokenizer(write_encoder(tmp_path / "base", "none")).save_pretrained(out)
    assert Tokenizer(out).encode(TEXT) == [2, 5, 6, 7, 8, 3]


def test_a_gguf_file_is_exported_with_its_tokenizer(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{n:02X}>" for n in range(256))]
    settings, tensors = contents(converted_llama(tmp_path, vocab_size=len(tokens)))
    vocabulary = {"model": "llama", "tokens": tokens, "scores": [-float(n) for n in range(262)]}
    vocabulary["token_type"] = [2, 3, 3, 1, 1, 1] + [6] * 256
    settings |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    settings["tokenizer.chat_template"] = "{{ messages[0].content }}{{ eos_token }}"
    path = write(tmp_path / "whole.gguf", settings, tensors)
    save_pretrained(tl.from_pretrained(path), tmp_path / "out")
    Tokenizer(path).save_pretrained(tmp_path / "alone")
    for tokenizer in map(Tokenizer, (path, tmp_path / "out", tmp_path / "alone")):
        assert tokenizer.encode("a aa") == [1, 5, 5, 4]
        assert tokenizer.encode_chat([{"role": "user", "content": "a"}]) == [5, 2]


def trained(model, *inputs):
    """After one step that is large enough to change every answer."""
    before = model(*inputs).numpy()
    optimizer = tl.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    result = model.train()(*inputs)
    (result * tl.randn(result.shape)).sum().backward()
    optimizer.step()
    assert np.abs(model.eval()(*inputs).numpy() - before).max() > 1e-3
    return model


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.fixture
def transformers(monkeypatch):
    monkeypatch.setattr(require_module("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    return require_module("transformers")


def exported(base, *inputs, **options):
    """The trained model, and a folder that is all that is left of it."""
    model = trained(tl.from_pretrained(base, **options), *inputs)
    save_pretrained(model, out := base.with_name("out"))
    shutil.rmtree(base)
    return model, str(out)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "distilbert", "llama"])
def test_a_pipeline_classifies_a_text(tmp_path, transformers, kind):
    base = tmp_path / "base"
    write_llama_with_tokenizer(base) if kind == "llama" else write_encoder(base, "none", kind)
    ids = [Tokenizer(base).encode(TEXT)]
    model, out = exported(base, ids, labels=["no", "yes"])
    found = transformers.pipeline("text-classification", out)(TEXT, top_k=None)
    wanted = dict(zip(model.config.labels, softmax(model(ids).numpy()[0]), strict=True))
    assert {x["label"]: x["score"] for x in found} == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["none", "token-classification", "masked-word", "answer-span"])
def test_a_pipeline_answers_for_each_token(tmp_path, transformers, head):
    text, ids = "the [MASK] was fine", [[2, 5, 4, 7, 8, 3]]
    model, out = exported(write_encoder(tmp_path / "base", head), ids)
    wanted = model(ids).numpy()[0]
    if head == "none":
        found = transformers.pipeline("feature-extraction", out)(text)[0]
    elif head == "token-classification":
        tags = transformers.pipeline(head, out)(text)
        assert [x["entity"] for x in tags] == ["abc"[n] for n in wanted.argmax(1)[1:-1]]
        found, wanted = [x["score"] for x in tags], softmax(wanted).max(1)[1:-1]
    elif head == "masked-word":
        (word,) = transformers.pipeline("fill-mask", out)(text, targets="film")
        found, wanted = word["score"], softmax(wanted[2])[6]
    else:  # transformers 5 has no pipeline for it
        tokens = transformers.AutoTokenizer.from_pretrained(out)(text, return_tensors="pt")
        spans = transformers.AutoModelForQuestionAnswering.from_pretrained(out)(**tokens)
        found = np.stack([x.detach().numpy()[0] for x in spans.to_tuple()], -1)
    np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.slow
def test_a_pipeline_writes_with_the_checkpoints_settings(tmp_path, transformers):
    base = write_llama_with_tokenizer(tmp_path / "base")
    change(base / "generation_config.json", repetition_penalty=3.0, eos_token_id=257)
    ids = Tokenizer(base).encode(TEXT)
    model, out = exported(base, [ids])
    generate = transformers.pipeline("text-generation", out)
    (found,) = generate(TEXT, max_new_tokens=12, do_sample=False, return_tensors=True)
    wanted = model.generate(ids, max_new_tokens=12, repetition_penalty=3.0)
    assert found["generated_token_ids"] == ids + wanted


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_a_pipeline_classifies_an_image(tmp_path, transformers, kind):
    base = write_small(tmp_path / "base", kind)
    settings = {"do_resize": False, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4] * 3}
    change(base / "preprocessor_config.json", image_processor_type="ViTImageProcessor", **settings)
    image = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    pixels = ((image / 255 - [0.1, 0.2, 0.3]) / 0.4).transpose(2, 0, 1)[None].astype(np.float32)
    model, out = exported(base, pixels)
    classify = transformers.pipeline("image-classification", out)
    found = classify(require_module("PIL.Image").fromarray(image))
    wanted = dict(zip("abc", softmax(model(pixels).numpy()[0]), strict=True))
    assert {x["label"]: x["score"] for x in found} == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
def test_a_cross_encoder_gives_our_score(tmp_path, transformers):
    ranker = tl.from_pretrained(write_encoder(tmp_path / "bert", "none"), labels=1)
    save_pretrained(ranker, base := tmp_path / "base")
    identity = "torch.nn.modules.linear.Identity"
    change(base / "config.json", sbert_ce_default_activation_function=identity)
    pair = ([[2, 9, 10, 3, 5, 6, 3]], None, [[0, 0, 0, 0, 1, 1, 1]])
    model, out = exported(base, *pair)
    theirs = require_module("sentence_transformers").CrossEncoder(out)
    assert theirs.predict(("how dull", "the film")) == pytest.approx(model(*pair).item(), abs=1e-5)


@pytest.mark.slow
def test_sentence_transformers_give_our_vectors(tmp_path, transformers):
    write_sentence_files(base := write_encoder(tmp_path / "base", "none"))
    model, out = exported(base, [[2, 5, 6, 3]])
    first = model([[2, 5, 6, 3]]).numpy()[0, 0]
    found = require_module("sentence_transformers").SentenceTransformer(out).encode(TEXT)
    np.testing.assert_allclose(found, first / np.linalg.norm(first), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "head", "targets", "task"),
    [
        ("llama", "next-token", ["v_proj"], "ForCausalLM"),
        ("llama", "new", ["v_proj"], "ForSequenceClassification"),
        ("bert", "none", ["value"], "ForFeatureExtraction"),
        ("bert", "new", ["value"], "ForSequenceClassification"),
        ("distilbert", "classification", ["v_lin"], "ForSequenceClassification"),
        ("roberta", "classification", ["value"], "ForSequenceClassification"),
        ("bert", "token-classification", ["value"], "ForTokenClassification"),
        ("bert", "answer-span", ["value"], "ForQuestionAnswering"),
        ("bert", "masked-word", ["value"], ""),
        ("vit", "classification", ["value"], ""),
        ("resnet", "classification", ["layer.0.convolution"], ""),
    ],
)
def test_peft_finds_the_model_of_an_adapter(tmp_path, transformers, kind, head, targets, task):
    torch, peft, base = require_module("torch"), require_module("peft"), tmp_path / "base"
    write_llama(base) if kind == "llama" else write_small(base, kind, head.replace("new", "none"))
    x = np.array([[3, 4, 5]])
    if kind in ("vit", "resnet"):
        x = np.random.default_rng(0).standard_normal((2, 3, 16, 24), np.float32)
    model = tl.from_pretrained(base, labels=2 if head == "new" else None)
    trained(tl.nn.add_lora(model, rank=2, targets=targets), x)
    save_adapter(model, out := tmp_path / "adapter", format="peft")
    for name in {"AutoPeftModel", f"AutoPeftModel{task}"}:
        found = getattr(peft, name).from_pretrained(out)(torch.tensor(x))
        found = torch.stack(found.to_tuple(), -1) if head == "answer-span" else found[0]
        np.testing.assert_allclose(found.detach().numpy(), model(x).numpy(), atol=2e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about the tied output layer
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_adapter_of_pefts_on_the_output_layer(tmp_path, transformers, quantize):
    peft, base = require_module("peft"), tmp_path / "base"
    write_llama(base)
    settings = {"task_type": "CAUSAL_LM", "lora_dropout": 0.25}
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, **settings)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    theirs.save_pretrained(tmp_path / "adapter")
    load_adapter(model := tl.from_pretrained(base, quantize=quantize), tmp_path / "adapter")
    trains = [name for name, x in model.named_parameters() if x.requires_grad]
    assert trains == ["lm_head.lora_a", "lm_head.lora_b"]
    save_adapter(model, tmp_path / "again", format="peft")
    assert settings.items() <= read(tmp_path / "again" / "adapter_config.json").items()
