"""A planner that disagrees with a C struct is stopped before any kernel reads it."""

import pytest

from tensorlab.backends.cpu.backend import default_target
from tensorlab.backends.cpu.structs import fill
from tensorlab.runtime.contract.kernels import Request

MANY = {"totals": 1, "has_remainders": 0, "moments": 3, "task_elements": 2, "count": 1}


def test_fields_are_laid_out_in_the_order_of_the_declaration():
    member = fill("Member", gradient_dtype=6, dtype=5, end=4)
    many = fill("Many", member=[member, member], **MANY)
    assert many.words == [1, 2, 3, 0, 1, 4, 5, 6, 4, 5, 6]


@pytest.mark.parametrize(
    ("struct", "values", "message"),
    [
        ("Limit", {"tasks": 1}, r"missing fields \['count'\]"),
        ("Limit", {"tasks": 1, "count": 1, "size": 1}, r"unknown fields \['size'\]"),
        ("Addend", {"position": 0, "stride": (1, 2, 3)}, "stride holds 4 values, got 3"),
        ("Many", {**MANY, "member": [1]}, "type Member"),
    ],
)
def test_a_mismatch_is_refused(struct, values, message):
    with pytest.raises(TypeError, match=message):
        fill(struct, **values)


def test_a_kernel_takes_only_its_own_struct():
    plan = fill("Limit", tasks=1, count=1)
    with pytest.raises(TypeError, match="gemm takes the struct Gemm, not Limit"):
        default_target().kernel("gemm", Request("gemm", (), (), None), plan)
