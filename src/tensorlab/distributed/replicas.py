"""Notices a write to the weights that only some ranks have made.

The ranks compare their counts of writes with each backward pass. Those may differ for harmless
reasons, as when a rank puts the old values back, so the weights themselves then decide.
"""

from __future__ import annotations

import weakref
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tensorlab.core.text import printable
from tensorlab.nn.module import Module
from tensorlab.runtime.interface import runtime_of

#: Of each weight by its name: the sum, the norm, and how far rounding may move either.
Summary: TypeAlias = dict[str, tuple[float, float, float]]

_DRIFT = 1e-4  # of a weight's norm. Ranks on unlike devices round their steps differently.


class Replica:
    """The parameters of a distributed model that each rank holds whole."""

    def __init__(self, model: Module) -> None:
        named = model.named_parameters()
        self._weights = {name: weakref.ref(x) for name, x in named if not x._buffer.is_sharded}

    def writes(self) -> int:
        return sum(x._buffer.version for ref in self._weights.values() if (x := ref()) is not None)

    def summary(self) -> Summary:
        """It is called between the launches of a step, where no op may run."""
        found = {}
        for name, ref in self._weights.items():
            if (x := ref()) is not None and x.size:
                memory = np.empty(x._buffer.nbytes // x.dtype.itemsize, x.dtype)
                runtime_of(x.device).stage([(x._buffer, 0)], [memory], to_host=True)
                strides = [n * memory.itemsize for n in x._layout.strides]
                values = np.ndarray(x.shape, x.dtype, memory, x._offset * memory.itemsize, strides)
                with np.errstate(all="ignore"):
                    wide = values.astype(np.float64)
                    total, norm = float(wide.sum()), float(np.linalg.norm(wide))
                rounding = float(ml_dtypes.finfo(x.dtype).eps)  # type: ignore[no-untyped-call]
                found[name] = total, norm, max(rounding, _DRIFT) * norm
        return found


def difference(everyones: list[dict[Any, Summary]]) -> str | None:
    """Which weight differs, given each rank's summaries of its models."""
    for rank, models in enumerate(everyones):
        for key in sorted(models.keys() & everyones[0].keys()):
            for name, (*theirs, room) in models[key].items():
                *first, _ = everyones[0][key].get(name, (*theirs, room))
                if not np.allclose(theirs, first, 0, np.nan_to_num(room), equal_nan=True):
                    return (
                        f"{printable(name)} differs between ranks 0 and {rank}, after a write that "
                        "not all ranks have made; make it on every rank, or call "
                        "group.broadcast(model) after it"
                    )
    return None
