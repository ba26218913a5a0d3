"""The memory of one device over a step, found by playing the step with sizes in place of tensors.

A block is freed when its last holder lets go, as a tensor is, so the executor's recipes work here
unchanged. Gradients are taken to be None at the start, as `zero_grad` leaves them.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from costmodel.collectives import ALL_REDUCE, ALL_TO_ALL
from costmodel.layout import Layout, local_shape
from costmodel.memory import OPTIMIZERS, Memory
from costmodel.redistribution import KEEP, Step
from planner import kinds
from planner.footprint import Footprint, footprint
from planner.graph import Op, Use, Value
from planner.plan import ACCUMULATED, Peaks
from planner.pricing import BUCKET_BYTES, price
from planner.recipes import Held, Recipe
from planner.schedule import Schedule, Way, carried, running_order, saves_own_work
from planner.setting import Assignment, Setting

# Positions among a Memory's parts.
_PARAMETERS, _GRADIENTS, _OPTIMIZER, _ACTIVATIONS, _GATHERED, _TEMPORARIES = range(6)
# For the copies that kernels make of strided tensors, and other small ones that go unmodelled.
_ALLOWANCE = 0.02
_LATER = object()  # in the place of a gradient that goes back only after the last micro-batch


class _Ledger:
    def __init__(self) -> None:
        self.parts, self.total = [0] * 6, 0
        self._fullest, self._most = tuple(self.parts), 0

    def add(self, kind: int, size: int) -> None:
        self.parts[kind] += size
        self.total += size
        if self.total > self._most:
            self._fullest, self._most = tuple(self.parts), self.total

    def briefly(self, size: int) -> None:
        self.add(_TEMPORARIES, size)
        self.add(_TEMPORARIES, -size)

    def repeat_since(self, before: Sequence[int], more: int) -> None:
        """Change as much again as since `before`, `more` times."""
        self.parts = [
            now + more * (now - then) for now, then in zip(self.parts, before, strict=True)
        ]
        self.total = sum(self.parts)
        self._fullest, self._most = tuple(self.parts), self.total

    def fullest(self) -> tuple[int, ...]:
        """Since the last call."""
        *parts, temporaries = self._fullest
        allowance = math.ceil(_ALLOWANCE * self._most)
        self._fullest, self._most = tuple(self.parts), self.total
        return (*parts, temporaries + allowance)


class _Block:
    __slots__ = ("_kind", "_ledger", "_size")

    def __init__(self, ledger: _Ledger, kind: int, size: int) -> None:
        self._ledger, self._kind, self._size = ledger, kind, size
        ledger.add(kind, size)

    def __del__(self) -> None:
        self._ledger.add(self._kind, -self._size)


def peaks(
    setting: Setting,
    assignment: Assignment,
    schedule: Schedule,
    copies: Mapping[Op, int] | None = None,
) -> Peaks:
    """In an abridged graph, one block stands for several: its ops have that many `copies`."""
    return _Step(setting, assignment, schedule, copies or {}).play()


class _Step:
    def __init__(
        self, setting: Setting, assignment: Assignment, schedule: Schedule, copies: Mapping[Op, int]
    ) -> None:
        self._copies = copies
        self._setting, self._assignment, self._schedule = setting, assignment, schedule
        self._graph, self._mesh, self._ledger = setting.graph, assignment.mesh, _Ledger()
        self._block = functools.partial(_Block, self._ledger)
        self._tape: dict[Op, tuple[list[Recipe], Any]] = {}  # what to make again; what is saved
        self._collected: dict[Op, int] = {}
        self._weights: dict[Way, _Block] = {}
        self._sums: dict[Way, _Block] = {}

    def play(self) -> Peaks:
        graph, ledger = self._graph, self._ledger
        stored = {op: self._price(op) for op in graph.ops if op.kind in kinds.SOURCES}
        copies = {op: self._copies.get(op, 1) for op in stored}
        for op, memory in stored.items():
            ledger.add(_PARAMETERS, copies[op] * memory.parameter_bytes)
            ledger.add(_OPTIMIZER, copies[op] * memory.optimizer_bytes)
            ledger.add(_ACTIVATIONS, memory.activation_bytes)
        for _ in range(min(graph.micro_batches, 2)):  # the second is like all later ones
            forward, backward = self._forward(), self._backward()
        # The last micro-batch turns the sums into gradients, which are no larger.
        for op, _ in self._repeating(running_order(graph)):
            ways: list[Way] = [*op.outputs, *(Use(op, at) for at in range(len(op.inputs)))]
            for way in ways if self._weights else ():
                self._weights.pop(way, None)
                self._sums.pop(way, None)
        for op, memory in stored.items():
            ledger.add(
                _GRADIENTS, copies[op] * (memory.gradient_bytes - self._collected.get(op, 0))
            )
        ledger.briefly(self._bucket_bytes(stored))
        gradients = ledger.fullest()
        sizes = [x.gradient_bytes for op, x in stored.items() for _ in range(copies[op])]
        optimizer = OPTIMIZERS[self._setting.optimizer]
        ledger.briefly(optimizer.temporary_bytes(self._mesh.cluster.device, sizes))
        there, back = (
            tuple(phase.get(op, ()) for op in graph.ops) for phase in (forward, backward)
        )
        return Peaks(there, back, gradients, ledger.fullest())

    def _repeating(
        self, order: Sequence[tuple[Op, list[Value]]]
    ) -> Iterator[tuple[Op, list[Value]]]:
        """Goes through `order`. What a block that stands for many leaves behind counts for all."""
        for copies, run in itertools.groupby(order, lambda item: self._copies.get(item[0], 1)):
            before = tuple(self._ledger.parts)
            yield from run
            if copies > 1:
                self._ledger.repeat_since(before, copies - 1)

    def _forward(self) -> dict[Op, tuple[int, ...]]:
        values: dict[Value, Held[Any]] = {}
        fullest = {}
        for op, frees in self._repeating(running_order(self._graph)):
            held = [self._move(Use(op, at), values[x]) for at, x in enumerate(op.inputs)]
            if op.target:
                held = self._call(op, held)
            elif op.kind in (kinds.WRITE, kinds.ASSIGN):
                self._weights[Use(op, 0)] = held[0].item  # it is written after backward
            else:
                held = [Held(None)]  # a source is counted throughout
            values |= {x: self._move(x, made) for x, made in zip(op.outputs, held, strict=False)}
            del held
            for value in frees:
                del values[value]
            fullest[op] = self._ledger.fullest()
        return fullest

    def _call(self, op: Op, inputs: list[Held[Any]]) -> list[Held[Any]]:
        schedule, found = self._schedule, self._footprint(op)
        outputs, inside = self._compute(op, *(held.item for held in inputs))
        needs = schedule.needs.get(op, ())
        first = [_recipe_for(inputs[at]) for at in needs]
        saved = [inputs[at].item for at in found.saved_inputs if at not in needs]
        recipes: list[Recipe | None] = [None] * len(outputs)
        if op in schedule.repeated:
            again = Recipe(functools.partial(self._compute, op), list(map(_recipe_for, inputs)))
            recipes = [
                again.output(at) if x in schedule.repeated else None
                for at, x in enumerate(op.outputs)
            ]
            first += [again] * saves_own_work(self._graph, op)
        if op not in schedule.repeated or not saves_own_work(self._graph, op):
            saved += [inside, *(outputs[at] for at in found.saved_outputs)]
        if self._graph.runs_backward(op):
            self._tape[op] = first, saved
        return list(map(Held, outputs, recipes))

    def _compute(self, op: Op, *inputs: _Block | None) -> tuple[list[Any], _Block | None]:
        if op.is_view:
            return [inputs[0]] * len(op.outputs), None
        found, kind = self._footprint(op), self._kind(op.output)
        self._ledger.briefly(found.forward_bytes)
        outputs = [self._block(kind, size) for size in found.output_bytes]
        return outputs, self._block(kind, found.inside_bytes)

    def _move(self, way: Way, held: Held[Any]) -> Held[Any]:
        schedule = self._schedule
        if way not in schedule.paths:
            return held
        if schedule.moves_once(way):
            if way not in self._weights:
                self._weights[way] = self._moved(way, held.item)
            return Held(self._weights[way])
        again = functools.partial(self._moved, way)
        recipe = Recipe(again, [_recipe_for(held)]) if way in schedule.repeated else None
        return Held(again(held.item), recipe)

    def _moved(self, way: Way, block: _Block) -> _Block:
        value = carried(way)
        for step, before in self._steps(way):
            if step.kind != KEEP:
                size = value.local_bytes(step.layout, self._mesh.shape)
                self._ledger.briefly(size + self._packing_bytes(value, before, step))
                block = self._block(self._kind(value), size)
        return block

    def _backward(self) -> dict[Op, tuple[int, ...]]:
        gradients: dict[Value, Any] = {}
        fullest = {}
        for op, _ in self._repeating(running_order(self._graph)[::-1]):
            if self._graph.runs_backward(op):
                self._send_back(op, self._differentiate(op, gradients), gradients)
                fullest[op] = self._ledger.fullest()
        return fullest

    def _differentiate(self, op: Op, gradients: dict[Value, Any]) -> dict[int, Any]:
        incoming = [self._send(x, gradients.pop(x)) for x in op.outputs if x in gradients]
        if incoming and all(gradient is _LATER for gradient in incoming):
            self._tape.pop(op, None)
            return dict.fromkeys(op.autograd.differentiable, _LATER)
        if op.kind == kinds.PARAMETER and op not in self._collected:
            del incoming  # it becomes the parameter's gradient
            self._collected[op] = self._price(op).gradient_bytes
            self._ledger.add(_GRADIENTS, self._collected[op])
        if op.target is None:
            return dict.fromkeys(op.autograd.differentiable)
        for recipe in self._tape[op][0]:
            recipe.get()
        found = self._footprint(op)
        self._ledger.briefly(found.backward_bytes)
        del self._tape[op]
        return {
            at: self._block(_TEMPORARIES, size) if size else incoming
            for at, size in found.gradient_bytes.items()
        }

    def _send_back(self, op: Op, new: dict[int, Any], gradients: dict[Value, Any]) -> None:
        for at in sorted(new, reverse=True):
            value, gradient = op.inputs[at], self._send(Use(op, at), new.pop(at))
            if gradient is _LATER:
                gradient = gradients.get(value, _LATER)
            elif gradients.get(value, _LATER) is not _LATER and not self._setting.stays_put(value):
                gradient = self._block(
                    _TEMPORARIES, value.local_bytes(self._start(Use(op, at)), self._mesh.shape)
                )
            gradients[value] = gradient

    def _send(self, way: Way, gradient: Any) -> Any:
        if way not in self._schedule.paths or gradient is _LATER:
            return gradient
        if self._schedule.hold(way) == ACCUMULATED and way not in self._sums:
            value = carried(way)
            size = value.local_bytes(self._schedule.paths[way][-1].layout, self._mesh.shape)
            self._sums[way] = self._block(_GRADIENTS, size * max(1, 4 // value.dtype.itemsize))
        moved = self._move_back(way, gradient)
        return _LATER if way in self._sums else moved

    def _move_back(self, way: Way, gradient: Any) -> Any:
        value, last = carried(way), gradient
        for step, before in reversed(self._steps(way)):
            if step.kind != KEEP:
                size = value.local_bytes(before, self._mesh.shape)
                extra = size + self._packing_bytes(value, before, step)
                wide = 2 * (extra + value.local_bytes(step.layout, self._mesh.shape))
                self._ledger.briefly(wide if step.widens else extra)
                last = self._block(_TEMPORARIES, size)
        return last

    def _packing_bytes(self, value: Value, before: Layout, step: Step) -> int:
        """Blocks that don't lie one after another are copied into or out of the buffer."""
        shapes = [local_shape(value.shape, x, self._mesh.shape) for x in (before, step.layout)]
        shards = [x[axis] for x in (before, step.layout) for axis in step.axes if x[axis].is_shard]
        if step.kind == ALL_REDUCE:
            return 0
        size = max(map(math.prod, shapes)) * value.dtype.itemsize
        is_even = all(max(a, b) % min(a, b) == 0 for a, b in zip(*shapes, strict=True))
        dim, outer = shards[0]
        leads = outer == 1 and math.prod(shapes[0][:dim]) == 1
        is_plain = leads and all(shard.dim == dim for shard in shards)
        return size * ((step.kind == ALL_TO_ALL) + (not is_plain) + (not is_even))

    def _bucket_bytes(self, stored: dict[Op, Memory]) -> int:
        """A bucket is a copy of its gradients."""
        held = self._assignment.strategies
        replicated = (
            memory.gradient_bytes
            for op, memory in stored.items()
            if not all(placement.is_shard for placement in held[op].outputs[0])
        )
        sizes = sorted(replicated) or [0]
        return max(min(sum(sizes), BUCKET_BYTES), sizes[-1])

    def _steps(self, way: Way) -> Sequence[tuple[Step, Layout]]:
        steps = self._schedule.paths[way]
        return list(zip(steps, [self._start(way), *(step.layout for step in steps)], strict=False))

    def _start(self, way: Way) -> Layout:
        return self._assignment.ends_of(self._graph, way)[0]

    def _price(self, op: Op) -> Memory:
        role, strategy = self._setting.roles[op], self._assignment.strategies[op]
        return price(role, strategy, self._mesh, self._setting.optimizer).memory

    def _footprint(self, op: Op) -> Footprint:
        return footprint(self._setting.roles[op], self._assignment.strategies[op], self._mesh)

    def _kind(self, value: Value) -> int:
        return _GATHERED if value in self._graph.weights else _ACTIVATIONS


def _recipe_for(held: Held[Any]) -> Recipe:
    return held.recipe or Recipe.of(held.item)
