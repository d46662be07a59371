"""Spots the usual mistakes in a profile."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tensorlab.core.stats import format_bytes
from tensorlab.core.text import printable
from tensorlab.engine.origins import Origin
from tensorlab.profiling.charging import place
from tensorlab.profiling.recorder import Account

_Kind: TypeAlias = Literal["repeated_read", "repeated_upload", "host_fallback", "growing_memory"]

_OFTEN = 3
_MANY_BUFFERS = 8
# These are meant to move or keep many tensors in one call.
_WHOLESALE = ("save", "load", "to", "from_pretrained", "deepcopy", "backward", "optimizer_step")
_WHOLESALE_ENDINGS = (".__init__", "_checkpoint", "state_dict")


@dataclass(frozen=True)
class Advice:
    """A likely mistake at one line."""

    kind: _Kind
    filename: str
    lineno: int
    message: str

    def __str__(self) -> str:
        return f"{place(self.filename, self.lineno)}: {self.message}"


def find_advice(accounts: Mapping[Origin, Account], allocations: int) -> list[Advice]:
    """What is worth pointing out in a profile that saw `allocations` allocations."""
    sums: dict[tuple[str, int, str], Counter[str]] = defaultdict(Counter)
    for origin, account in accounts.items():
        if origin.op in _WHOLESALE or origin.op.endswith(_WHOLESALE_ENDINGS):
            continue
        total = sums[origin[:3]]
        total.update(account.counts, repeats=account.repeats)
        if not origin.op.endswith("_backward") and _is_growing(account, allocations):
            total.update(kept=account.counts["live_buffers"], size=account.counts["live_bytes"])
    return [
        Advice(kind, filename, lineno, message)
        for (filename, lineno, op), total in sorted(sums.items())
        for kind, message in _mistakes(printable(op), total)
    ]


def _is_growing(account: Account, allocations: int) -> bool:
    """Whether its buffers piled up over much of the profile, to the end. Set-up does neither."""
    return (
        account.counts["live_buffers"] >= _MANY_BUFFERS
        and account.last_growth - account.first_growth >= allocations / 3
        and account.last_growth >= allocations * 3 / 4
    )


def _mistakes(op: str, total: Counter[str]) -> Iterator[tuple[_Kind, str]]:
    reads, uploads = total["device_to_host_transfers"], total["host_to_device_transfers"]
    if total["host_fallbacks"]:  # which explains its transfers too
        yield (
            "host_fallback",
            f"host fallback: {op} went through the host {_times(total['host_fallbacks'])}. "
            "Write the function with @tl.elementwise",
        )
    else:
        if reads >= _OFTEN:
            yield (
                "repeated_read",
                f"read inside a loop: {op} copied to the host {_times(reads)}, and a GPU stalls "
                "for each. Keep the value on the device and read it less often",
            )
        if total["repeats"] >= max(_OFTEN - 1, uploads / 2):
            yield (
                "repeated_upload",
                f"same data uploaded again: {total['repeats']:,} of the {uploads:,} uploads by "
                f"{op} repeat an earlier one. Upload it once, outside the loop",
            )
    if total["kept"]:
        yield (
            "growing_memory",
            f"live buffers keep growing: {total['kept']:,} results of {op} "
            f"({format_bytes(total['size'])}) are still held. Look for a list of tensors, or a "
            "running total that needs detach()",
        )


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
