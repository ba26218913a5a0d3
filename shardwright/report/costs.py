"""Where a stage's time goes: by op, by what its collectives carry, and by mesh axis.

An op's compute and the collectives' exposed time add up to the step, with any pipeline bubble.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from costmodel.collectives import SEND, Collective
from costmodel.layout import Axes
from costmodel.units import format_bytes
from planner.graph.kinds import EXPERTS
from planner.plan.program import Event, PlanData, Program
from planner.plan.words import axes_text, kind_text, printable
from shardwright.report.details import weight_chain
from shardwright.report.outline import Outline

_MOST_COSTS = 8


class CostRow(NamedTuple):
    """A row of a table of costs. `op` is the index of the op that it leads to."""

    name: str
    op: int | None
    repeats: int
    time_s: float  # for collectives, exposed
    overlapped_s: float = 0.0
    what: str = ""  # of collectives: their kind, what they carry and their axes
    size: str = ""
    is_rest: bool = False


def roles(plan: PlanData, outline: Outline) -> list[str]:
    """For each op, the name that it shares with its like in all blocks, as `layers.*.up:linear#1`.

    Unlike `Outline.leader`, that doesn't depend on the blocks' stages, splits or memory options.
    """
    names = {leader: outline.name(twins) for leader, twins in outline.twins.items()}
    found = [names[leader] for leader in outline.leader]
    for path, ops in plan.ops_by_block.items():
        star = f"{path.rpartition('.')[0]}.*".lstrip(".")
        for op in ops if path else ():
            found[outline.index[op.name]] = printable(star + op.name[len(path) :])
    return found


def costliest_ops(plan: PlanData, outline: Outline) -> list[CostRow]:
    """Ranks the slowest stage's ops by their compute and local copies."""
    names, alike = roles(plan, outline), defaultdict[str, dict[int, float]](dict)
    for event in _events(plan.program):
        if event.op and not event.collective:
            op = outline.index[event.op]
            alike[names[op]][op] = alike[names[op]].get(op, 0.0) + event.time_s
    return _largest(
        CostRow(name, min(ops), len(ops), sum(ops.values())) for name, ops in alike.items()
    )


def costliest_collectives(plan: PlanData, outline: Outline) -> list[CostRow]:
    """Ranks the slowest stage's collectives by exposed time.

    A row has all calls of one kind, cargo and axes, and names the op with the most of their time.
    """
    names, alike = roles(plan, outline), defaultdict[str, list[Event]](list)
    for event in _events(plan.program):
        if call := event.collective:
            cargo = _cargo(plan.program, event.op, call)
            where = f" on {axes_text(call.axes)}" * bool(call.axes)
            alike[f"{kind_text(call.kind)} of {cargo}{where}"].append(event)
    costs = []
    for what, events in alike.items():
        by_role, first = defaultdict[str, float](float), dict[str, int]()
        for event in (event for event in events if event.op):
            op = outline.index[event.op]
            by_role[names[op]] += event.time_s
            first.setdefault(names[op], op)
        name = max(by_role, key=by_role.__getitem__, default="")
        sizes = sorted(event.collective.bytes for event in events if event.collective)
        size = " to ".join(dict.fromkeys(map(format_bytes, (sizes[0], sizes[-1]))))
        count = sum(event.runs for event in events)
        costs.append(CostRow(name, first.get(name), count, *_times_s(events), what, size))
    return _largest(costs)


def collectives_by_axes(program: Program) -> dict[Axes, tuple[float, float]]:
    """The slowest stage's exposed and overlapped time, by the axes that its collectives span."""
    alike = defaultdict(list)
    for event in _events(program):
        if event.collective:
            alike[event.collective.axes].append(event)
    return {axes: _times_s(alike[axes]) for axes in sorted(alike, key=lambda x: (not x, len(x), x))}


def purpose_text(call: Collective) -> str:
    """What a collective that belongs to no op carries."""
    if call.kind == SEND:
        return (
            "gradients for the previous stage"
            if call.backward
            else "activations for the next stage"
        )
    if not call.axes:
        return "the loss and any tied weights' gradients"
    return "gradient buckets" if call.backward else "the loss"


def _cargo(program: Program, name: str, call: Collective) -> str:
    """What one of this op's collectives carries."""
    if not name:
        return purpose_text(call)
    op = program.by_name[name]
    if op.kind == EXPERTS and call in op.exchanges:
        return "the experts' tokens"
    makers = [edge.op for edge in op.inputs] + [name] * len(op.outputs)
    carried = [
        (own.bytes == call.bytes, edge.coalesced, maker)
        for maker, edge in zip(makers, op.edges, strict=True)
        for reshard in edge.reshards
        if (own := reshard.collective(call.backward)) and own.axes == call.axes
        if own.kind == call.kind
    ]
    maker = max(carried)[-1] if carried and call not in op.exchanges else name
    tensors = "weights" if weight_chain(program, maker) else "activations"
    return tensors + "' gradients" * call.backward


def _events(program: Program) -> Sequence[Event]:
    return program.stages[program.slowest].events


def _times_s(events: Sequence[Event]) -> tuple[float, float]:
    return sum(event.time_s for event in events), sum(event.overlapped_s for event in events)


def _largest(costs: Iterable[CostRow]) -> list[CostRow]:
    """The costliest rows, and one for all the rest, so that the table still adds up."""
    ranked = sorted(costs, key=lambda cost: -cost.time_s)
    if len(ranked) > _MOST_COSTS + 1:
        rest = ranked[_MOST_COSTS:]
        count = sum(cost.repeats for cost in rest)
        times_s = sum(cost.time_s for cost in rest), sum(cost.overlapped_s for cost in rest)
        ranked[_MOST_COSTS:] = [CostRow("all the rest", None, count, *times_s, is_rest=True)]
    return ranked
