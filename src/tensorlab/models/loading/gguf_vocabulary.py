"""A GGUF file's vocabulary as a tokenizer.json that gives llama.cpp's ids."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from tensorlab.core.dtypes import Array
from tensorlab.core.errors import UnsupportedError
from tensorlab.io.atomic import PathLike
from tensorlab.models.loading.gguf_file import GgufFile
from tensorlab.models.loading.hub_config import Settings
from tensorlab.models.loading.scored_pieces import ScoredPieces

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # types of tokens
# Files often name only one end token, and llama.cpp also stops at these.
_ENDS = {
    token.encode()
    for token in (
        "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>",
        "</s>", "<eos>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>",
        "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
        "<\uff5cend▁of▁sentence\uff5c>", "[e~[",
    )
}  # fmt: skip
# So it does at these marks of code models, which it finds by name if the file gives no id.
_CODE_ENDS = {
    "fim_pad": (b"<|fim_pad|>", b"<fim-pad>", b"<fim_pad>", b"<PAD>", b"[PAD]"),
    "fim_rep": (b"<|fim_repo|>", b"<|repo_name|>", b"<fim-repo>", b"<REPO>", b"<reponame>"),
    "fim_sep": (b"<|file_sep|>",),
}

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SHORT_FORMS = r"'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

# For each pre-tokenizer: the patterns that cut a text in turn, and whether it is of the kind that
# takes a word of the vocabulary whole and starts a text with a token.
_PRE_TOKENIZERS = {
    name: (patterns, whole)
    for names, patterns, whole in [
        ("default", [r"[\p{P}$+<=>^~|]+", _WORDS, r"\p{N}+", "[0-9]{3}"], False),
        ("gpt-2 phi-2 olmo", [_WORDS], False),
        ("smollm starcoder refact exaone minerva-7b", [r"\p{N}", _WORDS], False),
        (
            "llama-bpe llama3 llama-v3 falcon3",
            [rf"{_SHORT_FORMS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}|{_SPACES}"],
            True,
        ),
        (
            "qwen2 deepseek-r1-qwen",
            [rf"{_SHORT_FORMS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}|{_SPACES}"],
            False,
        ),
        ("tekken", [rf"{_CASED}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"], True),
    ]
    for name in names.split()
}


def end_tokens(file: GgufFile) -> list[int]:
    """The ids at which a reply ends."""
    given = file.given
    ends = [n for end in ("eos", "eot", "eom") for n in given.ids(f"{_PREFIX}{end}_token_id")]
    if given.values.get(f"{_PREFIX}model") == "llama" and not given.ids(f"{_PREFIX}eos_token_id"):
        ends.append(2)
    return list(dict.fromkeys(ends + _named_ends(file)))


def _named_ends(file: GgufFile) -> list[int]:
    names, ends = set(_ENDS), list[int]()
    for role, usual in _CODE_ENDS.items():
        ends += (ids := file.given.ids(f"{_PREFIX}{role}_token_id"))
        names.update(() if ids else usual)
    if f"{_PREFIX}tokens" in file.values:
        tokens = list(file.strings(f"{_PREFIX}tokens"))
        types = _numbers(file, "token_type", len(tokens))
        # Qwen has "</s>" as plain text, HTML's tag, which llama.cpp mistakes for an end.
        ends += [
            n
            for n, token in enumerate(tokens)
            if token in names and not (token == b"</s>" and types[n] == _NORMAL)
        ]
    return ends


def _texts(file: GgufFile, key: str) -> list[str]:
    try:
        return [text.decode() for text in file.strings(_PREFIX + key)]
    except UnicodeDecodeError as error:
        raise file.refused(f"{_PREFIX}{key} is not valid UTF-8 ({error})") from None


def _numbers(file: GgufFile, key: str, count: int) -> Array:
    found = file.values.get(_PREFIX + key, np.zeros(count))
    if not isinstance(found, np.ndarray) or len(found) < count:
        raise file.refused(f"{_PREFIX}{key} must have a number for each of {count} tokens")
    return found[:count]


def _byte_pairs(file: GgufFile, given: Settings) -> tuple[dict[str, Any], bool]:
    """The parts of a tokenizer.json, and whether a text starts with a token by default."""
    if f"{_PREFIX}pre" not in given.values:
        raise UnsupportedError(
            f"{file.path} has no {_PREFIX}pre, which says how a text is split, and a guess would "
            "give wrong tokens; convert the model again, or load the tokenizer of its checkpoint"
        )
    patterns, whole = _PRE_TOKENIZERS[given.one_of(f"{_PREFIX}pre", *_PRE_TOKENIZERS)]
    bytes_ = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    steps.append({**bytes_, "use_regex": False})
    parts = {
        "model": {"merges": _texts(file, "merges"), "ignore_merges": whole},
        "normalizer": {"type": "NFC"} if given.flag(f"{_PREFIX}normalizer.nfc", False) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": steps[-1],
    }
    return parts, whole


def _sentence_pieces(
    file: GgufFile, given: Settings, ids: dict[str, int], whole: set[int]
) -> tuple[dict[str, Any], ScoredPieces | None]:
    """SentencePiece joins the neighbours that make the best-scored token, the leftmost first.

    The tokens in `whole` take no part in that.
    """
    scores = _numbers(file, "scores", len(ids)).tolist()
    ids = {token: n for token, n in ids.items() if n not in whole}
    lengths = sorted({len(token) for token in ids})
    ranked = sorted(  # among equals, as runs of spaces are, the one that has grown goes on
        (-scores[n], -cut, cut - len(token), token[:cut], token[cut:])
        for token, n in ids.items()
        for cut in lengths
        if cut < len(token) and token[:cut] in ids and token[cut:] in ids
    )
    exact, made = None, {a + b: score for score, _, _, a, b in ranked if (a + b).strip("▁")}
    if len(set(made.values())) < len(made):  # other ties depend on the place in the text
        exact = ScoredPieces({(ids[a], ids[b]): (x, ids[a + b]) for x, _, _, a, b in ranked})
        ranked = []
    spaced = given.flag(f"{_PREFIX}add_space_prefix", True)
    normalizers: list[dict[str, Any]] = [{"type": "Prepend", "prepend": "▁"}] * spaced
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(spaced), "stop": 0},
    ]
    parts = {
        "model": {"merges": [merge[3:] for merge in ranked], "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    return parts, exact


def _frame(ids: dict[str, int], before: list[str], after: list[str]) -> dict[str, Any]:
    """The post-processor that puts tokens round a text."""
    head, tail = ([{"SpecialToken": {"id": x, "type_id": 0}} for x in xs] for xs in (before, after))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*head, first, *tail],
        "pair": [*head, first, *tail, *head, second, *tail],
        "special_tokens": {x: {"id": x, "ids": [ids[x]], "tokens": [x]} for x in before + after},
    }


def read_vocabulary(path: PathLike) -> tuple[str, dict[str, Any], ScoredPieces | None]:
    """The text of a tokenizer.json, and settings as in a tokenizer_config.json.

    If there is a third result, that tokenizer gives single characters for it to join.
    """
    with GgufFile(path) as file:
        given = file.given
        if given.values.get(f"{_PREFIX}model", "none") in ("none", "no_vocab"):
            raise file.refused("there is no tokenizer in this file")
        pieces = given.one_of(f"{_PREFIX}model", "gpt2", "llama") == "llama"
        tokens = [token or f"[EMPTY_{n}]" for n, token in enumerate(_texts(file, "tokens"))]
        ids = {token: n for n, token in enumerate(tokens)}
        if len(ids) < len(tokens):
            raise file.refused("the vocabulary has a token twice")
        types = _numbers(file, "token_type", len(tokens))
        # llama.cpp takes an end token whole, whatever its type.
        whole = {*np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()}
        whole.update(_named_ends(file))
        if pieces:
            (parts, exact), starts = _sentence_pieces(file, given, ids, whole), True
        else:
            (parts, starts), exact = _byte_pairs(file, given), None

    settings: dict[str, Any] = {}
    for name, key, usual in (
        ("bos", "bos", 1), ("eos", "eos", 2), ("unk", "unknown", 0), ("pad", "padding", -1),
    ):  # fmt: skip
        for n in given.ids(f"{_PREFIX}{key}_token_id") or [usual] * pieces:
            if 0 <= n < len(tokens):
                settings[f"{name}_token"] = tokens[n]
    frame = []
    for name, usual in (("bos", starts), ("eos", False)):
        wanted = given.flag(f"{_PREFIX}add_{name}_token", bool(usual))
        if wanted and f"{name}_token" not in settings:
            raise file.refused(f"{_PREFIX}{name}_token_id must name a token")
        frame.append([settings[f"{name}_token"]] if wanted else [])
    templates = {
        "default": "tokenizer.chat_template",
        "tool_use": "tokenizer.chat_template.tool_use",
    }
    settings["chat_template"] = {name: given.values.get(key) for name, key in templates.items()}

    # llama.cpp knows by the model's name that Phi-3's marks take in the spaces after them.
    strips = any(x in str(given.values.get("general.name")).lower() for x in ("phi-3", "phi3"))
    parts["added_tokens"] = [
        dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        | {"id": n, "content": token, "special": kind != _USER_DEFINED}
        for n, (token, kind) in enumerate(zip(tokens, types.tolist(), strict=True))
        if n in whole
    ]
    parts["model"] |= {
        "type": "BPE",
        "vocab": ids,
        "unk_token": settings.get("unk_token") if pieces else None,
    }
    parts["post_processor"] = _frame(ids, *frame)
    return json.dumps({"version": "1.0", **parts}), settings, exact
