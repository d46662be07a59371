"""The tokenizer in a GGUF file, against llama.cpp's."""

import json
import random
import unicodedata
from pydoc_data.topics import topics

import pytest
from support import require_module, run_python
from support.gguf_files import contents, converted_llama, llama_cpp, write

import tensorlab as tl

TEXT = (
    "  Hello, world! I'M sure they'll pay $12345.67 <s>x</s> \t\n\n   \r\n"
    "Grüße aus Köln; ça va? Привет, мир. 你好，世界。こんにちは 안녕하세요 مرحبا ١٢٣ नमस्ते 🦙👩‍👧\n"  # noqa: RUF001
    "def f(x):\n                    return camelCase/HTTPServer[x]**2  <tool>é e\u0301   "
)
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}"


def vocabulary(pre):
    """Settings of a small vocabulary trained on TEXT; SentencePiece's if `pre` is None."""
    library = require_module("tokenizers")
    marks, alphabet = ["<unk>", "<s>", "</s>", "<tool>"], []
    lines = [topics["strings"][:2000], TEXT[:90] * 2, TEXT[-90:] * 2]
    trained = library.Tokenizer(library.models.BPE())
    if pre is None:
        lines = [line.replace(" ", "▁") for line in lines]
        marks += [f"<0x{n:02X}>" for n in range(256)]
    else:  # merges across words, so that where a text is cut matters
        trained.pre_tokenizer = library.pre_tokenizers.ByteLevel(False, use_regex=False)
        alphabet = library.pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": 700, "initial_alphabet": alphabet, "max_token_length": 6}
    trained.train_from_iterator(lines, library.trainers.BpeTrainer(show_progress=False, **options))
    model = json.loads(trained.to_str())["model"]
    tokens = marks + [x for x in model["vocab"] if x not in marks]
    types = [2, 3, 3, 4] + [6] * (len(marks) - 4) + [1] * (len(tokens) - len(marks))
    settings = {"tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2}
    if pre is None:
        settings |= {"model": "llama", "scores": [-float(n) for n in range(len(tokens))]}
    else:
        settings |= {"model": "gpt2", "pre": pre, "merges": [" ".join(x) for x in model["merges"]]}
    named = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return named | {"tokenizer.chat_template": TEMPLATE}


def model_file(folder, pre):
    words = vocabulary(pre)
    size = len(words["tokenizer.ggml.tokens"])
    settings, tensors = contents(converted_llama(folder, "Q8_0", vocab_size=size))
    return write(folder / "model.gguf", settings | words, tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pre", [None, "default", "gpt-2", "smollm", "llama-bpe", "qwen2", "tekken"]
)
def test_ids_are_llama_cpps(tmp_path, pre):
    path, text = model_file(tmp_path, pre), TEXT + topics["strings"][:3000] + "."
    if pre == "tekken":  # only newer versions of llama.cpp count combining marks as letters
        text = "".join(c for c in text if unicodedata.category(c)[0] != "M")
    (tmp_path / "text").write_bytes(text.encode())
    options = ("--ids", "--no-escape", "--log-disable")
    wanted = json.loads(llama_cpp("llama-tokenize", "-m", path, "-f", tmp_path / "text", *options))
    assert tl.models.Tokenizer(path).encode(text) == wanted


@pytest.mark.parametrize("pre", [None, "llama-bpe"])
def test_text_comes_back_and_chats_use_the_files_template(tmp_path, pre):
    tokenizer = tl.models.Tokenizer(model_file(tmp_path, pre))
    text = TEXT.replace("<s>x</s>", "").replace("<tool>", "")
    ids = tokenizer.encode(text)
    assert (ids[0], tokenizer.decode(ids)) == (1, text)
    assert tokenizer.encode_chat([{"role": "user", "content": text}]) == [*ids, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "new"}, "'new' is not supported"),
        ({"model": "t5"}, "'t5' is not supported"),
        ({"model": "none"}, "no tokenizer"),
        ({"token_type": [1]}, "a number for each"),
        ({"merges": ["no such"]}, "not a valid tokenizer"),
        ({"tokens": [1, 2]}, "list of strings"),
        ({"bos_token_id": 9999}, "must name a token"),
    ],
)
def test_refusals(tmp_path, changes, message):
    settings = vocabulary("llama-bpe") | {f"tokenizer.ggml.{k}": x for k, x in changes.items()}
    with pytest.raises((tl.FormatError, tl.UnsupportedError), match=message):
        tl.models.Tokenizer(write(tmp_path / "words.gguf", settings))


def test_the_generate_command(tmp_path):
    path = model_file(tmp_path, "smollm")
    model, tokenizer = tl.from_pretrained(path), tl.models.Tokenizer(path)
    assert model.eos_token_ids == (2,)
    ids = tokenizer.encode("Hello")
    reply = tokenizer.decode(list(model.stream(ids, max_new_tokens=3)))
    options = ("--prompt", "Hello", "--max-new-tokens", 3)
    result = run_python("-m", "tensorlab", "generate", path, *options)
    assert result.stdout.startswith("Hello" + reply[:1]), result.stderr
    assert "generated: 3 tokens" in result.stderr


def test_a_file_that_does_not_name_its_split_is_refused(tmp_path):
    settings = vocabulary("llama-bpe")
    del settings["tokenizer.ggml.pre"]
    with pytest.raises(tl.UnsupportedError, match=r"has no tokenizer\.ggml\.pre"):
        tl.models.Tokenizer(write(tmp_path / "words.gguf", settings))


def with_pieces(folder, pieces, scores=None, **more):
    """A model whose SentencePiece vocabulary has `pieces` from id 259 on."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    words = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [6] * 256}
    words["token_type"] += [1] * len(pieces)
    words |= {"scores": [0.0] * 259 + (scores or [-1000.0] * len(pieces)), **more}
    settings, tensors = contents(converted_llama(folder, vocab_size=len(tokens)))
    settings |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    return write(folder / "model.gguf", settings, tensors)


def test_among_equal_scores_the_leftmost_pair_joins(tmp_path):
    pieces = ["▁", "t", "h", "th", "▁t", "ht"]
    tokenizer = tl.models.Tokenizer(with_pieces(tmp_path, pieces))
    for text, wanted in {
        "th": ["▁t", "h"],
        "hth": ["▁", "ht", "h"],
        "ttht": ["▁t", "th", "t"],
    }.items():
        ids = [1, *(259 + pieces.index(x) for x in wanted)]
        assert tokenizer.encode(text) == tokenizer.encode_batch([text])[0][0].tolist() == ids
    with pytest.raises(tl.UnsupportedError, match="scores of its tokens tie"):
        tokenizer.save_pretrained(tmp_path / "saved")


@pytest.mark.slow
def test_ties_are_broken_as_in_llama_cpp(tmp_path):
    draw = random.Random(0)
    words = {"".join(draw.choices("ab▁", k=draw.randint(2, 4))) for _ in range(90)}
    pieces = ["a", "b", "▁", *sorted(words)]
    path = with_pieces(tmp_path, pieces, [-float(draw.randint(1, 3)) for _ in pieces])
    text = "".join(draw.choices(["a", "b", " ", "é", "</s>"], [20, 20, 10, 1, 1], k=3000))
    (tmp_path / "text").write_bytes(text.encode())
    options = ("--ids", "--no-escape", "--log-disable")
    wanted = json.loads(llama_cpp("llama-tokenize", "-m", path, "-f", tmp_path / "text", *options))
    assert tl.models.Tokenizer(path).encode(text) == wanted


def test_a_reply_ends_at_each_of_llama_cpps_end_tokens(tmp_path):
    pieces = ["a", "<end_of_turn>", "<|fim_pad|>", "<|file_sep|>", "<start_of_turn>"]
    path = with_pieces(tmp_path, pieces, eos_token_id=259)
    assert set(tl.from_pretrained(path).eos_token_ids) == {2, 259, 260, 261, 262}
    assert tl.models.Tokenizer(path).encode("<end_of_turn>") == [1, 260]


def test_a_closing_tag_that_is_plain_text_ends_nothing(tmp_path):
    """As in Qwen's vocabulary, where transformers reads it as text too."""
    pieces = ["▁", "<", "/", "s", ">", "<|im_end|>"]
    types = [2, 3, 1] + [6] * 256 + [1] * 5 + [3]
    path = with_pieces(tmp_path, pieces, eos_token_id=264, token_type=types)
    assert tl.from_pretrained(path).eos_token_ids == (264,)
    assert tl.models.Tokenizer(path).encode("</s>") == [1, 259, 260, 261, 262, 263]
