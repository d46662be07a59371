"""`tensorlab devices`: what works on this machine, and how to mend what does not."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tensorlab.backends.factories import GPUS
from tensorlab.backends.registry import BackendInfo, create_backend, list_backends
from tensorlab.core.errors import BackendUnavailableError
from tensorlab.core.stats import format_bytes
from tensorlab.core.text import printable


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON list.")] = False,
) -> None:
    """Run a kernel on every backend, and show its device or what it lacks."""
    rows = [row for info in list_backends() for row in _devices(info)]
    real = {row["name"] for row in rows if row["available"] and not row["is_emulator"]}
    chosen = next((name for name in GPUS if name in real), "cpu")
    for row in rows:
        row["auto"] = row["name"] == chosen
    print(json.dumps(rows) if as_json else "\n".join(map(printable, _lines(rows))))


def _devices(info: BackendInfo) -> Iterator[dict[str, Any]]:
    """A row for the backend, and one for each further GPU that it can open."""
    if not info.available:
        yield _missing(info.name, info.reason, info.fix)
        return
    for index in range(64 if info.name in GPUS else 1):
        name = f"{info.name}:{index}" if index else info.name
        try:
            backend = create_backend(name, strict=True)
        except BackendUnavailableError as error:
            if index == 0:
                yield _missing(name, error.reason, error.fix)
            return
        yield _missing(name, None, None) | {
            "available": True,
            "device_name": backend.device_name,
            "total_memory": backend.total_memory,
            "is_emulator": backend.is_emulator,
        }


def _missing(name: str, reason: str | None, fix: str | None) -> dict[str, Any]:
    unknown = dict.fromkeys(("device_name", "total_memory", "is_emulator"))
    return {"name": name, "available": False, **unknown, "reason": reason, "fix": fix}


def _lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    width = max(len("backend"), *(len(row["name"]) for row in rows))
    yield f"{'backend':<{width}}  kernel ran  device"
    for row in rows:
        if row["available"]:
            memory = row["total_memory"] and format_bytes(row["total_memory"])
            emulator = row["is_emulator"] and "software emulator"
            facts = (row["device_name"], memory, emulator, row["auto"] and "chosen by auto")
            yield f"{row['name']:<{width}}  yes         {', '.join(filter(None, facts))}"
        else:
            first, *rest = row["reason"].splitlines() or [""]
            yield f"{row['name']:<{width}}  no          {first}"
            for line in [*rest, *([f"fix: {row['fix']}"] if row["fix"] else [])]:
                yield " " * (width + 14) + line
