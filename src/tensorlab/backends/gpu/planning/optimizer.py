"""Plans the ops on lists of tensors. A launch takes as many as its arguments have room for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorlab.backends.gpu.planning.elementwise import lowered, program_operands
from tensorlab.backends.gpu.planning.reductions import add_reduce
from tensorlab.backends.gpu.plans import ABSENT, PLANNERS, THREADS, Place, Plan, ceil_div
from tensorlab.core import dtypes
from tensorlab.core.dtypes import DType
from tensorlab.core.layout import dense
from tensorlab.runtime.contract.kernels import MOMENTS, StepScalars, members
from tensorlab.runtime.work import moved

_QUADS = 8  # for each thread
_MOST_SLOTS = 32


class _Slots(NamedTuple):
    """The tensors of one launch, as in slots.cl. Unused slots start after the last group."""

    types: dict[str, DType]
    places: dict[str, dict[str, Place]]  # by role, then by parameter
    sizes: dict[str, list[int]]
    groups: int
    settings: dict[str, int]


def _launches(
    plan: Plan,
    roles: Sequence[str],
    tensors: Sequence[tuple[int, Sequence[Place]]],
    scalars: int,
    sizes: int = 2,
) -> Iterator[_Slots]:
    """`tensors` has each one's size, and its buffer in each of the `roles`.

    The kernel has so many `scalars`, and so many `sizes` beside those of its slots.
    """
    room = _MOST_SLOTS
    while room > 1 and not plan.fits(room * len(roles) + 1, 2 * room + sizes, scalars):
        room -= 1
    alike: dict[tuple[DType, ...], list[tuple[int, Sequence[Place]]]] = {}
    for size, places in tensors:
        alike.setdefault(tuple(place.dtype for place in places), []).append((size, places))
    for stored, found in alike.items():
        unused = (0, [Place(ABSENT, dtype) for dtype in stored])
        for start in range(0, len(found), room):
            slots = [*found[start : start + room], *[unused] * room][:room]
            firsts = [0]
            for size, _ in slots:
                firsts.append(firsts[-1] + ceil_div(size, 4 * THREADS * _QUADS))
            yield _Slots(
                dict(zip(roles, stored, strict=True)),
                {
                    role: {f"{role}_{slot}": x[at] for slot, (_, x) in enumerate(slots)}
                    for at, role in enumerate(roles)
                },
                {"sizes": [size for size, _ in slots], "firsts": firsts[:-1]},
                firsts[-1],
                {"QUADS": _QUADS, "SLOTS": room},
            )


@PLANNERS.register("elementwise_each")
def plan_elementwise_each(plan: Plan) -> None:
    request, program = plan.request, lowered(plan.request.attrs)
    inputs = [(plan.input(at), x) for at, x in enumerate(request.inputs)]
    outputs = [(plan.output(at), x) for at, x in enumerate(request.outputs)]
    tensors = []
    for reads, writes in members(program, inputs, outputs):
        placed = [(place, (len(x.shape),)) for place, x in (*reads, *writes)]  # stride 0 or 1
        named = program_operands(
            program, dict(enumerate(placed[: len(reads)])), placed[len(reads) :]
        )
        tensors.append((writes[0][1].size, [*named.reads.values(), *named.writes.values()]))
    roles = [*named.reads, *named.writes]
    for slots in _launches(plan, roles, tensors, len(named.scalars), len(roles)):
        if slots.settings["SLOTS"] == 1:
            return
        plan.add(
            "elementwise_each",
            slots.groups,
            {name: place for role in named.reads for name, place in slots.places[role].items()},
            {name: place for role in named.writes for name, place in slots.places[role].items()},
            {**slots.sizes, **named.strides},
            scalars=named.scalars,
            types=slots.types,
            settings={"RANK": 1, **slots.settings},
            program=program,
            kind="elementwise",
        )


def _squares_launches(plan: Plan) -> list[_Slots]:
    tensors = [(x.size, [plan.input(at)]) for at, x in enumerate(plan.request.inputs)]
    return list(_launches(plan, "x", tensors, 0, sizes=3))


def _add_squares(plan: Plan, slots: _Slots, sums: Place, width: int = 1) -> None:
    plan.add(
        "sum_squares",
        slots.groups,
        slots.places["x"],
        {"out": sums},
        {**slots.sizes, "sums": width},
        types={"real": sums.dtype, **slots.types},
        settings=slots.settings,
    )


@PLANNERS.register("sum_squares", "sum_squares_pair")
def plan_sum_squares(plan: Plan) -> None:
    out, launches = plan.output(0), _squares_launches(plan)
    count, width = sum(slots.groups for slots in launches), plan.request.outputs[0].size
    sums = target = out if count == 1 else plan.temporary(out.dtype, count * width)
    for slots in launches:
        _add_squares(plan, slots, target, width)
        target = target._replace(offset=target.offset + slots.groups * width)
    if count > 1:
        add_reduce(plan, "sum", sums, dense(out.dtype, (1, count, width)), out)


@PLANNERS.register("sum_squares_each")
def plan_sum_squares_each(plan: Plan) -> None:
    out = plan.output(0)
    for slots in _squares_launches(plan):  # of one dtype, and so in order
        sums, firsts = plan.temporary(out.dtype, slots.groups), slots.sizes["firsts"]
        used = sum(size > 0 for size in slots.sizes["sizes"])
        _add_squares(plan, slots, sums)
        plan.add(
            "sum_slots",
            used,
            {"sums": sums},
            {"out": out},
            {"firsts": firsts, "ends": [*firsts[1:], slots.groups]},
            types={"real": out.dtype},
            settings={"SLOTS": len(firsts)},
            work=moved([dense(out.dtype, (slots.groups + used,))]),
        )
        out = out._replace(offset=out.offset + used)


@PLANNERS.register("optimizer_step", "mixed_step")
def plan_optimizer_step(plan: Plan) -> None:
    (control, *gradients), state = plan.request.inputs, plan.request.outputs
    count, moments = len(gradients), MOMENTS[plan.request.attrs]
    has_remainders = len(state) > (1 + moments) * count
    roles = "gpmv"[: 2 + moments] + "r" * has_remainders
    tensors = [
        (x.size, [plan.input(1 + at), *map(plan.output, range(at, len(state), count))])
        for at, x in enumerate(gradients)
    ]
    for slots in _launches(plan, roles, tensors, len(StepScalars._fields)):
        real = dtypes.float64 if dtypes.float64 in slots.types.values() else dtypes.float32
        plan.add(
            "optimizer_step",
            slots.groups,
            {"total_squares": plan.input(0, real), **slots.places["g"]},
            {name: place for role in roles[1:] for name, place in slots.places[role].items()},
            {**slots.sizes, "totals": 0 if control is None else control.size},
            optional=["total_squares"],
            scalars={name: (at, real) for at, name in enumerate(StepScalars._fields)},
            types={"real": real, "operand": slots.types["p"], **slots.types},
            settings={"MOMENTS": moments, "REMAINDERS": has_remainders, **slots.settings},
        )
