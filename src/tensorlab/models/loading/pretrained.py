"""Loads a checkpoint of any family, a few rows at a time."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorlab.backends.registry import Device, get_backend
from tensorlab.core import dtypes
from tensorlab.core.dtypes import Array, DType
from tensorlab.core.errors import (
    DTypeError,
    FormatError,
    InvalidValueError,
    ShapeError,
    UnsupportedError,
)
from tensorlab.core.labels import labelled
from tensorlab.distributed import Group, init
from tensorlab.distributed.sharding import Sharding
from tensorlab.engine.sharded import Share
from tensorlab.engine.tensor import Tensor, empty
from tensorlab.io.atomic import PathLike
from tensorlab.io.safetensors import Entry, Reader
from tensorlab.models import companions
from tensorlab.models.decoding.generation import LanguageModel
from tensorlab.models.families import family_of, heads
from tensorlab.models.families.family import Family
from tensorlab.models.loading import timm
from tensorlab.models.loading.gguf_checkpoint import GgufCheckpoint
from tensorlab.models.loading.gguf_file import find_gguf, is_gguf, located
from tensorlab.models.loading.headers import Header, hub_headers
from tensorlab.models.loading.hub_config import Settings
from tensorlab.models.loading.source import Origin, Source, json_bytes, read_json, source_of
from tensorlab.models.pretrained_model import PretrainedModel
from tensorlab.nn.convolution import Conv2d
from tensorlab.nn.layers import Embedding, Linear
from tensorlab.nn.lora import keep_trainable
from tensorlab.nn.module import Parameter
from tensorlab.nn.quantized import (
    QuantizedConv2d,
    QuantizedEmbedding,
    QuantizedLayer,
    QuantizedLinear,
)
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.arrays.random import fill_normal
from tensorlab.ops.quantization.kernels import Packed, pack_into, row_slices
from tensorlab.ops.quantize import QuantizedWeight, check_scheme, wrapped
from tensorlab.ops.transfer import host_array, upload
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.contract.quantized import SCHEMES, Quantized
from tensorlab.runtime.interface import runtime_of

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# These layers, and embeddings, lose the most in 4 bits, so "int4" gives them a wider scheme.
_SENSITIVE, _WIDE = ("k_proj", "v_proj", "lm_head", "key", "value", "k_lin", "v_lin"), ("int8", 64)
_COLOURS = 4  # a convolution of so few channels reads the image, and is not quantized

_File: TypeAlias = Reader | Header | GgufCheckpoint


class _Stored(NamedTuple):
    """A tensor in a file. A `transposed` matrix lies there as [in, out]."""

    file: _File
    key: str
    transposed: bool

    @property
    def entry(self) -> Entry:
        return self.file.entries[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape[::-1] if self.transposed else self.entry.shape

    def slices(self, blank: DType) -> Any:
        """Each run of rows, with its values on the host, or `blank` zeros if there is no file."""
        if not isinstance(self.file, Header):
            return self.rows(range(self.shape[0]))
        runs = row_slices(self.shape[0], math.prod(self.shape[1:]))
        return ((rows, np.zeros((len(rows), *self.shape[1:]), blank)) for rows in runs)

    def rows(self, wanted: range) -> Iterator[tuple[range, Array]]:
        """The `wanted` rows of a real file, a run at a time."""
        assert not isinstance(self.file, Header)
        whole = self.file.read(self.key).T if self.transposed else None
        for run in row_slices(len(wanted), math.prod(self.shape[1:])):
            rows = wanted[run.start : run.stop]
            part = (
                self.file.read(self.key, rows) if whole is None else whole[rows.start : rows.stop]
            )
            yield rows, part


def _open_files(source: Source, stack: ExitStack) -> list[Reader]:
    if single := source.find(_SINGLE):
        return [stack.enter_context(Reader(single))]
    index = source.find(_INDEX)
    if index is None:
        if source.has_any(_PICKLES):
            raise UnsupportedError(
                f"{source.name} has its weights only as a pickle ({_PICKLES[0]}), which could run "
                "any code and is never loaded; convert it to safetensors"
            )
        raise source.missing(f"{_SINGLE} (a pickle is never loaded)")
    shards = Settings(str(index), read_json(index)).section("weight_map")
    for name in shards.values():
        parts = PurePosixPath(name).parts if isinstance(name, str) else ()
        if not parts or ".." in parts or re.search(r"^/|[\\:\0]", name):
            raise FormatError(f"{index}: the shard {name!r} is outside the model's folder")
    names = dict.fromkeys(shards.values())
    files = {name: stack.enter_context(Reader(source.path(name))) for name in names}
    for key, name in shards.items():
        if key not in files[name].entries:
            raise FormatError(f"{index}: {key!r} is missing from its shard {name!r}")
    return list(files.values())


def _headers(source: Source, stack: ExitStack) -> list[Header]:
    return hub_headers(source) or [Header(x.path, x.entries) for x in _open_files(source, stack)]


def _stored_tensors(files: Sequence[_File], family: Family[Any]) -> dict[str, _Stored]:
    """The weights under the names that the family's module gives them."""
    found: dict[str, _Stored] = {}
    for file in files:
        for key in file.entries:
            name = family.weight_name(key)
            if name in found:
                raise FormatError(f"{file.path}: the checkpoint has {name!r} twice")
            if name is not None:
                transposed = family.transposed(name) and not isinstance(file, GgufCheckpoint)
                found[name] = _Stored(file, key, transposed)
    return found


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _tensors(model: Any) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _outline(
    where: str,
    family: Family[Any],
    config: Any,
    stored: dict[str, _Stored],
    *,
    other_head: bool = False,
    new_labels: bool = False,
) -> PretrainedModel:
    """A model without data. `stored` is left with just its tensors: all but those of a new head."""
    if family.depth(config) > len(stored):
        raise FormatError(
            f"{where}: the config claims {family.depth(config)} layers, "
            f"but there are only {len(stored)} tensors"
        )
    try:
        model: PretrainedModel = family.outline(family.complete(config, stored))
    except (ShapeError, UnsupportedError) as error:
        raise FormatError(f"{where}: the config claims absurd sizes ({error})") from None
    tensors = _tensors(model)
    tied = family.tied(config)
    if config.labels and "lm_head.weight" in stored and "lm_head.weight" not in tensors:
        del stored["lm_head.weight"]  # some classifiers keep the head of the decoder they were
    copies = {alias: stored.pop(alias) for alias in tied if alias in stored}
    for alias, copy in copies.items():
        stored.setdefault(tied[alias], copy)
    for name in list(stored) if other_head else ():
        if family.in_head(name) and (
            name not in tensors or (new_labels and heads.gives_labels(name))
        ):
            del stored[name]
    # Old checkpoints lack the batch norms' counts, which are the only integers.
    needed = [name for name, x in tensors.items() if x.dtype in dtypes.FLOATS]
    needed = [name for name in needed if not (new_labels and family.in_head(name))]
    for problem, names in (
        ("is missing", [name for name in needed if name not in stored]),
        ("has tensors that its config has no place for:", [n for n in stored if n not in tensors]),
    ):
        if names:
            raise FormatError(f"{where}: the checkpoint {problem} {_listed(names)}")
    for name, item in stored.items():
        shape, floats = tensors[name].shape, tensors[name].dtype in dtypes.FLOATS
        if item.shape != shape or (item.entry.dtype in dtypes.FLOATS) != floats:
            raise FormatError(
                f"{item.file.path}: {item.key!r} is {item.entry.dtype.name} {item.entry.shape}, "
                f"but the config needs {'floats' if floats else 'integers'} of shape "
                f"{shape[::-1] if item.transposed else shape}"
            )
    for alias, copy in copies.items():
        if copy is not stored[tied[alias]] and not _equal(copy, stored[tied[alias]]):
            raise FormatError(
                f"{where}: the config ties {alias} to {tied[alias]}, but the two differ; "
                "set tie_word_embeddings to false"
            )
    return model


def _equal(a: _Stored, b: _Stored) -> bool:
    if isinstance(a.file, Header):
        return a.shape == b.shape
    pairs = zip(a.slices(a.entry.dtype), b.slices(b.entry.dtype), strict=True)
    return a.shape == b.shape and all(np.array_equal(x, y) for (_, x), (_, y) in pairs)


def _converted(item: _Stored, values: Array, dtype: DType) -> Array:
    result = host_array("from_pretrained", values, dtype)
    if dtype == dtypes.float16 != values.dtype and np.isinf(result).sum() > np.isinf(values).sum():
        raise DTypeError(f"from_pretrained: {item.key!r} overflows float16; use bfloat16")
    return result


def _plain(item: _Stored, backend: Backend, dtype: DType | None) -> Tensor:
    dtype = item.entry.dtype if dtype is None else dtype
    runtime_of(backend).check_dtype("from_pretrained", dtype)
    result = empty(backend, dtype, item.shape)
    for rows, values in item.slices(dtype):
        runtime_of(backend).upload(
            result._buffer, rows.start * values[0].size, _converted(item, values, dtype)
        )
    return result


def _shared(
    item: _Stored, like: Tensor, backend: Backend, dtype: DType | None, owner: Any
) -> Tensor:
    """As `_plain`, but this rank reads and keeps only its share of the rows."""
    dtype = item.entry.dtype if dtype is None else dtype
    runtime_of(backend).check_dtype("from_pretrained", dtype)
    share = Share.blank(owner, like, backend, dtype)
    for rows, values in () if isinstance(item.file, Header) else item.rows(share.rows):
        first = (rows.start - share.rows.start) * values[0].size
        runtime_of(backend).upload(share._buffer, first, _converted(item, values, dtype))
    return share.spread(share)


def _quantized(
    item: _Stored, backend: Backend, scheme: str | None, *, sensitive: bool
) -> QuantizedWeight | None:
    if isinstance(item.file, GgufCheckpoint) and item.file.is_packed(item.key):
        if scheme is not None:
            raise InvalidValueError(f"{item.file.path} is quantized already; leave out quantize")
        return item.file.packed(item.key, backend)
    if scheme is None:
        return None
    scheme, block = _WIDE if sensitive and scheme == "int4" else (scheme, SCHEMES[scheme].block)
    shape = (item.shape[0], math.prod(item.shape[1:]))
    packed = Packed.empty(backend, Quantized(scheme, block, *shape))
    for rows, values in item.slices(item.entry.dtype):
        matrix = host_array("from_pretrained", values.reshape(len(rows), -1), None)
        pack_into(packed.part(rows), upload(backend, matrix))
    return wrapped(packed, shape)


def _quantize_layers(
    model: Any,
    family: Family[Any],
    stored: dict[str, _Stored],
    backend: Backend,
    scheme: str | None,
    owner: Sharding | None,
) -> None:
    """Replace the layers that are to be quantized, or that a file has so."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    made: dict[Tensor, QuantizedLayer] = {}
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            inner = isinstance(layer, Conv2d) and layer.in_channels > _COLOURS
            if not (inner or isinstance(layer, (Linear, Embedding))) or name in family.unquantized:
                continue
            item = stored.get(names[layer.weight])  # a new head stays plain, to be trained
            sensitive = isinstance(layer, Embedding) or name in _SENSITIVE
            weight: Any = made.get(layer.weight) or (
                item and _quantized(item, backend, scheme, sensitive=sensitive)
            )
            if weight is None:
                continue
            if isinstance(layer, Linear):
                made[layer.weight] = QuantizedLinear(weight, layer.bias)
            elif inner:
                made[layer.weight] = QuantizedConv2d(weight, layer)
            else:
                made[layer.weight] = QuantizedEmbedding(weight)
            setattr(parent, name, made[layer.weight])
            if owner is not None:  # at once, so that only one layer is ever whole
                owner.keep_shares(made[layer.weight].buffers())


def _filled(
    model: PretrainedModel,
    family: Family[Any],
    stored: dict[str, _Stored],
    backend: Backend,
    dtype: DType | None,
    scheme: str | None,
    group: Group | None = None,
) -> PretrainedModel:
    """`model` with its values. With a `group`, it is sharded over those ranks."""
    owner = Sharding(group) if group is not None and group.size > 1 else None
    outlined = set(_tensors(model).values())
    _quantize_layers(model, family, stored, backend, scheme, owner)
    usual = next(x.entry.dtype for x in stored.values() if x.entry.dtype in dtypes.FLOATS)
    for name, x in _tensors(model).items():
        if x not in outlined:
            continue
        item = stored.get(name)
        if x.dtype not in dtypes.FLOATS:
            count = 0 if item is None or isinstance(item.file, Header) else item.file.read(item.key)
            data = filled(backend, x.dtype, (), min(max(int(count), 0), 2**30))
        elif item is not None and owner and isinstance(x, Parameter) and owner.can_divide(x):
            data = _shared(item, x, backend, dtype, owner)
        elif item is not None:
            data = _plain(item, backend, dtype)
        else:
            data = filled(backend, usual if dtype is None else dtype, x.shape, 0)
            data = fill_normal(data, 0.02) if x.ndim > 1 else data
        x._become(data, tracked=isinstance(x, Parameter))
    keep_trainable(model, [name for name, _ in model.named_parameters() if name not in stored])
    if group is not None:
        group.distribute(model, shard=True)
    return model.eval()


def _from_gguf(
    path: PathLike, backend: Backend, dtype: DType | None, scheme: str | None, group: Group | None
) -> PretrainedModel:
    with GgufCheckpoint(path) as file:
        family = family_of(file.settings)
        config, stored = family.config(file.settings), _stored_tensors([file], family)
        model = _outline(file.path, family, config, stored)
        model.eos_token_ids = file.settings.ids("eos_token_id")
        has_tokenizer = "tokenizer.ggml.tokens" in file.given.values
        model._origin = Origin(gguf=os.path.abspath(file.path) if has_tokenizer else None)
        return _filled(model, family, stored, backend, dtype, scheme, group)


@labelled
def from_pretrained(
    name_or_folder: PathLike,
    *,
    device: Device | None = None,
    dtype: Any = None,
    quantize: str | None = None,
    revision: str | None = None,
    gguf_file: str | None = None,
    head: str | None = None,
    labels: int | Sequence[str] | None = None,
    shard: bool = False,
) -> PretrainedModel:
    """Load a model from a folder, a GGUF file or the Hugging Face Hub, in eval mode.

    A name that is not a folder is fetched with huggingface-hub, whose cache, login and
    `HF_HUB_OFFLINE` apply. A dry run reads only the config and the shapes of the tensors.

    - `dtype` is the float type of the weights. None keeps the checkpoint's type.
    - `quantize` is "int4", "nf4" or "int8". The linear layers and the token embedding are then
      quantized as they are read, and `dtype` applies to the rest. The quantized weights of a GGUF
      file stay as they are.
    - `revision` is a branch, tag or commit on the Hub.
    - `gguf_file` names one of the GGUF files in a repository or folder. Any part of a split model
      stands for all of them.
    - `head` gives the model another head than its checkpoint's, such as "none" for an encoder.
    - `labels`, a count or a list of names, gives it a new classifier to be trained.
    - `shard` loads it as `distribute(model, shard=True)` would leave it, but no rank ever holds
      more than its share. Every rank of `tl.distributed.init()` must then make the call.

    Raises `FormatError` for a corrupt or truncated file, absurd sizes, a shard outside the folder,
    a tensor that is missing, surplus or of the wrong shape, or tied weights that differ. Raises
    `UnsupportedError` for an unknown architecture, head, RoPE type or activation, for safetensors
    that are already quantized, and for weights that come only as a pickle. A model that cannot be
    found or fetched raises a `TensorlabError` that is also a `FileNotFoundError`. So does an
    optional file, such as `generation_config.json`, unless the Hub or its cache says there is none.

    >>> import tempfile
    >>> config = tl.models.GPTConfig(vocab_size=50, context=16, layers=1, heads=2, dim=8)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     tl.models.save_pretrained(tl.models.GPT(config), folder)
    ...     model = tl.from_pretrained(folder, dtype=tl.bfloat16)
    >>> model([[1, 2, 3]]).shape
    (1, 3, 50)
    """
    op = "from_pretrained"
    wanted = None if dtype is None else dtypes.as_dtype(op, dtype)
    if wanted is not None and wanted not in dtypes.FLOATS:
        raise DTypeError(f"{op}: dtype must be a float type, not {wanted.name}; or use quantize=")
    if quantize is not None:
        check_scheme(op, "quantize", quantize)
    other_head = head is not None or labels is not None
    group = init() if shard else None
    if other_head and (gguf_file is not None or is_gguf(name_or_folder)):
        raise InvalidValueError(f"{op}: a GGUF file has one head; leave out head and labels")
    where = located(name_or_folder, gguf_file, revision)
    if path := find_gguf(where, gguf_file, all_parts=True):
        _check_one_commit(where, group)
        return _from_gguf(path, get_backend(device), wanted, quantize, group)
    backend, source = get_backend(device), source_of(where, revision)
    config_path = source.path("config.json")
    _check_one_commit(source, group)
    settings, made = Settings(str(config_path), read_json(config_path)), {}
    if timm.is_timm(settings):
        if preprocessor := timm.preprocessor_settings(settings):
            made[companions.PREPROCESSOR[0]] = json_bytes(preprocessor)
        needs_labels = labels is None and head != "none" and backend.holds_data
        settings = timm.model_settings(settings, source, needs_labels=needs_labels)
    family, was_labelled = family_of(settings), heads.is_labelled(settings)
    if other_head:
        settings = heads.with_head(op, settings, family.heads, head, labels)
    same_task = labels is None and heads.is_labelled(settings) == was_labelled
    try:
        config = family.config(settings)
    except FormatError:  # many repositories of GGUF files have a config.json with next to nothing
        if source.gguf_files() and not (source.find(_SINGLE) or source.find(_INDEX)):
            raise source.missing(_SINGLE) from None
        raise
    ends = _end_tokens(source, settings, family) if config.head == heads.NEXT_TOKEN else None
    with ExitStack() as stack:
        files = _open_files(source, stack) if backend.holds_data else _headers(source, stack)
        stored = _stored_tensors(files, family)
        model = _outline(
            source.name,
            family,
            config,
            stored,
            other_head=other_head,
            new_labels=labels is not None,
        )
        _filled(model, family, stored, backend, wanted, quantize, group)
    if ends is not None:
        model.eos_token_ids = ends
    model._origin = Origin(
        source.name,
        json.dumps(settings.given),
        source.revision,
        same_task=same_task,
        commit=source.commit,
    )
    if backend.holds_data:  # now, because the folder or the network may be gone at the save
        found = companions.collect(source, config, same_task=same_task)
        model._origin = model._origin._replace(
            files=tuple((made | found.files).items()),
            unfetched_at=source.commit if found.error else None,
        )
    return model


def _check_one_commit(where: PathLike, group: Group | None) -> None:
    """Each rank asks the Hub or its own cache, and their shares must make one model."""
    if group is not None:
        commit = where.commit if isinstance(where, Source) else None
        group._check_same("the model's commit on the Hub; choose one with revision=", str(commit))


def _end_tokens(source: Source, settings: Settings, family: Family[Any]) -> tuple[int, ...]:
    file, key = companions.GENERATION, "eos_token_id"
    ends = Settings(f"{source.name}: {file}", source.settings(file)).ids(key)
    return ends or (settings.ids(key) if key in settings.given else family.ends)


def load_decoder(name_or_folder: PathLike, **options: Any) -> LanguageModel:
    """`from_pretrained`, for the commands that need a model which writes text."""
    model = from_pretrained(name_or_folder, **options)
    if not isinstance(model, LanguageModel) or model.config.head != heads.NEXT_TOKEN:
        raise UnsupportedError(
            f"{os.fspath(name_or_folder)} is a {type(model).__name__}, which does not write "
            f"text with the head {model.config.head!r}; "
            "this command needs a model such as GPT-2, Llama or Qwen"
        )
    return model
