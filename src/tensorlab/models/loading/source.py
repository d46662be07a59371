"""Finds a model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import importlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tensorlab.core.errors import DTypeError, FormatError, TensorlabError, UnsupportedError
from tensorlab.io.atomic import PathLike

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MAX_JSON = 64 * 2**20


class ModelNotFoundError(TensorlabError, FileNotFoundError):
    """A model, or a file that it needs, is not there or cannot be fetched."""


class Origin(NamedTuple):
    """What a loaded model keeps as `_origin`, for the files that it is saved in."""

    name: str | None = None
    # config.json as text, which a walk over a module does not enter. Release 0.1.0 pickled pairs.
    settings: str | tuple[tuple[str, Any], ...] = ()
    revision: str | None = None
    files: tuple[tuple[str, bytes], ...] = ()  # of the tokenizer and the like, by name
    unfetched_at: str | None = None  # the Hub's commit, if some of those could not be fetched
    same_task: bool = True  # whether the head still does what the checkpoint's did
    gguf: str | None = None  # the file that has its tokenizer
    commit: str | None = None  # on the Hub

    @property
    def values(self) -> dict[str, Any]:
        return dict(json.loads(self.settings) if isinstance(self.settings, str) else self.settings)


def optional_module(name: str, purpose: str, *, package: str | None = None) -> Any:
    """Import a package of the `models` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = package or name.partition(".")[0].replace("_", "-")
        raise UnsupportedError(
            f"{purpose} needs {package} ({error}). Fix: pip install {package}"
        ) from None


class Source:
    """A folder, or else a name on the Hub, whose files are fetched when they are asked for.

    Retries, offline mode and the cache are those of huggingface-hub.
    """

    def __init__(self, name_or_folder: PathLike, *, revision: str | None = None) -> None:
        if not isinstance(revision, (str, type(None))):
            raise DTypeError(f"revision names a branch, a tag or a commit; got {revision!r}")
        if not isinstance(name_or_folder, (str, os.PathLike)):
            kind = type(name_or_folder).__name__
            raise DTypeError(f"a model is given by its name or its folder, not by a {kind}")
        self.name = os.fspath(name_or_folder)
        path = Path(os.path.expanduser(self.name))
        self.folder = path if self.name and os.path.isdir(path) else None
        if self.folder is None and os.path.isfile(path):
            raise ModelNotFoundError(f"{self.name} is a file; give the folder with config.json")
        is_name = isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(self.name)
        if self.folder is None and not is_name:
            raise ModelNotFoundError(f"{self.name!r} is neither a folder nor a name on the Hub")
        self.revision = revision
        self.commit: str | None = None  # that of the first file, which all later ones share

    def __fspath__(self) -> str:
        """Loaders take a source in place of its name. They then share its commit."""
        return self.name

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A tokenizer pickled by release 0.1.0 has these two attributes under private names."""
        vars(self).update(folder=state.get("_folder"), revision=state.get("_revision"))
        vars(self).update({"commit": None} | state)

    def find(self, file: str, *, cached_only: bool = False) -> Path | None:
        """The path of `file`, or None if the model is known to have no such file.

        A file that could not be fetched raises, because the results may depend on it.
        """
        if self.folder is not None:
            return self.folder / file if os.path.isfile(self.folder / file) else None
        hub = self._client()
        try:
            return self._fetch(hub, file, cached_only)
        except Exception as error:  # the Hub's client raises those of several libraries
            raise self._failure(hub, file, error) from None

    def _client(self) -> Any:
        return optional_module("huggingface_hub", f"loading {self.name!r}, which is no folder,")

    def _fetch(self, hub: Any, file: str, cached_only: bool) -> Path | None:
        # A commit never changes, so what the cache says of one needs no request.
        if self.commit and (known := self._cached(hub, file)):
            return Path(known) if isinstance(known, str) else None
        path, commit = self._download(hub, file, self.revision, cached_only)
        self.commit = self.commit or commit
        if commit not in (None, self.commit):  # the branch has moved on since the first file
            path, _ = self._download(hub, file, self.commit, cached_only)
        return path

    def _download(
        self, hub: Any, file: str, revision: str | None, cached_only: bool
    ) -> tuple[Path | None, str | None]:
        """The file if there is one, and the commit that this holds for, if the Hub names it."""
        try:
            found = hub.hf_hub_download(
                self.name, file, revision=revision, local_files_only=cached_only
            )
        except hub.errors.LocalEntryNotFoundError as error:  # also raised for most HTTP errors
            # A mirror's 404 may lack the header by which the client knows "no such file".
            if _status(error) == 404:
                return None, None
            if (known := self._cached(hub, file)) and not isinstance(known, str):
                return None, None
            raise
        except hub.errors.EntryNotFoundError as error:
            return None, error.response.headers.get("X-Repo-Commit")
        return Path(found), Path(found).parents[file.count("/")].name

    def _cached(self, hub: Any, file: str) -> object:
        """A path, some other true value if the cache knows that there is no such file, or None."""
        revision = self.commit or self.revision
        known = hub.try_to_load_from_cache(self.name, file, revision=revision)
        # A download of a whole repository keeps its listing, from huggingface-hub's later versions.
        if known is None and hasattr(hub, "get_cached_repo_tree"):
            with suppress(hub.errors.CachedRepoTreeNotFoundError):
                listed = hub.get_cached_repo_tree(self.name, revision=revision)
                return all(x.path != file for x in listed) or None
        return known

    def _failure(self, hub: Any, what: str, error: Exception) -> ModelNotFoundError:
        status, reason = _status(error), " ".join(str(error.__cause__ or error).split())[:300]
        at = "" if self.revision is None else f" at revision {self.revision!r}"
        if status is not None:
            is_refusal = status in (401, 403, 404)
            advice = "check the name, your login and your access" if is_refusal else "try later"
            problem = f"the Hub answered {status} for {what}{at}; {advice}"
        elif isinstance(error, (hub.errors.LocalEntryNotFoundError, ConnectionError)):
            problem = (
                f"its {what}{at} is not in the download cache, and the Hub cannot be reached; "
                "check the name, the network and HF_HUB_OFFLINE"
            )
        else:
            problem = f"its {what}{at} could not be fetched from the Hub"
        return ModelNotFoundError(f"{self.name!r} is no folder, and {problem} ({reason})")

    def files(self) -> list[str]:
        """The names of all the model's files. For a name on the Hub, this needs the network."""
        if self.folder is not None:
            found = (x for x in self.folder.rglob("*") if x.is_file())
            return sorted(x.relative_to(self.folder).as_posix() for x in found)
        hub = self._client()
        try:
            return sorted(
                hub.HfApi().list_repo_files(self.name, revision=self.commit or self.revision)
            )
        except Exception as error:
            raise self._failure(hub, "list of files", error) from None

    def has_any(self, files: tuple[str, ...]) -> bool:
        """Whether a folder has one of `files`. Nothing is fetched to find out."""
        return self.folder is not None and any(map(self.find, files))

    def gguf_files(self) -> list[str]:
        """For an error's advice, so a listing that fails gives none."""
        if self.folder is not None:
            found = (x for pattern in ("*.gguf", "*/*.gguf") for x in self.folder.glob(pattern))
            return sorted(x.relative_to(self.folder).as_posix() for x in found)
        with suppress(ModelNotFoundError):
            return [name for name in self.files() if name.endswith(".gguf")]
        return []

    def missing(self, what: str) -> ModelNotFoundError:
        """The error for a file that `find` did not find."""
        where = self.name if self.folder else f"{self.name!r} is no folder, and on the Hub it"
        # The first part of a split model stands for the others.
        names = [x for x in self.gguf_files() if not re.search(r"-(?!00001)\d{5}-of-\d{5}\.", x)]
        listed = ", ".join(map(repr, names[:50])) + ", ..." * (len(names) > 50)
        advice = f"; choose one of its GGUF files with gguf_file= or --gguf-file: {listed}"
        return ModelNotFoundError(f"{where} has no {what}{advice if names else ''}")

    def path(self, file: str) -> Path:
        found = self.find(file)
        if found is None:
            raise self.missing(file)
        return found

    def settings(self, file: str) -> dict[str, Any]:
        """The contents of a JSON file that the model may lack."""
        found = self.find(file)
        return {} if found is None else read_json(found)


def source_of(name_or_folder: PathLike, revision: str | None) -> Source:
    if isinstance(name_or_folder, Source):
        return name_or_folder
    return Source(name_or_folder, revision=revision)


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the Hub's client, if the Hub answered."""
    responses = (getattr(x, "response", None) for x in (error, error.__cause__))
    return next((x.status_code for x in responses if x is not None), None)


def json_bytes(values: dict[str, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"


def read_json(path: Path, kind: type = dict) -> Any:
    if path.stat().st_size > _MAX_JSON:
        raise FormatError(f"{path}: {path.stat().st_size} bytes are too many for settings")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: this is not valid JSON ({error})") from None
    if not isinstance(value, kind):
        wanted = "object" if kind is dict else "list"
        raise FormatError(f"{path}: expected a JSON {wanted}, got a {type(value).__name__}")
    return value
