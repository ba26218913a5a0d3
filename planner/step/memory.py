"""Simulates a step's memory: runs its instructions with blocks of bytes in the place of tensors.

A block is freed when its last holder lets go, as a tensor is, so views and saved tensors need no
bookkeeping. Gradients are taken to be None at the start, as `zero_grad` leaves them.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from costmodel.layout import Shape
from costmodel.memory import OPTIMIZERS, Memory
from planner.graph import kinds
from planner.graph.dag import Op, Use, Value
from planner.graph.edges import Edge, carried
from planner.plan import program
from planner.plan.timeline import Parts
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.footprint import Footprint, footprint
from planner.sharding.pricing import BUCKET_BYTES, CostKey, price
from planner.sharding.strategies import Strategy
from planner.step import edge_bytes
from planner.step import instructions as ir
from planner.step.buckets import has_own_gradient
from planner.step.memory_tracker import (
    ACTIVATIONS,
    GATHERED,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    TEMPORARIES,
    Block,
    MemoryTracker,
    with_allowance,
)
from planner.step.regions import regions

Peaks = dict[tuple[str, str], Parts]  # by phase, and in the two passes by the place's name
# With no name, a pass has what is held when it starts. This key has the same for the optimizer.
BEFORE_OPTIMIZER = program.OPTIMIZER, "before"

_STORED = set(kinds.SOURCES) - {kinds.RECEIVE}
_place = operator.attrgetter("place")


class Growth(NamedTuple):
    """What the instructions at one place add to a device's memory."""

    held_bytes: int  # from the first micro-batch on
    kept_bytes: int  # for each micro-batch in flight
    brief_bytes: int  # the most on top of those, while they run


def peaks(analysis: GraphAnalysis, step: ir.Step, copies: Mapping[Op, int] | None = None) -> Peaks:
    """In an abridged graph, one block stands for a loop over several: its ops have `copies`."""
    found = MemorySimulation(analysis, step, copies or {}).peaks()
    return dict(zip(found, map(functools.cache(with_allowance), found.values()), strict=True))


def growth(analysis: GraphAnalysis, step: ir.Step) -> dict[Op, Growth]:
    simulation = MemorySimulation(analysis, step, {})
    tracker, changes = simulation.tracker, list[dict[Op, int]]()
    fullest: dict[Op, int] = {}
    total = 0
    for body in (step.forward, step.backward) * 2:
        changes.append(change := dict.fromkeys(map(_place, step.forward), 0))
        if is_later := len(changes) > 2:
            total = tracker.total if body is step.forward else total
            tracker.fullest()
        for place, instructions in itertools.groupby(body, _place):
            before = tracker.total
            simulation.run(instructions)
            change[place] += tracker.total - before
            fullest[place] = max(fullest.get(place, 0), is_later * sum(tracker.fullest()))
    first_there, first_back, later_there, later_back = changes
    found = {}
    for op, kept in later_there.items():
        total += kept
        held = first_there[op] - kept + first_back[op] - later_back[op]
        found[op] = Growth(held, kept, fullest[op] - total)
    return found


def _fused_footprint(key: CostKey, strategy: Strategy, mesh: Shape, is_stored: bool) -> Footprint:
    """A generated kernel allocates only what it writes."""
    op, fused = key.op, key.fused
    assert fused
    size = op.output.local_bytes(strategy.outputs[0], mesh) * is_stored
    gradients = {
        at: op.inputs[at].local_bytes(strategy.inputs[at], mesh) * (at in fused.written_gradients)
        for at in op.autograd.differentiable
    }
    saved = fused.saved_inputs, fused.saved_outputs
    return Footprint((size,), size, *saved, 0, sum(gradients.values()), gradients)


class MemorySimulation:
    """Of one micro-batch in one virtual stage."""

    tracker_type = MemoryTracker

    def __init__(self, analysis: GraphAnalysis, step: ir.Step, copies: Mapping[Op, int]) -> None:
        self._analysis, self._step, self._copies = analysis, step, copies
        self._graph, self._assignment = step.stage.graph, step.stage.assignment
        self.tracker = self.tracker_type()
        self._block = self.tracker.allocator()
        # A compiled region's caller holds all that it passes in, until the region returns.
        self._regions, self._passed = regions(step.stage, step.forward), list[Any]()
        self._footprints, self._bytes = self._all_footprints(), functools.cache(self._edge_bytes)
        self._tensors: dict[ir.Tensor, Block | None] = {}  # None for what is counted throughout
        self._gradients: dict[ir.Tensor, Any] = {}
        self._saved: dict[Op, list[Block | None]] = {}
        self._flights: dict[ir.Transfer, Any] = {}
        self._lasting: dict[ir.Transfer | Op, tuple[Op, Any]] = {}  # through all micro-batches
        self._collected: dict[Op, int] = {}
        self._packed: dict[Op, int] = {}  # the largest bucket that each gradient may fill
        self._handlers: dict[type, Callable[[Any], None]] = {
            ir.Compute: self._compute,
            ir.Recompute: self._recompute,
            ir.Backward: self._backward,
            ir.Communicate: self._communicate,
            ir.Start: self._start,
            ir.Wait: self._wait,
            ir.Accumulate: self._accumulate,
            ir.Receive: self._receive,
            ir.Send: self._send,
            ir.Free: self._free,
        }

    def peaks(self) -> Peaks:
        graph, tracker, step = self._graph, self.tracker, self._step
        stored = {op: self._price(op) for op in graph.ops if op.kind in _STORED}
        copies = {op: self._copies.get(op, 1) for op in stored}
        for op, memory in stored.items():
            self._store(op, PARAMETERS, copies[op] * memory.parameter_bytes)
            self._store(op, OPTIMIZER, copies[op] * memory.optimizer_bytes)
            self._store(op, ACTIVATIONS, memory.activation_bytes)
        if graph.micro_batches > 1:  # the second is like all later ones
            self._pass(step.forward), self._pass(step.backward)
        last_bucket_bytes, found = self._pack_buckets(), self._both_passes()
        # The last micro-batch turns the sums into gradients, which are no larger.
        for what in list(self._lasting):
            before = tuple(tracker.parts)
            count = self._copies.get(self._lasting.pop(what)[0], 1)
            tracker.repeat_since(before, count - 1)
        for op, memory in stored.items():
            missing_bytes = memory.gradient_bytes - self._collected.get(op, 0)
            self._store(op, GRADIENTS, copies[op] * missing_bytes)
        tracker.briefly(last_bucket_bytes)
        found[program.GRADIENTS, ""] = tracker.fullest()
        found[BEFORE_OPTIMIZER] = tracker.now()
        here = [op for op in stored if not op.uploaded_as]
        sizes = [stored[op].gradient_bytes for op in here for _ in range(copies[op])]
        optimizer = OPTIMIZERS[self._analysis.optimizer]
        tracker.briefly(optimizer.temporary_bytes(self._assignment.mesh.cluster.device, sizes))
        found[program.OPTIMIZER, ""] = tracker.fullest()
        return found

    def run(self, instructions: Iterable[ir.Instruction]) -> None:
        for each in instructions:
            self._handlers[type(each)](each)

    def _store(self, op: Op, kind: int, size: int) -> None:
        self.tracker.add(kind, size)

    def _both_passes(self) -> Peaks:
        """Of one micro-batch. In a pipeline, `stage_memory` adds the others that are in flight."""
        step, before = self._step, self.tracker.now()
        found = {(program.FORWARD, op.name): x for op, x in self._pass(step.forward).items()}
        found[program.FORWARD, ""], found[program.BACKWARD, ""] = before, self.tracker.now()
        found |= {(program.BACKWARD, op.name): x for op, x in self._pass(step.backward).items()}
        return found

    def _pass(self, body: ir.Body) -> dict[Op, Parts]:
        """The peak at each place. What a block that stands for many leaves counts for all."""
        tracker, fullest = self.tracker, dict[Op, Parts]()
        places = itertools.groupby(body, _place)
        for copies, loop in itertools.groupby(places, lambda pair: self._copies.get(pair[0], 1)):
            before, own = tuple(tracker.parts), {}
            for place, instructions in loop:
                self.run(instructions)
                own[place] = tracker.fullest()
            if copies > 1 and sum(added := tracker.repeat_since(before, copies - 1)) > 0:
                own = {op: tuple(map(operator.add, x, added)) for op, x in own.items()}
            fullest |= own
        return fullest

    def _pack_buckets(self) -> int:
        """A bucket is a copy of its gradients. Returns the size of the largest.

        Where the buckets end is left out, since an abridged graph doesn't tell.
        """
        total = largest = 0
        for bucket in self._step.buckets():
            for op in reversed(bucket.parameters):
                largest = max(largest, size := self._step.stage.local_bytes(op.output))
                total += size * self._copies.get(op, 1) * (size < BUCKET_BYTES)
                if bucket.overlapped:
                    is_copied = size >= BUCKET_BYTES and not has_own_gradient(self._graph, op)
                    self._packed[op] = size if is_copied else min(total, BUCKET_BYTES)
        return max(min(total, BUCKET_BYTES), largest)

    def _free(self, each: ir.Free) -> None:
        for tensor in each.tensors:
            del self._tensors[tensor]

    def _compute(self, each: ir.Compute) -> None:
        op, tensors = each.op, self._tensors
        if op.target is None:
            tensors.update(dict.fromkeys(each.outputs))
            if op.kind in (kinds.WRITE, kinds.ASSIGN):  # it is written after backward
                self._lasting[op] = each.place, tensors[each.inputs[0]]
            return
        if (region := self._regions.get(op)) and each is region[0]:
            self._passed = [tensors.get(x) for compute in region for x in compute.inputs]
        own = self._run_op(each)
        if self._graph.runs_backward(op):
            saved = self._footprints[op].saved_inputs.difference(each.restored)
            inputs = [tensors[each.inputs[at]] for at in saved]
            self._saved[op] = inputs if each.recomputes_saved else inputs + own
        if region and each is region[-1]:
            self._passed = []

    def _enter_backward(self, each: ir.Recompute | ir.Backward) -> None:
        """At the first of a region's own instructions, takes hold of all that it is passed."""
        region = self._regions.get(each.forward.op)
        if region and not self._passed and self._regions.get(each.place) is region:
            self._passed = [list(self._saved.get(x.op, ())) for x in region]
            self._passed += [self._tensors.get(name) for x in region for name in x.inputs]
            self._passed += [self._gradients.get(name) for x in region for name in x.outputs]

    def _recompute(self, each: ir.Recompute) -> None:
        self._enter_backward(each)
        own = self._run_op(each.forward)
        if self._passed and each.forward.op in self._graph.fused:
            # Inductor leaves the matmuls for weights' gradients, which read these, to the last.
            self._passed += [self._tensors[x] for x in each.forward.outputs]
        if each.forward.recomputes_saved:
            self._saved[each.forward.op] += own

    def _run_op(self, each: ir.Compute) -> list[Block | None]:
        """Returns what it saves beside its inputs."""
        op, tensors = each.op, self._tensors
        if op.is_view:
            tensors.update(dict.fromkeys(each.outputs, tensors[each.inputs[0]]))
            return []
        found, kind = self._footprints[op], self._kind(op.output)
        self.tracker.briefly(found.forward_bytes)
        outputs = [self._block(kind, size) for size in found.output_bytes]
        tensors.update(zip(each.outputs, outputs, strict=False))
        inside = self._block(kind, found.inside_bytes) if found.inside_bytes else None
        return [inside, *(outputs[at] for at in found.saved_outputs)]

    def _backward(self, each: ir.Backward) -> None:
        forward, op = each.forward, each.forward.op
        if op.kind == kinds.SEED:
            layout, mesh = self._assignment.strategies[op].inputs[0], self._assignment.mesh.shape
            size = op.inputs[0].local_bytes(layout, mesh)
            return self._add_gradient(forward.inputs[0], self._block(TEMPORARIES, size))
        if op.target is None:
            self._gradients.update({forward.inputs[at]: None for at in op.autograd.differentiable})
            return
        self._enter_backward(each)
        incoming = [self._gradients.pop(x) for x in forward.outputs if x in self._gradients]
        found = self._footprints[op]
        self.tracker.briefly(found.backward_bytes * bool(incoming))
        del self._saved[op]
        sizes = found.gradient_bytes.items() if incoming else ()
        new = {at: self._block(TEMPORARIES, size) if size else incoming for at, size in sizes}
        del incoming
        for at in sorted(new, reverse=True):
            tensor = forward.inputs[at]
            if op in self._graph.fused and op in self._regions and not found.gradient_bytes[at]:
                self._gradients[tensor] = self._gradients.get(tensor), new.pop(at)  # no sum is made
            else:
                self._add_gradient(tensor, new.pop(at))
        with_backward = (x for x in self._regions.get(op, ()) if self._graph.runs_backward(x.op))
        if forward is next(with_backward, None):
            self._passed = []

    def _add_gradient(self, tensor: ir.Tensor, term: Any) -> None:
        if tensor in self._gradients and not isinstance(tensor, Use):
            value = tensor.value if isinstance(tensor, ir.Shared) else tensor
            if not self._analysis.stays_put(value):
                layout = self._assignment.ends_of(self._graph, value)[1]
                term = self._block(
                    TEMPORARIES, value.local_bytes(layout, self._assignment.mesh.shape)
                )
        self._gradients[tensor] = term

    def _accumulate(self, each: ir.Accumulate) -> None:
        if isinstance(what := each.what, Op):
            if what.output in self._gradients and what not in self._collected:
                del self._gradients[what.output]  # it becomes the parameter's gradient
                is_halved = what.sums_in_half and what in self._packed  # in its bucket
                is_halved &= self._graph.micro_batches == 1
                self._collected[what] = self._price(what).gradient_bytes // (1 + is_halved)
                self._store(what, GRADIENTS, self._collected[what])
            self.tracker.briefly(self._packed.get(what, 0))
            self._gradients.pop(what.output, None)
        elif what not in self._lasting and not self._gradients.keys().isdisjoint(what.outputs):
            size = sum(carried(x).widening * needs.end_bytes for x, needs in self._each(what))
            self._lasting[what] = each.place, self._block(GRADIENTS, size)

    def _communicate(self, each: ir.Communicate) -> None:
        transfer = each.what
        assert isinstance(transfer, ir.Transfer)
        if transfer.phase != program.BACKWARD:
            self._arrive(each.place, transfer, [self._tensors[x] for x in transfer.inputs])
        elif transfer.outputs[0] in self._gradients:
            moved = self._transposed(next(self._each(transfer))[1], transfer.outputs[0])
            if not transfer.once:
                self._add_gradient(transfer.inputs[0], moved)

    def _start(self, each: ir.Start) -> None:
        if not isinstance(transfer := each.what, ir.Transfer):
            return
        is_coalesced, size = len(transfer.edges) > 1, 0
        if transfer.phase != program.BACKWARD:
            for _, needs in self._each(transfer) if transfer not in self._lasting else ():
                size += needs.flight_there_bytes + is_coalesced * needs.back[0].result_bytes
            inputs = [self._tensors[x] for x in transfer.inputs]
            self._flights[transfer] = self._block(GATHERED, size), inputs
            return
        # Autograd holds the gradients of coalesced weights until they are copied into one buffer.
        held = [self._gradients.get(tensor) for tensor in transfer.outputs * is_coalesced]
        width = carried(transfer.edges[0]).widening
        for (_, needs), tensor in zip(self._each(transfer), transfer.outputs, strict=True):
            if tensor in self._gradients:
                self._transposed(needs, tensor)
                summed = width * needs.back[-1].result_bytes  # what is sent is counted already
                size += summed if transfer.once else needs.flight_back_bytes
        packed_bytes = self._packing_bytes(transfer)
        size += width * packed_bytes * (transfer.once and size > 0)  # beside the sums themselves
        self._flights[transfer] = self._block(TEMPORARIES, size) if size else None
        self.tracker.briefly((width - 1) * packed_bytes * (not transfer.once))
        del held

    def _wait(self, each: ir.Wait) -> None:
        transfer = each.what
        assert isinstance(transfer, ir.Transfer)
        if transfer.phase != program.BACKWARD:
            self.tracker.briefly(self._packing_bytes(transfer) * (transfer not in self._lasting))
            self._arrive(each.place, transfer, self._flights.pop(transfer)[1])
        elif bool(self._flights.pop(transfer)) and not transfer.once:
            for (_, needs), tensor in zip(self._each(transfer), transfer.inputs, strict=True):
                self._add_gradient(tensor, self._block(TEMPORARIES, needs.back[-1].result_bytes))

    def _arrive(self, place: Op, transfer: ir.Transfer, blocks: list[Block | None]) -> None:
        if transfer in self._lasting:
            blocks = self._lasting[transfer][1]
        else:
            for at, (edge, needs) in enumerate(self._each(transfer)):
                for most_bytes, size in needs.there:
                    self.tracker.briefly(most_bytes)
                    blocks[at] = self._block(self._kind(carried(edge)), size)
        if transfer.once:
            self._lasting[transfer] = place, blocks
        self._tensors.update(zip(transfer.outputs, blocks, strict=True))

    def _transposed(self, needs: edge_bytes.EdgeBytes, tensor: ir.Tensor) -> Any:
        moved = gradient = self._gradients.pop(tensor)
        for most_bytes, size in needs.back:
            self.tracker.briefly(most_bytes)
            moved = self._block(TEMPORARIES, size)
        del gradient
        return moved

    def _receive(self, each: ir.Receive) -> None:
        for tensor, size in zip(each.tensors, self._message_bytes(each), strict=True):
            if each.ops[0].kind == kinds.RECEIVE:
                self._tensors[tensor] = self._block(ACTIVATIONS, size)
            else:
                self._add_gradient(tensor, self._block(TEMPORARIES, size))

    def _send(self, each: ir.Send) -> None:
        """`stage_memory` counts the messages that are under way."""
        for tensor in each.tensors:
            self._gradients.pop(tensor, None)

    def _message_bytes(self, each: ir.Send | ir.Receive) -> Iterable[int]:
        return [self._step.stage.local_bytes(*op.inputs, *op.outputs) for op in each.ops]

    def _packing_bytes(self, transfer: ir.Transfer) -> int:
        """Coalesced weights are copied out of one buffer."""
        paths = self._assignment.paths
        return sum(paths[x][0].bytes for x in transfer.edges) if len(transfer.edges) > 1 else 0

    def _each(self, transfer: ir.Transfer) -> Iterator[tuple[Edge, edge_bytes.EdgeBytes]]:
        return ((edge, self._bytes(edge, transfer.overlapped)) for edge in transfer.edges)

    def _edge_bytes(self, edge: Edge, overlapped: int | None) -> edge_bytes.EdgeBytes:
        value, assignment = carried(edge), self._assignment
        start, reshards = assignment.ends_of(self._graph, edge)[0], assignment.paths[edge]
        size, mesh = value.dtype.itemsize, assignment.mesh.shape
        return edge_bytes.needs(value.shape, size, start, reshards, overlapped, mesh)

    def _price(self, op: Op) -> Memory:
        cost_key, strategy = self._analysis.cost_keys[op], self._assignment.strategies[op]
        return price(cost_key, strategy, self._assignment.mesh, self._analysis.optimizer).memory

    def _all_footprints(self) -> dict[Op, Footprint]:
        cost_keys, strategies, mesh = (
            self._analysis.cost_keys,
            self._assignment.strategies,
            self._assignment.mesh,
        )
        ops = (op for op in self._graph.ops if op.target)
        keys = {op: (id(cost_keys[op]), strategies[op], self._fusion(op)) for op in ops}
        samples = {key: op for op, key in keys.items()}
        found = {
            key: footprint(cost_keys[op], key[1], mesh)
            if key[2] is None
            else _fused_footprint(cost_keys[op], key[1], mesh.shape, is_stored=key[2])
            for key, op in samples.items()
        }
        return {op: found[key] for op, key in keys.items()}

    def _fusion(self, op: Op) -> bool | None:
        """None if the op isn't fused, and else whether its output is in memory all the same."""
        fused, region = self._graph.fused.get(op), self._regions.get(op)
        if not (fused and region):
            return None
        uses = self._graph.uses[op.output]
        return fused.is_stored or any(self._regions.get(x.op) is not region for x in uses)

    def _kind(self, value: Value) -> int:
        return GATHERED if value in self._graph.weights else ACTIVATIONS
