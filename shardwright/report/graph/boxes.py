"""Merges views, casts and other small ops into a neighbour's box, to keep a picture readable.

This is edge contraction. It never contracts an edge with a collective or a send, or makes a cycle.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from costmodel.redistribution import LOCAL_KINDS, Reshard
from planner.graph.kinds import INPUT, SINKS, SOURCES
from planner.plan.program import PlannedOp
from shardwright.report.outline import Outline

_CASTS = ("to", "clone", "contiguous")


@dataclass(eq=False)
class _Box:
    ops: list[int]
    module: str
    is_anchor: bool  # it takes others in, and never joins one
    is_trivial: bool  # only views and the like, which may join a box of another module
    before: set["_Box"] = field(default_factory=set)
    after: set["_Box"] = field(default_factory=set)
    apart: set["_Box"] = field(default_factory=set)  # a collective lies between

    def take(self, other: "_Box") -> None:
        self.ops += other.ops
        other.ops = []
        if self.is_trivial and not self.is_anchor:
            self.module = other.module
        self.is_trivial &= other.is_trivial
        for side, facing in (("before", "after"), ("after", "before"), ("apart", "apart")):
            for neighbour in getattr(other, side):
                getattr(neighbour, facing).discard(other)
                if neighbour is not self:
                    getattr(neighbour, facing).add(self)
                    getattr(self, side).add(neighbour)


def communicating(reshards: Iterable[Reshard]) -> tuple[Reshard, ...]:
    """Those of the reshards that are collectives, and not local copies."""
    return tuple(reshard for reshard in reshards if reshard.kind not in LOCAL_KINDS)


def stages_crossed(producer: PlannedOp, user: PlannedOp) -> int:
    """How many pipeline sends a tensor takes from its producer to this user."""
    made, used = (op.positions or op.stages for op in (producer, user))
    return 0 if set(used) <= set(made) else used[0] - made[0]


def boxes(outline: Outline, loose: list[int], flagged: Collection[str]) -> list[list[int]]:
    """Groups the `loose` ops into boxes. Major ops, inputs and `flagged` ops each keep one."""
    ops, elsewhere = outline.ops, _Box([], "", is_anchor=True, is_trivial=False)
    box_of = {
        index: _Box([index], op.module, _is_anchor(op, flagged), _is_trivial(op))
        for index in loose
        if (op := ops[index])
    }
    for index, box in box_of.items():
        if not all(user in box_of for user in outline.users[index]):
            box.after.add(elsewhere)
        for edge in ops[index].inputs:
            producer = box_of.get(outline.index[edge.op], elsewhere)
            producer.after.add(box)
            box.before.add(producer)
            source = ops[outline.index[edge.op]]
            reshards = source.outputs[edge.output].reshards + edge.reshards
            if communicating(reshards) or stages_crossed(source, ops[index]):
                producer.apart.add(box)
                box.apart.add(producer)

    def join_once(across_modules: bool) -> bool:
        joined = False
        for box in reversed(box_of.values()):
            # With all its edges on one side leading to one box, joining that makes no cycle.
            for side in (box.before, box.after) if across_modules else (box.after, box.before):
                if len(side) == 1 and box.ops and not box.is_anchor:
                    (host,) = side
                    is_near = box.is_trivial if across_modules else host.module == box.module
                    if is_near and host is not elsewhere and host not in box.apart:
                        host.take(box)
                        joined = True
        return joined

    while join_once(across_modules=False) or join_once(across_modules=True):
        pass
    _adopt_strays([box for box in box_of.values() if box.ops])
    return sorted((sorted(box.ops) for box in box_of.values() if box.ops), key=max)


def _adopt_strays(found: list[_Box]) -> None:
    """Merges each box without edges, such as batch norm's counter, into one of its module."""
    by_module = defaultdict(list)
    for box in found:
        by_module[box.module].append(box)
    for group in by_module.values():
        host = max(group, key=lambda box: len(box.before) + len(box.after))
        for box in group:
            if box is not host and not (box.before or box.after or box.is_anchor):
                host.take(box)


def _is_anchor(op: PlannedOp, flagged: Collection[str]) -> bool:
    return op.is_major or op.kind == INPUT or op.name in flagged


def _is_trivial(op: PlannedOp) -> bool:
    return op.kind in (*SOURCES, *SINKS, *_CASTS) or not op.forward_s


def main_op(ops: list[PlannedOp], flagged: Collection[str]) -> PlannedOp:
    """The op that gives a box its name and its colours."""

    def weight(op: PlannedOp) -> tuple[float, ...]:
        work_s = op.forward_s + op.backward_s
        return _is_anchor(op, flagged), not _is_trivial(op), work_s, not op.inputs

    return max(ops, key=weight)
