"""The shapes of a model on the Hub, without its weights."""

from __future__ import annotations

from typing import NamedTuple

from tensorlab.io.safetensors import DTYPES, Entry
from tensorlab.models.loading.source import Source, optional_module


class Header(NamedTuple):
    """What a `Reader` knows before it reads a tensor."""

    path: str
    entries: dict[str, Entry]


def hub_headers(source: Source) -> list[Header] | None:
    """None for a folder, or if the Hub does not give them; opening the files then says why."""
    if source.folder is not None:
        return None
    hub = optional_module("huggingface_hub", f"loading {source.name!r}, which is no folder,")
    try:
        revision = source.commit or source.revision
        files = hub.get_safetensors_metadata(source.name, revision=revision).files_metadata
        return [
            Header(
                f"{source.name}/{name}",
                {
                    key: Entry(DTYPES[x.dtype], tuple(x.shape), *x.data_offsets)
                    for key, x in file.tensors.items()
                },
            )
            for name, file in files.items()
        ]
    except Exception:  # the Hub's client raises those of several libraries
        return None
