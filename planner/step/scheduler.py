"""Writes a stage's instruction list. This is the one place that decides the order of a step.

Forward is the running order, with prefetches. Backward is its transpose, with what was dropped
made again just before it is needed, and each bucket's all-reduce started as it fills.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from planner.graph import kinds
from planner.graph.dag import Op, Use, Value
from planner.graph.edges import Edge, carried, has_gradient, op_of, operands
from planner.graph.order import prefetch_units
from planner.pipeline.stages import StageGraph
from planner.plan.program import ACCUMULATED, BACKWARD, FORWARD, RECOMPUTE, RESHARD_AFTER_FORWARD
from planner.sharding.saved_tensors import saves_own_work
from planner.step import instructions as ir
from planner.step.buckets import buckets, other_sums
from planner.step.instructions import Body, Bucket, Compute, Instruction, Tensor, Transfer
from planner.step.prefetch import BEFORE_RECEIVE, overlaps, prefetches
from planner.step.recompute import Recomputation
from planner.step.regions import gathered_backward, gathered_forward

Maker = Compute | Transfer


def schedule(stage: StageGraph) -> ir.Step:
    recomputation, sums = Recomputation.of(stage.graph, stage.assignment), _buckets(stage)
    forward = _ForwardWriter(stage, recomputation)
    forward.body = gathered_forward(stage, forward.body)
    transposed = list(_BackwardWriter(stage, forward).instructions())
    transposed = gathered_backward(stage, forward.body, transposed)
    live: set[Tensor] = set()
    backward = _with_frees(_with_buckets(transposed, sums), live)
    final = list(_final(stage, sums))
    return ir.Step(stage, recomputation, _with_frees(forward.body, live), backward, final)


class _ForwardWriter:
    def __init__(self, stage: StageGraph, recomputation: Recomputation) -> None:
        self._graph, self._assignment = graph, assignment = stage.graph, stage.assignment
        self._recomputation, self._paths = recomputation, assignment.paths
        self.body: Body = []
        self.dropped: dict[Tensor, Maker] = {}
        self._started: dict[Edge, Transfer] = {}
        self._arrived: set[Transfer] = set()
        ahead, units = prefetches(graph, assignment, recomputation), prefetch_units(graph)
        order = [op for op in units if op.kind not in (kinds.RECEIVE, kinds.SEND)]
        tasks = itertools.chain(*ahead.values())
        self._prefetched = {x for task in tasks if not isinstance(task, Op) for x in task.edges}
        hoisted: set[Op] = set()

        def prefetch(place: Op, unit: int) -> None:
            for task in ahead.pop(unit, ()):
                if isinstance(task, Op):
                    self._compute(place, task)
                    hoisted.add(task)
                else:
                    transfer = self._transfer(task.edges, task.overlapped)
                    self._started |= dict.fromkeys(task.edges, transfer)
                    self.body.append(ir.Start(place, transfer))

        if order:
            prefetch(order[0], BEFORE_RECEIVE)
        if received := tuple(graph.of_kind(kinds.RECEIVE)):  # a stage may only pass them on
            tensors: ir.Tensors = tuple(op.output for op in received)
            self.body.append(ir.Receive((*order, *units)[0], received, tensors))
        for place in order:
            prefetch(place, units[place])
            if place not in hoisted:
                self._compute(place, place)
            elif place.output in self._prefetched:
                self._reshard(place, place.output)
        if sent := tuple(graph.of_kind(kinds.SEND)):
            tensors = tuple(self._shared(op.inputs[0]) for op in sent)
            self.body.append(ir.Send((*units, *order)[-1], sent, tensors))

    def _compute(self, place: Op, op: Op) -> None:
        recomputation, paths = self._recomputation, self._paths
        inputs = [
            self._reshard(place, use) if use in paths else self._shared(value)
            for use, value in zip(operands(self._graph)[op], op.inputs, strict=True)
        ]
        is_dropped, needs = op in recomputation.dropped, tuple(recomputation.needs.get(op, ()))
        drops_saved = is_dropped and saves_own_work(self._graph, op)
        compute = Compute(place, op, tuple(inputs), op.outputs, needs, drops_saved)
        self.body.append(compute)
        for value in op.outputs:
            if is_dropped:
                self.dropped[value] = compute
            if value in paths and value not in self._prefetched:
                self._reshard(place, value)

    def _shared(self, value: Value) -> Tensor:
        return ir.Shared(value) if value in self._paths else value

    def _reshard(self, place: Op, edge: Edge) -> Tensor:
        if (transfer := self._started.get(edge)) is None:
            self.body.append(ir.Communicate(place, self._transfer([edge], None)))
        elif transfer not in self._arrived:
            self._arrived.add(transfer)
            self.body.append(ir.Wait(place, transfer))
        return edge if isinstance(edge, Use) else ir.Shared(edge)

    def _transfer(self, edges: list[Edge], overlapped: int | None) -> Transfer:
        is_dropped = self._assignment.policy(edges[0]) == RESHARD_AFTER_FORWARD
        is_weight = carried(edges[0]) in self._graph.weights
        transfer = Transfer(
            FORWARD,
            tuple(edges),
            tuple([self._shared(carried(x)) if isinstance(x, Use) else x for x in edges]),
            tuple([x if isinstance(x, Use) else ir.Shared(x) for x in edges]),
            overlapped,
            once=is_weight and not is_dropped and self._graph.micro_batches > 1,
        )
        if is_dropped:
            self.dropped |= dict.fromkeys(transfer.outputs, transfer)
        return transfer


class _BackwardWriter:
    def __init__(self, stage: StageGraph, forward: _ForwardWriter) -> None:
        self._graph, self._assignment, self._forward = stage.graph, stage.assignment, forward
        self._units = units = prefetch_units(stage.graph)
        self._transposes: dict[Transfer, Transfer] = {}
        self._repeats: dict[Transfer, Transfer] = {}
        self._done: set[Maker] = set()
        # What each op's backward is the first to need, and the regathers to start in each unit.
        self._needed: dict[Compute, list[Maker]] = {}
        self._regathers: defaultdict[int, list[Transfer]] = defaultdict(list)
        position, last = {op: at for at, op in enumerate(units)}, max(units.values(), default=0)
        seen: set[Maker] = set()
        for each in reversed(forward.body) if forward.dropped else ():
            if isinstance(each, Compute) and (each.restored or each.recomputes_saved):
                wanted = self._makers(each.inputs[at] for at in each.restored)
                needed = self._closure(wanted + [each] * each.recomputes_saved, seen)
                self._needed[each] = needed
                self._regathers[min(units[each.place] + 1, last)] += sorted(
                    (x for x in needed if isinstance(x, Transfer) and x.overlapped is not None),
                    key=lambda x: position[op_of(stage.graph, x.edges[0])],
                )

    def instructions(self) -> Iterator[Instruction]:
        for each in reversed(self._forward.body):
            if not isinstance(each, ir.Send):
                for transfer in self._regathers.pop(self._units[each.place], ()):
                    yield from self._regather(each.place, transfer)
            yield from self._transposed(each)

    def _regather(self, place: Op, transfer: Transfer) -> Iterator[Instruction]:
        """Starts it, unless it has started."""
        if transfer not in self._repeats:
            yield from self._run_again(place, self._closure(self._makers(transfer.inputs), set()))
            self._repeats[transfer] = replace(transfer, phase=RECOMPUTE)
            yield ir.Start(place, self._repeats[transfer])

    def _transposed(self, forward: Instruction) -> Iterator[Instruction]:
        graph, place = self._graph, forward.place
        if isinstance(forward, Compute):
            if forward in self._needed:
                yield from self._run_again(place, self._needed[forward])
            if graph.runs_backward(op := forward.op):
                is_leaf = op.kind in (kinds.PARAMETER, kinds.INPUT)
                yield ir.Accumulate(place, op) if is_leaf else ir.Backward(place, forward)
        elif isinstance(forward, ir.Receive | ir.Send):
            pairs = zip(forward.ops, forward.tensors, strict=True)
            if returning := [(op, x) for op, x in pairs if graph.runs_backward(op)]:
                kind = ir.Send if isinstance(forward, ir.Receive) else ir.Receive
                yield kind(place, *zip(*returning, strict=True))
        elif isinstance(forward, ir.Communicate | ir.Start | ir.Wait):
            transfer = forward.what
            assert isinstance(transfer, Transfer)
            if not has_gradient(graph, transfer.edges[0]):
                return
            if isinstance(forward, ir.Start):
                yield ir.Wait(place, self._transposes[transfer])
                return
            accumulates = self._assignment.policy(transfer.edges[0]) == ACCUMULATED
            back = self._transposes[transfer] = replace(transfer, phase=BACKWARD, once=accumulates)
            if accumulates:
                yield ir.Accumulate(place, back)
            yield (
                ir.Start(place, back)
                if isinstance(forward, ir.Wait)
                else ir.Communicate(place, back)
            )

    def _run_again(self, place: Op, makers: list[Maker]) -> Iterator[Instruction]:
        for maker in (x for x in makers if x not in self._done):
            self._done.add(maker)
            if isinstance(maker, Compute):
                yield ir.Recompute(place, maker)
            elif maker.overlapped is None:
                yield ir.Communicate(place, replace(maker, phase=RECOMPUTE))
            else:
                yield from self._regather(place, maker)  # the unit before may have no instruction
                yield ir.Wait(place, self._repeats[maker])

    def _makers(self, tensors: Iterable[Tensor]) -> list[Maker]:
        return [maker for x in tensors if (maker := self._forward.dropped.get(x))]

    def _closure(self, wanted: list[Maker], seen: set[Maker]) -> list[Maker]:
        """`wanted` and what they are made from, in order. A regather's Start sees to its own."""
        found, pending = [], wanted[::-1]  # not by recursion: a block can be hundreds of ops deep
        while pending:
            maker = pending[-1]
            is_regather = isinstance(maker, Transfer) and maker.overlapped is not None
            before = () if is_regather or maker in seen else self._makers(maker.inputs)
            if missing := [x for x in before if x not in seen]:
                pending += missing[::-1]
            elif pending.pop() not in seen:
                seen.add(maker)
                found.append(maker)
        return found


def _buckets(stage: StageGraph) -> list[Bucket]:
    """Backward ends in a stage's first virtual stage, so the others' buckets can all overlap."""
    if not stage.virtual:
        return buckets(stage)
    found = [bucket for bucket in buckets(stage) if bucket.parameters]
    for bucket in found:
        bucket.overlapped = overlaps(stage.assignment.mesh) and not bucket.parameters[0].on_host
    return found


def _with_buckets(backward: Iterable[Instruction], sums: list[Bucket]) -> Iterator[Instruction]:
    """Each overlapped bucket starts once it is full and those before it have started."""
    unsent, complete = [bucket for bucket in reversed(sums) if bucket.overlapped], set()
    for each in backward:
        yield each
        if unsent and isinstance(each, ir.Accumulate):
            complete.add(each.what)
            while unsent and complete.issuperset(unsent[-1].parameters):
                yield ir.Start(each.place, unsent.pop())


def _final(stage: StageGraph, sums: list[Bucket]) -> Iterator[Instruction]:
    """The first virtual stage's runs last, and has all that the stage does with the others."""
    place = stage.whole.ops[-1]
    yield from ((ir.Wait if x.overlapped else ir.Communicate)(place, x) for x in sums)
    yield from other_sums(stage)
    sinks: defaultdict[int, list[Op]] = defaultdict(list)
    for op in () if stage.virtual else stage.placement:
        if op.kind in (kinds.OUTPUT, kinds.WRITE, kinds.ASSIGN):
            sinks[stage.homes(op)[-1]].append(op)
        elif op.kind == kinds.PARAMETER and stage.whole.gets_gradient(op.output):
            homes = stage.homes(op)
            if len(homes) > 1 and stage.number in homes:
                yield ir.SumGradient(place, op, homes)
    yield from (ir.Broadcast(place, number, tuple(ops)) for number, ops in sinks.items())
    yield ir.OptimizerStep(place)


def _with_frees(body: Iterable[Instruction], live: set[Tensor]) -> Body:
    """Liveness analysis. `live` has the tensors that are read after the body, and then before."""
    found: Body = []
    for each in reversed(list(body)):
        reads, writes = _reads_and_writes(each)
        if dead := [x for x in dict.fromkeys(reads + writes) if x not in live]:
            found.append(ir.Free(each.place, tuple(dead)))
        live.difference_update(writes)
        live.update(reads)
        found.append(each)
    return found[::-1]


def _reads_and_writes(each: Instruction) -> tuple[ir.Tensors, ir.Tensors]:
    """Gradients are left out: each has one reader, which frees it."""
    if isinstance(each, Compute):
        return each.inputs, each.outputs
    if isinstance(each, ir.Backward):
        return tuple([each.forward.inputs[at] for at in each.forward.restored]), ()
    if isinstance(each, ir.Recompute):
        return each.forward.inputs, each.forward.outputs
    if isinstance(each, ir.Receive):
        return (), each.tensors * (each.ops[0].kind == kinds.RECEIVE)
    if isinstance(each, ir.Send):
        return each.tensors * (each.ops[0].kind == kinds.SEND), ()
    what = each.what if isinstance(each, ir.Communicate | ir.Start | ir.Wait) else None
    if not isinstance(what, Transfer) or what.phase == BACKWARD:
        return (), ()
    return what.inputs * (type(each) is not ir.Wait), what.outputs * (type(each) is not ir.Start)
