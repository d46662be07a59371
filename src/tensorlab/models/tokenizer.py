"""A checkpoint's tokenizer and chat template."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from tensorlab.core import checks
from tensorlab.core.dtypes import Array
from tensorlab.core.errors import DTypeError, FormatError, InvalidIndexError, InvalidValueError
from tensorlab.engine.tensor import Tensor
from tensorlab.io.atomic import PathLike, replace_together
from tensorlab.io.safetensors import check_data
from tensorlab.io.text import read_text
from tensorlab.models import chat, companions
from tensorlab.models.loading.gguf_file import find_gguf, located
from tensorlab.models.loading.gguf_vocabulary import read_vocabulary
from tensorlab.models.loading.scored_pieces import ScoredPieces
from tensorlab.models.loading.source import Source, optional_module, source_of
from tensorlab.models.loading.vocabulary import read_tokenizer, special_tokens

_BROKEN = "\ufffd"  # what a part of a character decodes to


class Tokenizer:
    """Turns text into a model's token ids, and ids back into text.

    `name_or_folder` is a checkpoint's folder, a GGUF file, or a name on the Hugging Face Hub, where
    `revision` chooses a branch, tag or commit, and `gguf_file` one of a repository's GGUF files.
    It needs the `models` extra. A file that is not a valid tokenizer raises `FormatError`.
    """

    _source: Source | None = None  # of the files that only chats and padding need
    _pieces: ScoredPieces | None = None  # joins the tokens, where the library cannot

    def __init__(
        self, name_or_folder: PathLike, *, revision: str | None = None, gguf_file: str | None = None
    ) -> None:
        where = located(name_or_folder, gguf_file, revision)
        if path := find_gguf(where, gguf_file, all_parts=False):
            text, settings, self._pieces = read_vocabulary(path)
            self._load(path, text, settings)
            return
        source = self._source = source_of(where, revision)
        settings = source.settings("tokenizer_config.json")
        self._load(source.name, read_tokenizer(source, settings), settings)

    def _load(self, name: str, text: str, settings: Mapping[str, Any]) -> None:
        self._name, self._settings = name, settings
        library = optional_module("tokenizers", "a tokenizer")
        try:
            tokenizer = library.Tokenizer.from_str(text)
            if hasattr(tokenizer, "compile"):  # tokenizers 1.0
                tokenizer.truncation = tokenizer.padding = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_truncation()
                tokenizer.no_padding()
        except Exception as error:  # the library has no class for its errors
            raise FormatError(f"{name}: this is not a valid tokenizer ({error})") from None
        self._tokenizer = tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of `text`.

        With `add_special_tokens`, the model's start and end tokens are added, if it has any. A
        special token that is spelled out in the text becomes that token.
        """
        _check_text("encode", "text", text)
        return self._ids(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def _ids(self, encoding: Any) -> list[int]:
        return list(encoding.ids) if self._pieces is None else self._pieces.joined(encoding.ids)

    @overload
    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        pairs: None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> tuple[Array, Array]: ...

    @overload
    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        pairs: Iterable[str],
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> tuple[Array, Array, Array]: ...

    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        pairs: Iterable[str] | None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> tuple[Array, ...]:
        """Return the ids and the attention mask of `texts`, as int32 NumPy arrays `[B, T]`.

        `pairs` has a second text for each, such as the passage for a question. A third array then
        follows, the `token_type_ids`, so the result is always an encoder's arguments.

        Rows are always padded on the right: to the longest, rounded up to `pad_to_multiple_of`.
        The mask is 1 for a token and 0 for padding. A text of more than `max_length` tokens loses
        its end (or its start, if the checkpoint's `truncation_side` is "left"), but keeps tokens
        such as `[SEP]`. Of a pair, the longer text is cut first.
        """
        op = "encode_batch"
        columns = [checked_texts(op, texts)]
        if pairs is not None:
            columns.append(checked_texts(op, pairs, "pairs"))
            if len(columns[0]) != len(columns[1]):
                counts = f"{len(columns[0])} texts and {len(columns[1])} pairs"
                raise InvalidValueError(f"{op}: each text needs one pair, but there are {counts}")
        frame, step, room = self._frame(len(columns)), 1, None
        if pad_to_multiple_of is not None:
            step = checks.size(op, "pad_to_multiple_of", pad_to_multiple_of, minimum=1)
        if max_length is not None:
            added = sum(token is not None for token, _ in frame)
            room = checks.size(op, "max_length", max_length, minimum=max(added, 1)) - added
            if (room + added) % step:
                raise InvalidValueError(f"{op}: max_length {max_length} is no multiple of {step}")
        encoded = [self._tokenizer.encode_batch(x, add_special_tokens=False) for x in columns]
        tokens, types, lengths = list[int](), list[int](), []
        for row in zip(*encoded, strict=True):
            parts, start = iter(self._shortened([self._ids(x) for x in row], room)), len(tokens)
            for token, kind in frame:
                tokens += next(parts) if token is None else [token]
                types += [kind] * (len(tokens) - len(types))
            lengths.append(len(tokens) - start)
        width = -(-max(lengths, default=0) // step) * step
        mask = np.arange(width) < np.array(lengths, np.int32)[:, None]
        ids, type_ids = np.full(mask.shape, self._pad_id, np.int32), np.zeros(mask.shape, np.int32)
        ids[mask], type_ids[mask] = tokens, types
        return (ids, mask.astype(np.int32), type_ids)[: len(columns) + 1]

    def _frame(self, texts: int) -> list[tuple[int | None, int]]:
        """The id and the type of each token round one or two texts. None stands for a text."""
        word = next((x for x in "a0." if self.encode(x, add_special_tokens=False)), "a")
        plain = list(self._tokenizer.encode(word, add_special_tokens=False).ids)
        (encoding,) = self._tokenizer.encode_batch([word if texts == 1 else (word, word)])
        ids, types = list(encoding.ids), list(encoding.type_ids)
        frame, at = list[tuple[int | None, int]](), 0
        while at < len(ids) or texts:
            is_text = texts > 0 and ids[at : at + len(plain)] == plain
            frame.append((None if is_text else ids[at], types[at] if at < len(types) else 0))
            at, texts = at + (len(plain) if is_text else 1), texts - is_text
        return frame

    def _shortened(self, parts: list[list[int]], room: int | None) -> list[list[int]]:
        if room is None or sum(map(len, parts)) <= room:
            return parts
        kept = [room]
        if len(parts) == 2:  # the shorter keeps up to half of the room
            short = min(*map(len, parts), room // 2)
            kept = [room - short, short] if len(parts[0]) > len(parts[1]) else [short, room - short]
        if self._settings.get("truncation_side") == "left":
            return [x[max(len(x) - n, 0) :] for x, n in zip(parts, kept, strict=True)]
        return [x[:n] for x, n in zip(parts, kept, strict=True)]

    def decode(self, ids: Iterable[int] | Tensor) -> str:
        """The text of `ids`, without special tokens."""
        listed = ids.tolist() if isinstance(ids, Tensor) else ids
        numbers = [checks.whole("decode", "an id", n) for n in listed]
        if not all(0 <= n < 2**32 for n in numbers):
            raise InvalidIndexError("decode: a token id is out of range")
        return str(self._tokenizer.decode(numbers, skip_special_tokens=True))

    def stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """Yield the text of `ids` piece by piece as they arrive, never with half a character.

        Pass the prompt's ids as `after`, because they can decide whether the text starts with a
        space.
        """
        # A piece is decoded behind the whole of the one before, never from within a character.
        before, fresh = list(after), []
        for token in ids:
            fresh.append(token)
            piece = self._continuation(before, fresh)
            if piece and not piece.endswith(_BROKEN):
                yield piece
                before, fresh = fresh if self._is_whole(fresh) else before + fresh, []
        if rest := self._continuation(before, fresh):
            yield rest

    def _is_whole(self, ids: list[int]) -> bool:
        return not self.decode(ids).startswith(_BROKEN)

    def _continuation(self, before: list[int], fresh: list[int]) -> str:
        """What `fresh` adds to the text of `before`."""
        text = self.decode(before + fresh)
        for unfinished in range(min(len(before), 3) + 1):  # a prompt may end inside a character
            shown = self.decode(before[: len(before) - unfinished])
            if text.startswith(shown):
                return text[len(shown) :]
            if not shown.endswith(_BROKEN):
                break
        return self.decode(fresh)  # one stray byte spoils a whole run of byte tokens

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> list[int]:
        """Return the ids of a conversation, as the model's chat template lays it out.

        Each message is a dict with "role", and with "content" or "tool_calls". A value of None
        counts as absent. With `add_generation_prompt`, the ids end where the assistant's reply
        begins. `tools` lists the JSON schemas of the functions that the model may call. Any other
        keyword is a variable for the template, such as `enable_thinking=False` or `documents`.

        Raises `InvalidValueError` if the model has no template, and `FormatError` if it fails.
        Options of transformers, such as `continue_final_message`, raise `UnsupportedError`.
        """
        chat.check_options(variables)
        text = self._chat_text(
            messages, add_generation_prompt=add_generation_prompt, tools=tools, **variables
        )
        return self.encode(text, add_special_tokens=False)

    def _chat_text(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None,
        **variables: Any,
    ) -> str:
        values = chat.variables(messages, tools) | variables
        template = self._template if tools is None else self._tool_template
        if template is None:
            raise InvalidValueError(
                f"{self._name} has no chat template; give it a plain prompt instead"
            )
        return chat.render(self._name, template, self._special_tokens | values)

    def save_pretrained(self, folder: PathLike) -> None:
        """Write the tokenizer's files into `folder`, for `Tokenizer` and for transformers.

        They replace the files of any other tokenizer there. If the process is killed, the folder
        has the old tokenizer or the new one, or it has no vocabulary and does not load.
        """
        if self._source is None:
            files = companions.gguf_tokenizer_files(self._name)
        else:
            files = companions.tokenizer_files(self._source)
        if check_data("save_pretrained", {}):
            contents = companions.with_stale(files, is_loaded=False)
            replace_together(Path(folder).expanduser(), contents, keys=companions.VOCABULARIES)

    @functools.cached_property
    def _template(self) -> str | None:
        return self._named_template("default", "chat_template.jinja")

    @functools.cached_property
    def _tool_template(self) -> str | None:
        file = "additional_chat_templates/tool_use.jinja"
        return self._named_template("tool_use", file) or self._template

    def _named_template(self, name: str, file: str) -> str | None:
        if self._source and (path := self._source.find(file)):
            return read_text(path)
        found = self._settings.get("chat_template")
        if isinstance(found, list):
            found = {x.get("name"): x.get("template") for x in found if isinstance(x, dict)}
        template = (found if isinstance(found, dict) else {"default": found}).get(name)
        return template if isinstance(template, str) else None

    @functools.cached_property
    def _special_tokens(self) -> dict[str, Any]:
        older = self._source.settings("special_tokens_map.json") if self._source else {}
        return special_tokens(self._settings, older)

    @functools.cached_property
    def _pad_id(self) -> int:
        special = self._special_tokens
        names = (special.get("pad_token"), "[PAD]", "<pad>", special.get("eos_token"))
        ids = (self._tokenizer.token_to_id(name) for name in names if name)
        return next((int(n) for n in ids if n is not None), 0)


def checked_texts(op: str, texts: Iterable[str], name: str = "texts") -> list[str]:
    # A dict or a table would give the names of its columns.
    is_table = isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1
    if is_table or isinstance(texts, (str, bytes)) or not isinstance(texts, Iterable):
        raise DTypeError(f"{op}: expected a list of strings, not {type(texts).__name__}")
    return [_check_text(op, f"{name}[{n}]", text) for n, text in enumerate(texts)]


def _check_text(op: str, name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise DTypeError(f"{op}: {name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidValueError(f"{op}: {name} is not valid Unicode ({error})") from None
    return str(text)
