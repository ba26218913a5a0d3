"""Finds whose tensors make up a plan's memory peak, by simulating its fullest stage once more.

The search's simulation counts only bytes by kind. This one also logs every change with the op that
owns it, so the state at any moment is a sum over the start of that log.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from costmodel.memory import Memory
from costmodel.pipeline import Pipeline
from planner.graph.dag import Op
from planner.graph.edges import Edge, carried
from planner.pipeline.stages import Stages
from planner.plan.program import BACKWARD, FORWARD, Program
from planner.plan.timeline import Parts
from planner.sharding.analysis import Assignment, GraphAnalysis
from planner.step import instructions as ir
from planner.step.edge_bytes import EdgeBytes
from planner.step.memory import MemorySimulation, Peaks
from planner.step.memory_tracker import KINDS, TEMPORARIES, Block, MemoryTracker, with_allowance
from planner.step.scheduler import schedule
from planner.step.stage_memory import combined, counted_again


def peak_holders(
    analysis: GraphAnalysis, program: Program, assignment: Assignment, pipeline: Pipeline
) -> tuple[tuple[int, Memory], ...]:
    """Each op that holds memory at the peak, by its position. `assignment` is the program's.

    Messages between stages, the optimizer's temporaries and the allowance belong to no op.
    """
    ops, peak = analysis.graph.ops, program.stages[program.fullest].peak
    placement = {op: x.positions or x.stages for op, x in zip(ops, program.ops, strict=True)}
    stages = Stages(analysis.graph, assignment, pipeline, placement if program.is_pipeline else {})
    steps = [schedule(each) for each in stages.of_stage(program.fullest)]
    rows: dict[Op | None, int] = {op: at + 1 for at, op in enumerate(ops)}  # row 0 is no op's
    repeated = np.zeros((len(ops) + 1, KINDS), np.int64)
    for op, memory in counted_again(analysis, steps):
        repeated[rows[op]] += memory.parts

    def of_the_stage(alone: list[Peaks], repeated: np.ndarray) -> Peaks:
        return combined(analysis, steps, alone, repeated) if program.is_pipeline else alone[0]

    moments = [_OwnedSimulation(analysis, step, {}).peaks() for step in steps]
    by_kind = [{key: with_allowance(x) for key, x in each.items()} for each in moments]
    totals = of_the_stage(by_kind, repeated.sum(axis=0))
    wanted = peak.memory.parts, (peak.phase, peak.op)
    at = max(totals, key=lambda key: (totals[key] == wanted[0], sum(totals[key]), key == wanted[1]))
    by_op = [
        {
            key: _by_owner(moment, rows)
            for key, moment in each.items()
            if key == at or key[0] not in (FORWARD, BACKWARD) or not key[1]
        }
        for each in moments
    ]
    held = np.reshape(of_the_stage(by_op, repeated.ravel())[at], (-1, KINDS))[1:].tolist()
    return tuple((index, Memory(*parts)) for index, parts in enumerate(held) if any(parts))


_Owner = Op | None | dict[Op, int]  # coalesced weights share a buffer in proportion to their sizes
_Change = tuple[_Owner, int, int]  # with a kind, and bytes


class _Moment(tuple[int, ...]):
    """Bytes by kind, which the first `length` changes of the `log` add up to."""

    log: list[_Change]
    length: int


def _by_owner(moment: Parts, rows: dict[Op | None, int]) -> Parts:
    assert isinstance(moment, _Moment)
    parts = [0] * (KINDS * (len(rows) + 1))
    for owner, kind, size in moment.log[: moment.length]:
        for op, share in _shares(owner, size):
            parts[KINDS * rows.get(op, 0) + kind] += share
    parts[TEMPORARIES] += sum(with_allowance(moment)) - sum(moment)
    return tuple(parts)


def _shares(owner: _Owner, size: int) -> Iterable[tuple[Op | None, int]]:
    """They add up to `size`, and those of `-size` are their negatives."""
    if not isinstance(owner, dict):
        return [(owner, size)]
    sign, total = -1 if size < 0 else 1, sum(owner.values()) or 1
    ends = (abs(size) * x // total for x in itertools.accumulate(owner.values(), initial=0))
    return zip(owner, (sign * (b - a) for a, b in itertools.pairwise(ends)), strict=True)


class _LoggingTracker(MemoryTracker):
    def __init__(self) -> None:
        super().__init__()
        self.log: list[_Change] = []
        self.owner: _Owner = None  # of what is allocated next
        self._fullest = self.now()

    def allocator(self) -> Callable[[int, int], Block]:
        return functools.partial(_OwnedBlock, self)

    def now(self) -> Parts:
        moment = _Moment(self.parts)
        moment.log, moment.length = self.log, len(self.log)
        return moment

    def add(self, kind: int, size: int) -> None:
        self.log.append((self.owner, kind, size))
        super().add(kind, size)


class _OwnedBlock(Block):
    __slots__ = ("_log", "_owner")

    def __init__(self, ledger: _LoggingTracker, kind: int, size: int) -> None:
        self._log, self._owner = ledger.log, ledger.owner
        super().__init__(ledger, kind, size)

    def __del__(self) -> None:
        self._log.append((self._owner, self._kind, -self._size))
        super().__del__()


class _OwnedSimulation(MemorySimulation):
    """An op owns its results, their resharded copies, and what its kernels allocate."""

    tracker_type = _LoggingTracker
    tracker: _LoggingTracker

    def run(self, instructions: Iterable[ir.Instruction]) -> None:
        for each in instructions:
            self.tracker.owner = self._owner(each)
            super().run([each])
        self.tracker.owner = None

    def _owner(self, each: ir.Instruction) -> Op | None:
        match each:
            case ir.Compute():
                return each.op
            case ir.Recompute() | ir.Backward():
                return each.forward.op
        return None

    def _each(self, transfer: ir.Transfer) -> Iterator[tuple[Edge, EdgeBytes]]:
        sizes = {}
        for edge, needs in super()._each(transfer):
            self.tracker.owner = op = self._step.stage.whole.producer[carried(edge)]
            sizes[op] = self._assignment.paths[edge][0].bytes
            yield edge, needs
        if len(sizes) > 1:
            self.tracker.owner = sizes

    def _message_bytes(self, each: ir.Send | ir.Receive) -> Iterator[int]:
        for op, size in zip(each.ops, super()._message_bytes(each), strict=True):
            self.tracker.owner = self._step.stage.whole.producer[(*op.inputs, *op.outputs)[0]]
            yield size

    def _store(self, op: Op, kind: int, size: int) -> None:
        self.tracker.owner = op
        super()._store(op, kind, size)
        self.tracker.owner = None
