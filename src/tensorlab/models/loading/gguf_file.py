"""Reads the header and the tensors' bytes of a GGUF file, believing none of its counts.

The `gguf` package names the types. Its own reader is not used: it makes several arrays for each
token of the vocabulary, and follows any count that a header claims.
"""

from __future__ import annotations

import itertools
import math
import mmap
import os
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from tensorlab.core.dtypes import Array
from tensorlab.core.errors import FormatError, InvalidValueError, UnsupportedError
from tensorlab.io.atomic import PathLike
from tensorlab.models.loading.hub_config import Settings
from tensorlab.models.loading.source import ModelNotFoundError, optional_module, source_of

_MAGIC = b"GGUF"
_MAX_HEADER = 256 * 2**20  # bytes
_MAX_ENTRIES = 2**16  # of settings, and of tensors
_MAX_STRINGS = 2**22  # in all lists together
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _LIST = 8, 9
_LENGTH = struct.Struct("<Q")
_PART = re.compile(r"(.*)-[0-9]{5}-of-(?!0{5})([0-9]{5})\.gguf", re.DOTALL)


def is_gguf(name: Any) -> bool:
    """Whether `name` is meant as a GGUF file: by its suffix, or else by its first bytes."""
    if not isinstance(name, (str, os.PathLike)) or os.path.isdir(path := os.path.expanduser(name)):
        return False
    if (named := path.lower().endswith(".gguf")) or not os.path.isfile(path):
        return named
    with open(path, "rb") as file:
        return file.read(4) == _MAGIC


def part_names(name: str) -> list[str]:
    """All the files of a model, from the name of one, as llama-gguf-split numbers them."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(int(match[2]))]


def located(name: PathLike, gguf_file: str | None, revision: str | None) -> PathLike:
    """A GGUF file's path, or else a `Source`, whose files are of one commit for all who read it."""
    return name if gguf_file is None and is_gguf(name) else source_of(name, revision)


def find_gguf(name: PathLike, gguf_file: str | None, *, all_parts: bool) -> str | None:
    """The path of the GGUF file that is meant, if one is. Of a split model, it is the first part.

    That part has the settings and the tokenizer. `all_parts` fetches the others too. `name` is the
    result of `located`.
    """
    if gguf_file is None:
        if not is_gguf(name):
            return None
        first = part_names(os.fspath(name))[0]
        return first if os.path.isfile(os.path.expanduser(first)) else os.fspath(name)
    if not isinstance(gguf_file, str) or re.search(r"^/|[\\:\0]|(^|/)\.\.(/|$)|^$", gguf_file):
        raise InvalidValueError(f"gguf_file must name a file of the model's, not {gguf_file!r}")
    source = source_of(name, None)
    paths = [source.path(part) for part in part_names(gguf_file)[: None if all_parts else 1]]
    return os.fspath(paths[0])


class Strings(NamedTuple):
    """Where a list of strings lies. Only a tokenizer needs them, so they stay in the file."""

    start: int
    end: int
    length: int


class GgufTensor(NamedTuple):
    kind: str  # such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # in NumPy's order
    start: int
    nbytes: int


class GgufFile:
    """`values` are the settings, with lists of numbers as arrays, and `tensors` are by name."""

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        if not os.path.isfile(os.path.expanduser(path)):
            raise ModelNotFoundError(
                f"there is no file {self.path!r}; give a GGUF file's path, or a repository "
                "on the Hub with gguf_file="
            )
        self.package = optional_module("gguf", "a GGUF file")
        self._file = open(os.path.expanduser(path), "rb")  # noqa: SIM115
        self._later_parts: list[GgufFile] = []
        self._holders: dict[str, GgufFile] = {}  # of the tensors that those have
        try:
            if self._file.read(4) != _MAGIC:
                raise self.refused("this is not a GGUF file; if it is a download, fetch it again")
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header = _Header(self, data)
            self.values, self.tensors = header.values, header.tensors
            # A list where one number belongs is then refused like any other wrong value.
            plain = {k: [...] if isinstance(x, np.ndarray) else x for k, x in self.values.items()}
            self.given = Settings(self.path, plain)
            self._describe()
        except BaseException:
            self.__exit__()
            raise

    def _describe(self) -> None:
        """For a subclass to read more. If that fails, the file is closed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for file in (self, *self._later_parts):
            file._file.close()

    def _join_parts(self) -> None:
        """Take in the tensors of the other files, if this is the first of a split model."""
        count, names = self.given.size("split.count", default=1, minimum=0), part_names(self.path)
        if count < 2:
            return
        if len(names) != count:
            raise self.refused(
                f"this is one part of {count}, which must keep their names, such as "
                f"model-00001-of-{count:05}.gguf"
            )
        for number, name in enumerate(names):
            if not os.path.isfile(os.path.expanduser(name)):
                raise ModelNotFoundError(f"the model has {count} parts, and {name} is missing")
            part = self
            if number:
                self._later_parts.append(part := GgufFile(name))
            place = [part.given.values.get(f"split.{key}") for key in ("no", "count")]
            if place != [number, count]:
                raise part.refused(f"this is not part {number + 1} of {count}")
            if number:
                if twice := self.tensors.keys() & part.tensors.keys():
                    raise part.refused(f"{min(twice)!r} is in an earlier part too")
                self.tensors |= part.tensors
                self._holders |= dict.fromkeys(part.tensors, part)

    def refused(self, problem: str) -> FormatError:
        return FormatError(f"{self.path}: {problem}")

    def _bytes(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        data = self._file.read(count)
        if len(data) < count:
            raise self.refused("the file was truncated while it was being read")
        return data

    def row_bytes(self, name: str, rows: range) -> Array:
        """uint8 [rows, bytes]. A row of a vector is one number."""
        tensor = self.tensors[name]
        width = tensor.nbytes // tensor.shape[0]
        file = self._holders.get(name, self)
        data = file._bytes(tensor.start + rows.start * width, len(rows) * width)
        return np.frombuffer(data, np.uint8).reshape(len(rows), width)

    def strings(self, key: str) -> Iterator[bytes]:
        found = self.values.get(key)
        if not isinstance(found, Strings):
            raise self.refused(f"{key} must be a list of strings")
        data, at = self._bytes(found.start, found.end - found.start), 0
        for _ in range(found.length):
            start = at + 8
            at = start + _LENGTH.unpack_from(data, at)[0]
            yield data[start:at]


class _Header:
    """One pass over a header, in which each count is checked before it is used."""

    def __init__(self, file: GgufFile, data: mmap.mmap) -> None:
        self._file, self._data, self._at, self._strings = file, data, 4, 0
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise UnsupportedError(f"{file.path}: {kind} is not supported; tensorlab reads 2 and 3")
        tensors, values = (self._count(what, _MAX_ENTRIES) for what in ("tensors", "settings"))
        self.values: dict[str, Any] = {}
        for _ in range(values):
            key = self._new_name(self.values)
            self.values[key] = self._value(key, self._number("I"))
        self.tensors: dict[str, GgufTensor] = {}
        for _ in range(tensors):
            name = self._new_name(self.tensors)
            self.tensors[name] = self._tensor(name)
        self._place_tensors()

    def _take(self, count: int) -> int:
        """Steps over `count` bytes, and returns where they start."""
        start, self._at = self._at, self._at + count
        if self._at > min(len(self._data), _MAX_HEADER):
            raise self._file.refused(
                f"the file is truncated or corrupt: its header claims to reach byte {self._at:,} "
                f"of {len(self._data):,}, and may take {_MAX_HEADER >> 20} MiB"
            )
        return start

    def _number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self._take(struct.calcsize(code)))[0]

    def _count(self, what: str, most: int) -> int:
        count: int = self._number("Q")
        if count > most:
            raise self._file.refused(f"the header is corrupt: it claims {count:,} {what}")
        return count

    def _text(self) -> str:
        start = self._take(self._number("Q"))
        return self._data[start : self._at].decode(errors="replace")

    def _new_name(self, known: dict[str, Any]) -> str:
        name = self._text()
        if len(name) > 1024 or name in known:
            raise self._file.refused(f"the header is corrupt: {name[:64]!r} is too long or repeats")
        return name

    def _value(self, key: str, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._text()
        item = self._number("I") if kind == _LIST else None
        if item in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[item]}")
            start = self._take(self._count(f"numbers in {key!r}", _MAX_STRINGS) * dtype.itemsize)
            return np.frombuffer(self._data[start : self._at], dtype)
        if item != _STRING:
            raise self._file.refused(f"the header is corrupt: {key!r} has no known type")
        length = self._count(f"strings in {key!r}", _MAX_STRINGS - self._strings)
        self._strings += length
        start = end = self._at
        try:
            for _ in range(length):
                end += 8 + _LENGTH.unpack_from(self._data, end)[0]
        except (struct.error, OverflowError):
            end += 8  # which is past the file's end
        self._take(end - start)
        return Strings(start, end, length)

    def _tensor(self, name: str) -> GgufTensor:
        package, rank = self._file.package, self._number("I")
        if not 1 <= rank <= 4:
            raise self._file.refused(f"the header is corrupt: {name!r} claims {rank} dimensions")
        shape = tuple(self._number("Q") for _ in range(rank))[::-1]
        code, offset = self._number("I"), self._number("Q")
        if code not in package.GGML_QUANT_SIZES:
            raise UnsupportedError(f"{self._file.path}: {name!r} has the unknown type {code}")
        kind, (block, size) = package.GGMLQuantizationType(code), package.GGML_QUANT_SIZES[code]
        if 0 in shape or shape[-1] % block or (rank == 1 and block > 1):
            raise self._file.refused(f"{name!r} cannot be {kind.name} with the shape {shape}")
        return GgufTensor(kind.name, shape, offset, math.prod(shape) // block * size)

    def _place_tensors(self) -> None:
        """Makes each start absolute. No two may share bytes, so the file bounds their total."""
        alignment = self.values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._file.refused("general.alignment must be a power of two")
        first = self._at + -self._at % alignment
        for name, tensor in self.tensors.items():
            self.tensors[name] = tensor._replace(start=first + tensor.start)
            if (end := first + tensor.start + tensor.nbytes) > len(self._data):
                raise self._file.refused(
                    f"the file is truncated or corrupt: {name!r} would end at byte {end:,} "
                    f"of {len(self._data):,}"
                )
            if tensor.start % alignment:
                raise self._file.refused(f"the header is corrupt: {name!r} is not aligned")
        ordered = sorted(self.tensors.items(), key=lambda item: item[1].start)
        for (name, a), (other, b) in itertools.pairwise(ordered):
            if a.start + a.nbytes > b.start:
                raise self._file.refused(f"the header is corrupt: {name!r} overlaps {other!r}")
