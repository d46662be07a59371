"""Texts to vectors, as the sentence-transformers files of a checkpoint describe."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from tensorlab.backends.registry import Device
from tensorlab.core import checks, dtypes
from tensorlab.core.dtypes import Array
from tensorlab.core.errors import InvalidValueError, UnsupportedError
from tensorlab.engine.autograd import no_grad
from tensorlab.io.atomic import PathLike
from tensorlab.models.families import family_of
from tensorlab.models.families.encoder import Encoder
from tensorlab.models.loading.hub_config import Settings
from tensorlab.models.loading.pretrained import from_pretrained
from tensorlab.models.loading.source import Source
from tensorlab.models.sentence_modules import (
    Dense,
    pooled,
    poolings,
    read_dense,
    read_modules,
    settings_of,
)
from tensorlab.models.tokenizer import Tokenizer, checked_texts
from tensorlab.ops.arrays.joining import concat

_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Settings in sentence_bert_config.json that would change the vectors, in older and newer spellings.
_OVERRIDES = (
    "tokenizer_args", "model_args", "config_args", "processor_kwargs", "model_kwargs",
    "config_kwargs", "processing_kwargs", "tokenizer_name_or_path", "query_length",
    "document_length", "query_expansion",
)  # fmt: skip


class Embedder:
    """Turns texts into vectors with a sentence-transformers model of an encoder family.

    `name` is a folder or a name on the Hugging Face Hub, and the options are those of
    `tl.from_pretrained`. A model that is not an encoder raises `UnsupportedError`.

    `model` and `tokenizer` are the parts that it loaded. `max_length` is the most tokens that it
    reads of a text, and `dim` is the length of a vector. `prompts` has the checkpoint's prompts by
    name.
    """

    prompts: Mapping[str, str] = MappingProxyType({})
    _dense: tuple[Dense, ...] = ()
    _pools_prompt = True

    def __init__(
        self,
        name: PathLike,
        *,
        device: Device | None = None,
        dtype: Any = None,
        quantize: str | None = None,
        revision: str | None = None,
    ) -> None:
        source = Source(name, revision=revision)
        config = settings_of(source, "config.json", required=True)
        if not issubclass(family_of(config).module, Encoder):
            kind = config.values["model_type"]
            raise UnsupportedError(f"{source.name} is a {kind} model, and no encoder such as BERT")
        pooling, dense_folders, self._normalizes = read_modules(source)
        self._poolings, self._pools_prompt = poolings(pooling), pooling.flag("include_prompt", True)

        text = settings_of(source, "sentence_bert_config.json")
        text.one_of("transformer_task", "feature-extraction")
        text.one_of("modality_config", _TEXT_ONLY)
        for key in _OVERRIDES:
            text.one_of(key, None, {})
        self._lowers = text.flag("do_lower_case", False)
        whole = settings_of(source, "config_sentence_transformers.json")
        whole.one_of("model_type", "SentenceTransformer")
        self.prompts = {key: str(x or "") for key, x in whole.section("prompts").items()}
        self._prompt = self.prompts.get(str(whole.values.get("default_prompt_name")), "")

        self.tokenizer = Tokenizer(source)
        self.model = from_pretrained(
            source, device=device, dtype=dtype, quantize=quantize, head="none"
        )
        own = Settings(f"{source.name}: tokenizer_config.json", dict(self.tokenizer._settings))
        longest = text.optional_size("max_seq_length") or own.number("model_max_length", 1e30)
        self.max_length: int = int(min(longest, self.model.config.context))
        dim = self.model.config.dim * len(self._poolings)
        for folder in dense_folders:
            self._dense += (read_dense(source, folder, dim, next(self.model.parameters()).device),)
            dim = self._dense[-1].outputs
        self.dim: int = min(dim, whole.optional_size("truncate_dim") or dim)

    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        batch_size: int = 32,
        report: Callable[[int], object] | None = None,
    ) -> Array:
        """Return a float32 NumPy array of shape `[len(texts), dim]`, with a vector for each text.

        `prompt_name` chooses one of `prompts`, such as "query", to put before each text. Without
        it, the checkpoint's default prompt is used, if it has one.

        Tokens past `max_length` are left out. Texts run `batch_size` at a time and without padding,
        so sorting them by length gains nothing. `report` is called after each batch with the number
        of texts that are done.
        """
        listed = checked_texts("embed", texts)
        size = checks.size("embed", "batch_size", batch_size, minimum=1)
        prompt = self._chosen_prompt(prompt_name)
        skipped = 0 if self._pools_prompt or not prompt else self._prompt_tokens(prompt)
        result = np.empty((len(listed), self.dim), np.float32)
        for start in range(0, len(listed), size):
            batch = [self._prepared(prompt + text) for text in listed[start : start + size]]
            ids, mask = self.tokenizer.encode_batch(batch, max_length=self.max_length)
            to_pool = mask * (np.arange(mask.shape[1]) >= skipped)
            if empty := np.flatnonzero(~to_pool.any(1)).tolist():
                raise InvalidValueError(f"embed: texts[{start + empty[0]}] has no tokens to pool")
            result[start : start + size] = self._vectors(ids, mask, to_pool)
            if report is not None:
                report(start + len(batch))
        return result

    def too_long(self, texts: Iterable[str], *, prompt_name: str | None = None) -> list[int]:
        """Return the indices of the texts that `embed` cuts at `max_length` tokens."""
        prompt, encode = self._chosen_prompt(prompt_name), self.tokenizer.encode
        lengths = (
            len(encode(self._prepared(prompt + x))) for x in checked_texts("too_long", texts)
        )
        return [n for n, length in enumerate(lengths) if length > self.max_length]

    def _chosen_prompt(self, name: str | None) -> str:
        if name is None:
            return self._prompt
        if not isinstance(name, str) or name not in self.prompts:
            known = ", ".join(map(repr, self.prompts)) or "none, so put the prompt into the texts"
            raise InvalidValueError(f"the model has no prompt named {name!r}; it has {known}")
        return self.prompts[name]

    def _prepared(self, text: str) -> str:
        """Lowercased if the files say so: letter by letter, and not in a token such as `[SEP]`."""
        if not self._lowers:
            return text
        marks = "|".join(re.escape(x) for x in self.tokenizer._special_tokens.values() if x)
        parts = re.split(f"({marks})", text) if marks else [text]
        parts[::2] = ["".join(map(str.lower, part)) for part in parts[::2]]
        return "".join(parts)

    def _prompt_tokens(self, prompt: str) -> int:
        """With a token such as `[CLS]` before the prompt, but without a special one at its end."""
        ids = self.tokenizer.encode(self._prepared(prompt))
        return len(ids) - (bool(ids) and not self.tokenizer.decode(ids[-1:]))

    @no_grad()
    def _vectors(self, ids: Array, mask: Array, to_pool: Array) -> Array:
        states = self.model(ids, mask).astype(dtypes.float32)
        x = concat([pooled(mode, states, to_pool) for mode in self._poolings], axis=1)
        for layer in self._dense:
            x = layer(x)
        vectors = x.numpy()
        if self._normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[:, : self.dim]
