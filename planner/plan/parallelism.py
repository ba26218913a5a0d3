"""Reads a plan's layouts as the usual degrees of parallelism, and says them as an engineer would.

In each repeated block, each mesh axis gets the role that most of its matmuls' time gives it:

    cp     it splits attention's queries, or the matmuls' tokens within a sample
    tp     it splits the weights as they are used
    fsdp   it splits the batch or nothing, and most weights are stored sharded over it
    dp     the same, with most weights replicated

The degrees are those of the blocks that take most of the time. Experts have no say in the roles,
so `ep` lies across the others.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from costmodel.layout import Shape
from planner.graph.kinds import ATTENTIONS, EXPERT, EXPERTS, INPUT, PARAMETER
from planner.plan.program import (
    ACCUMULATED,
    KEPT,
    RESHARD_AFTER_FORWARD,
    PlanData,
    PlannedEdge,
    PlannedOp,
    Program,
)
from planner.plan.throughput import batch_samples
from planner.plan.words import percent

DP, FSDP, TP, CP = "dp", "fsdp", "tp", "cp"
ZERO_STAGES = {ACCUMULATED: 1, KEPT: 2, RESHARD_AFTER_FORWARD: 3}
_BATCH, _SEQUENCE, _NOTHING = "batch", "sequence", "whole"  # among an op's `splits`
_LEAST_IN_BLOCKS = 0.1  # of the time. With less, the ops outside blocks count as one more

_Choice = TypeVar("_Choice", bound=Hashable)


class ParallelDegrees(NamedTuple):
    """dp * fsdp * tp * cp * pp is the device count."""

    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1


@dataclass(frozen=True)
class ParallelForm:
    """The degrees, and the details that tell plans of equal degrees apart."""

    degrees: ParallelDegrees
    roles: tuple[str, ...]  # of each mesh axis: DP, FSDP, TP or CP
    zero_shares: tuple[float, ...]  # of the weights, by ZeRO stage from 0 to 3
    sequence_parallel: bool  # TP's axes split the sequence between the matmuls
    query_shards: int  # the part of CP that splits attention's queries
    head_shards: int  # and the part that splits its heads, as Ulysses does
    shards_over_cp: bool  # weights are stored sharded over CP's axes
    copies: int  # of the devices that DP and FSDP count, so many do the same work
    blocks: tuple[int, int]  # how many blocks have these degrees, of how many

    @property
    def zero_stage(self) -> int:
        """That of most sharded weights, or 0 if most weights are replicated."""
        is_sharded = self.degrees.fsdp > 1 or self.shards_over_cp
        return max((3, 2, 1), key=self.zero_shares.__getitem__) * is_sharded

    def __str__(self) -> str:
        """As in `HSDP 4 × 128`, or `FSDP 4 (ZeRO-1) + TP 8 (sequence parallel) + PP 2`."""
        dp, fsdp, tp, cp, pp, ep = self.degrees
        data = f"HSDP {dp} × {fsdp}" if dp > 1 else f"FSDP {fsdp}"
        attention = [
            *["Ulysses"] * (self.head_shards > 1),
            *["all-gathered keys"] * (self.query_shards > 1),
        ]
        stored = f"weights sharded as ZeRO-{self.zero_stage}" * self.shards_over_cp
        parts = [
            _noted(data, self._zero_text()) if fsdp > 1 else f"DP {dp}" * (dp > 1),
            _noted(f"TP {tp}", "sequence parallel" * self.sequence_parallel) * (tp > 1),
            _noted(f"CP {cp}", " and ".join(attention), stored) * (cp > 1),
            f"PP {pp}" * (pp > 1),
        ]
        text = " + ".join(filter(None, parts)) or "one device"
        text += f", with EP {ep}" * (ep > 1)
        text += " in {} of {} blocks".format(*self.blocks) * (self.blocks[0] < self.blocks[1])
        return text + f", where {self.copies} devices do the same work" * (self.copies > 1)

    def _zero_text(self) -> str:
        """FSDP is ZeRO-3 unless this says otherwise."""
        shares = [(stage, self.zero_shares[stage]) for stage in (1, 2)]
        return ", ".join(
            f"ZeRO-{stage}" + f" for {percent(share)} of the weights" * (share < 0.95)
            for stage, share in shares
            if share >= 0.05
        )


def _noted(text: str, *notes: str) -> str:
    return f"{text} ({'; '.join(filter(None, notes))})" if any(notes) else text


def parallel_form(plan: PlanData) -> ParallelForm:
    """How the plan is parallel. It reads only layouts, so it serves any plan of any format."""
    program, reader = plan.program, _LayoutReader(plan.program)
    groups = {path: ops for path, ops in plan.ops_by_block.items() if reader.voters(ops)}
    times_s = {path: sum(map(_compute_s, ops)) for path, ops in groups.items()}
    if len(groups) > 1 and times_s.get("", 0.0) <= (1 - _LEAST_IN_BLOCKS) * sum(times_s.values()):
        groups.pop("", None)
    mesh, axes = program.mesh, range(len(program.mesh))
    roles_of = {path: tuple(reader.role(ops, x) for x in axes) for path, ops in groups.items()}
    sizes_of = {path: _sizes(roles, mesh) for path, roles in roles_of.items()}
    unsplit = (DP,) * len(mesh)
    sizes = _most(((sizes_of[x], times_s[x]) for x in groups), _sizes(unsplit, mesh))
    alike = [path for path in groups if sizes_of[path] == sizes]
    roles = _most(((roles_of[path], times_s[path]) for path in alike), unsplit)
    ops = [op for path in alike if roles_of[path] == roles for op in groups[path]]

    def axes_of(*wanted: str) -> list[int]:
        return [axis for axis in axes if roles[axis] in wanted and mesh[axis] > 1]

    attention = [op for op in ops if op.kind in ATTENTIONS]
    queries = [axis for axis in axes_of(CP) if _word(attention, axis) == _SEQUENCE]
    heads = [axis for axis in axes_of(CP) if _word(attention, axis).endswith("head")]
    between = [op for op in ops if op.inputs and not op.is_major and op.name in reader.batched]
    idle = [axis for axis in axes_of(DP, FSDP) if reader.split(ops, axis) == _NOTHING]
    return ParallelForm(
        ParallelDegrees(*sizes, program.stage_count, _expert_degree(program)),
        roles,
        reader.zero_shares([op for path in alike for op in groups[path]], axes_of(FSDP, CP)),
        any(_is_sequence_parallel(between, axis) for axis in axes_of(TP)),
        math.prod(mesh[axis] for axis in queries),
        math.prod(mesh[axis] for axis in heads),
        any(reader.is_stored_sharded(ops, axis) for axis in axes_of(CP)),
        math.prod(mesh[axis] for axis in idle),
        (sum(map(bool, alike)), sum(map(bool, groups))) if "" not in alike else (0, 0),
    )


def _sizes(roles: Sequence[str], mesh: Shape) -> tuple[int, int, int, int]:
    dp, fsdp, tp, cp = (
        math.prod(size for size, own in zip(mesh, roles, strict=True) if own == role)
        for role in (DP, FSDP, TP, CP)
    )
    return dp, fsdp, tp, cp


def _compute_s(op: PlannedOp) -> float:
    return op.forward_s + op.backward_s


def _most(votes: Iterable[tuple[_Choice, float]], default: _Choice) -> _Choice:
    totals = defaultdict[_Choice, float](float)
    for choice, weight in votes:
        totals[choice] += weight
    return max(totals, key=totals.__getitem__, default=default)


def _word(ops: Iterable[PlannedOp], axis: int) -> str:
    return _most(((op.splits[axis], _compute_s(op)) for op in ops), _NOTHING)


def _is_sequence_parallel(between: Sequence[PlannedOp], axis: int) -> bool:
    """Of the ops between matmuls, some follow the split weights. The others decide."""
    return _word((x for x in between if x.splits[axis] in (_SEQUENCE, _NOTHING)), axis) == _SEQUENCE


def _runs_experts(op: PlannedOp) -> bool:
    return op.kind == EXPERTS or (op.is_major and any(x.endswith(EXPERT) for x in op.splits))


def _expert_degree(program: Program) -> int:
    def degree(op: PlannedOp) -> int:
        pairs = zip(program.mesh, op.splits, strict=True)
        return math.prod(size for size, word in pairs if word.endswith(EXPERT))

    return _most(((degree(op), _compute_s(op)) for op in program.ops if _runs_experts(op)), 1)


class _LayoutReader:
    """Follows each weight from its parameter, through casts and the like, to its matmuls."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._samples = (batch_samples(program) or 1) // program.micro_batches
        self.batched: set[str] = set()
        self._stored: dict[str, PlannedOp] = {}  # for a weight, the largest parameter in it
        for op in program.ops:
            sources = [edge.op for edge in op.inputs]
            if op.kind == INPUT or not self.batched.isdisjoint(sources):
                self.batched.add(op.name)
            elif op.kind == PARAMETER:
                self._stored[op.name] = op
            elif stored := [self._stored[name] for name in sources if name in self._stored]:
                self._stored[op.name] = max(stored, key=_elements)

    def voters(self, ops: Sequence[PlannedOp]) -> list[PlannedOp]:
        """The ops that tell an axis's role: matmuls with weights, or else the next best."""
        working = [op for op in ops if op.inputs and op.outputs and op.name in self.batched]
        majors = [op for op in working if op.is_major]
        weighted = [op for op in majors if self._weights(op)]
        return [op for op in weighted if not _runs_experts(op)] or weighted or majors or working

    def role(self, ops: Sequence[PlannedOp], axis: int) -> str:
        if _word((op for op in ops if op.kind in ATTENTIONS), axis) == _SEQUENCE:
            return CP
        if (split := self.split(ops, axis)) in (TP, CP):
            return split
        return FSDP if self.is_stored_sharded(ops, axis) else DP

    def split(self, ops: Sequence[PlannedOp], axis: int) -> str:
        """What the axis does for most of these ops' time: TP, CP, _BATCH or _NOTHING."""
        return _most(((self._split(op, axis), _compute_s(op)) for op in self.voters(ops)), _NOTHING)

    def _split(self, op: PlannedOp, axis: int) -> str:
        word = op.splits[axis].partition("+")[0]
        if word in (_BATCH, _SEQUENCE):
            return _BATCH if word == _BATCH else CP
        if any(op.inputs[at].layout[axis].is_shard for at in self._weights(op)):
            return TP
        shards = [edge.layout[axis] for edge in op.edges if edge.layout[axis].is_shard]
        if not shards:
            return _NOTHING
        return _BATCH if shards[0].dim == 0 and shards[0].outer < self._samples else CP

    def is_stored_sharded(self, ops: Sequence[PlannedOp], axis: int) -> bool:
        """Of the weights that are used whole along the axis, whether most are gathered over it."""
        votes = (
            (stored.outputs[0].layout[axis].is_shard, _elements(stored))
            for op, at, stored in self._uses(ops)
            if not op.inputs[at].layout[axis].is_shard
        )
        return _most(votes, False)

    def zero_shares(self, ops: Sequence[PlannedOp], axes: Sequence[int]) -> tuple[float, ...]:
        """By ZeRO stage, the share of the weights that are used whole along some of these axes."""
        sizes = [0] * (len(ZERO_STAGES) + 1)
        for op, at, stored in self._uses(ops):
            whole = [axis for axis in axes if not op.inputs[at].layout[axis].is_shard]
            if any(stored.outputs[0].layout[axis].is_shard for axis in whole):
                policies = (x.policy for x in self._edges_to(op, at) if x.reshards)
                sizes[max(map(ZERO_STAGES.__getitem__, policies), default=0)] += _elements(stored)
            elif whole:
                sizes[0] += _elements(stored)
        return tuple(size / (sum(sizes) or 1) for size in sizes)

    def _weights(self, op: PlannedOp) -> list[int]:
        return [at for at, edge in enumerate(op.inputs) if edge.op in self._stored]

    def _uses(self, ops: Sequence[PlannedOp]) -> list[tuple[PlannedOp, int, PlannedOp]]:
        return [
            (op, at, self._stored[op.inputs[at].op])
            for op in ops
            if op.name in self.batched
            for at in self._weights(op)
        ]

    def _edges_to(self, op: PlannedOp, at: int) -> list[PlannedEdge]:
        """The edges that a weight takes from its parameter to this input."""
        edge = op.inputs[at]
        maker = self._program.by_name[edge.op]
        earlier = [x for at in self._weights(maker)[:1] for x in self._edges_to(maker, at)]
        return [*earlier, maker.outputs[edge.output], edge]


def _elements(parameter: PlannedOp) -> int:
    return math.prod(parameter.outputs[0].shape)
