"""All that a backend in another package needs.

`Backend` says what to supply, and `tensorlab.backends.kernels` what each request means. A subclass
states the `contract_version` that it was written for.
"""

from tensorlab.backends.base import CONTRACT_VERSION, Backend
from tensorlab.backends.kernels import PRIMITIVES, Indexing, Kernel, Launch, Request, bad_index
from tensorlab.core.dtypes import compute_type
from tensorlab.core.errors import BackendUnavailableError
from tensorlab.core.layout import Layout
from tensorlab.core.program import Program, Step

__all__ = [
    "CONTRACT_VERSION",
    "PRIMITIVES",
    "Backend",
    "BackendUnavailableError",
    "Indexing",
    "Kernel",
    "Launch",
    "Layout",
    "Program",
    "Request",
    "Step",
    "bad_index",
    "compute_type",
]
