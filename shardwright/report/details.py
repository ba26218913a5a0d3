"""Describes one op for the page and for `explain`: its costs, tensors and strategies."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from costmodel.collectives import Collective
from costmodel.layout import PARTIAL, REPLICATE, Layout, Shape, axes_with, local_shape, slices
from costmodel.redistribution import LOCAL_KINDS, Reshard
from costmodel.units import format_bytes, format_seconds
from planner.graph.kinds import PARAMETER
from planner.plan.program import ACCUMULATED, PlannedEdge, PlannedInput, PlannedOp, Program
from planner.plan.rationale import Candidate, Choice
from planner.plan.words import (
    axes_text,
    bytes_change,
    kind_text,
    seconds_change,
    split_words,
    tuple_text,
)
from shardwright.report import pins
from shardwright.report.experts import expert_sharding, placement_text

_FAMILIES = "batch", "sequence", "head", "expert", "column", "row", "replicated"


def split_family(word: str) -> str:
    """The colour class of a split's label. Row-parallel and other summed dimensions share one."""
    word = word.rpartition("+")[2]  # tokens that travel to their experts
    word = {"sum": "row", "partial": "replicated", "query head": "head"}.get(word, word)
    return word if word in _FAMILIES else "other"


def work_s(op: PlannedOp) -> float:
    """The op's compute time in a whole step: forward, recompute and backward."""
    return op.forward_s + op.recompute_s + op.backward_s


def marks_of(op: PlannedOp) -> tuple[str, ...]:
    return ("recomputed",) * op.recomputed + ("offloaded",) * (op.on_host or op.is_offloaded)


def weight_chain(program: Program, name: str) -> list[PlannedOp]:
    """A parameter, and the casts and views that lead from it to this op. Empty for any other op."""
    chain = [program.by_name[name]]
    while len(chain[-1].inputs) == 1:
        chain.append(program.by_name[chain[-1].inputs[0].op])
    return chain[::-1] if chain[-1].kind == PARAMETER else []


class TensorCard(NamedTuple):
    shape: Shape
    dtype: str
    layout: Layout
    holding: str  # what a device has of it
    reshards: tuple[str, ...]  # before the op for an input, and after it for an output


class StrategyRow(NamedTuple):
    """A strategy of the op, formatted. `pin` is what follows `=`; if empty, `refusal` says why."""

    splits: tuple[str, ...]
    strategy: str
    own: str
    reshards: str
    collectives: str
    own_s: float
    reshards_s: float
    time: str
    time_change: str
    memory_change: str
    pin: str
    refusal: str


class Card(NamedTuple):
    """Everything that is shown of an op but its name, so identical ops share one card."""

    kind: str
    splits: tuple[str, ...]
    strategy: str
    time_s: float
    figures: tuple[tuple[str, str], ...]
    marks: tuple[str, ...]
    notes: tuple[str, ...]
    inputs: tuple[TensorCard, ...]
    stored: tuple[TensorCard | None, ...]  # of each input that is a copy of a weight, that weight
    outputs: tuple[TensorCard, ...]
    calls: tuple[str, ...]  # the op's own collectives, and its gradient's
    strategies: tuple[StrategyRow, ...]  # the chosen strategy, then the runner-ups


class Cards:
    """Builds the card of each op of a program, once for all ops that are identical."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._made: dict[Hashable, Card] = {}
        self._choices = {op: choice for choice in program.rationale.choices for op in choice.ops}
        buckets = (bucket for stage in program.stages for bucket in stage.buckets)
        self._sums = {name: x.all_reduce.axes for x in buckets for name in x.parameters}
        self._sent: dict[str, tuple[str, ...]] = {}
        for number, stage in enumerate(program.stages):
            ahead = (number + 1) % program.stage_count
            for each in stage.sent:
                back = ", and its gradient back" * each.returns_gradient
                text = f"send of {format_bytes(each.bytes)} to stage {ahead}{back}"
                text += _times(program.micro_batches)
                self._sent[each.op] = (*self._sent.get(each.op, ()), text)

    def of(self, index: int) -> Card:
        op, choice = self._program.ops[index], self._choices.get(index)
        # Which inputs are one tensor decides whether a pin can tell them apart.
        names = [(edge.op, edge.output) for edge in op.inputs]
        key = (
            choice.ops[0] if choice else op.name,
            tuple(map(names.index, names)),
            stored := tuple(self._stored(edge) for edge in op.inputs),
            op.outputs,
            op.memory,
            marks_of(op),
            op.time_s,
            pins.sibling_shapes(self._program, op),
            self._sums.get(op.name),
            self._sent.get(op.name),
            op.stages if len(op.stages) > 1 else (),
        )
        if key not in self._made:
            self._made[key] = self._card(op, choice, stored)
        return self._made[key]

    def _stored(self, edge: PlannedInput) -> TensorCard | None:
        """The weight as it is stored, with the reshards up to this edge, if the op gets a copy."""
        if not (chain := weight_chain(self._program, edge.op)):
            return None
        weight, made = chain[0].outputs[0], chain[-1].outputs[edge.output]
        if (weight.layout, weight.dtype, weight.shape) == (edge.layout, made.dtype, made.shape):
            return None
        edges = (each for op in chain for each in op.edges)
        reshards = tuple(text for each in edges for text in _reshard_texts(self._program, each))
        card = _tensor(self._program, weight.shape, weight.dtype, weight)
        return card._replace(reshards=reshards)

    def _card(
        self, op: PlannedOp, choice: Choice | None, stored: tuple[TensorCard | None, ...]
    ) -> Card:
        program = self._program
        tensor = functools.partial(_tensor, program)
        made = [program.by_name[edge.op].outputs[edge.output] for edge in op.inputs]
        calls = [
            f"{_call_text(call)}{_times(count)}, in "
            + ("backward" if call.backward else "forward" + " and recompute" * bool(op.recompute_s))
            for call, count in Counter(op.exchanges).items()
        ]
        if op.name in self._sums:
            calls.append(
                f"all-reduce of its gradient on {axes_text(self._sums[op.name])}, in a bucket"
            )
        calls += self._sent.get(op.name, ())
        items = (choice.chosen, *choice.runner_ups) if choice else ()
        return Card(
            op.kind,
            split_words(op.splits),
            strategy_of(program, op),
            op.time_s,
            _figures(op),
            marks_of(op),
            tuple(_notes(program, op)),
            tuple(
                tensor(source.shape, source.dtype, edge)
                for source, edge in zip(made, op.inputs, strict=True)
            ),
            stored,
            tuple(tensor(out.shape, out.dtype, out) for out in op.outputs),
            tuple(calls),
            tuple(_strategy_row(program, op, choice, item) for item in items if choice),
        )


def strategy_of(program: Program, op: PlannedOp) -> str:
    """The op's strategy as a pin writes it: each input's slice counts, or a source op's own."""
    inputs, outputs = pins.shapes_of(program, op)
    layouts = [edge.layout for edge in op.inputs] or [made.layout for made in op.outputs]
    pairs = zip(inputs or outputs, layouts, strict=True)
    return tuple_text(tuple(slices(len(shape), layout, program.mesh) for shape, layout in pairs))


def _figures(op: PlannedOp) -> tuple[tuple[str, str], ...]:
    calls_s = sum(call.time_s + call.hidden_s for call in op.collectives())
    times_s = {
        "forward": op.forward_s,
        "backward": op.backward_s,
        "recompute": op.recompute_s,
        "optimizer": op.optimizer_s,
        "total collectives": calls_s,
        "copies": sum(each.time_s for each in op.reshards if each.kind in LOCAL_KINDS),
        "host copies": op.transfer_s,
    }
    figures = [(name, format_seconds(time_s)) for name, time_s in times_s.items() if time_s]
    if op.memory.total_bytes:
        figures.append(("memory", format_bytes(op.memory.total_bytes)))
    if op.host_bytes:
        figures.append(("CPU memory", format_bytes(op.host_bytes)))
    return tuple(figures)


def _notes(program: Program, op: PlannedOp) -> Iterator[str]:
    if sharding := expert_sharding(program, op):
        yield f"Here {placement_text(sharding, [op])}"
    if op.recompute_s:
        yield "Activation checkpointing frees its results, and it runs again in backward."
    elif op.recomputed:
        yield "It is checkpointed, but backward needs none of its results, so it runs once."
    if len(op.stages) > 1 and op.kind == PARAMETER:
        yield "It is a tied weight: each stage has a copy, whose gradients are all-reduced."
    elif len(op.stages) > 1:
        yield "Each of its stages makes it for itself, so it is never sent."
    if op.on_host:
        yield "A pin offloads it to the CPU. Keep that pin beside any that you copy from here."
    if op.is_offloaded:
        yield "It is on the CPU with its optimizer state. Each step copies it to the device."
    if program.micro_batches > 1:
        yield (
            f"Its times are summed over the {program.micro_batches} micro-batches. "
            "Shapes and bytes are those of one run."
        )


def _tensor(program: Program, shape: Shape, dtype: str, edge: PlannedEdge) -> TensorCard:
    mesh, layout = program.mesh, edge.layout
    local = local_shape(shape, layout, mesh)
    counts = slices(len(shape), layout, mesh)
    is_even = all(size % count == 0 for size, count in zip(shape, counts, strict=True))
    words = ["full size" if local == shape else f"{'' if is_even else 'up to '}{list(local)} each"]
    if axes := axes_with(layout, PARTIAL, mesh):
        words.append(f"a partial sum on {axes_text(axes)}")
    if axes := axes_with(layout, REPLICATE, mesh):
        words.append(f"replicated on {axes_text(axes)}")
    return TensorCard(shape, dtype, layout, ", ".join(words), _reshard_texts(program, edge))


def _reshard_texts(program: Program, edge: PlannedEdge) -> tuple[str, ...]:
    coalesced = ", coalesced with other small weights" * edge.coalesced
    return tuple(
        _reshard_text(reshard, program.repeats(edge), edge.policy)
        + f"; overlapped{coalesced}" * (at == edge.overlapped)
        for at, reshard in enumerate(edge.reshards)
    )


def _reshard_text(reshard: Reshard, again: int, policy: str) -> str:
    """One reshard and its backward. `again` of its runs bring the tensor back for backward."""
    calls = reshard.collectives()
    if not calls:
        time = format_seconds(reshard.time_s)
        return f"{reshard.kind} on {axes_text(reshard.axes)}, local, {time}"
    parts = [_call_text(calls[0]) + _times(reshard.forward_runs - again)]
    if again:
        parts.append(f"resharded after forward, and run again for backward{_times(again)}")
    if (back := calls[-1]).backward:
        wide = " in float32" * reshard.widens
        when = ", once a step" if policy == ACCUMULATED else _times(reshard.backward_runs)
        parts.append(
            f"in backward {kind_text(back.kind)}{wide}, {format_seconds(back.time_s)}{when}"
        )
    return "; ".join(parts)


def _times(runs: int) -> str:
    return f" x{runs}" if runs > 1 else ""


def _call_text(call: Collective) -> str:
    size, time = format_bytes(call.bytes), format_seconds(call.time_s)
    return f"{kind_text(call.kind)} of {size} on {axes_text(call.axes)}, {time}"


def _strategy_row(program: Program, op: PlannedOp, choice: Choice, item: Candidate) -> StrategyRow:
    inputs, outputs = pins.counts_of(program, op, item)
    strategy = tuple_text(inputs or outputs)
    if inputs and outputs and not choice.inputs_decide:
        strategy += f" -> {tuple_text(outputs)}"
    refusal = pins.refusal(program, op, choice, item)
    return StrategyRow(
        split_words(item.splits),
        strategy,
        format_seconds(item.own_s),
        format_seconds(item.redistribution_s),
        ", ".join(dict.fromkeys(map(kind_text, item.collectives))),
        item.own_s,
        item.redistribution_s,
        format_seconds(item.time_s),
        seconds_change(item.time_s - choice.chosen.time_s),
        bytes_change(item.memory_bytes - choice.chosen.memory_bytes),
        "" if refusal else pins.strategy_text(program, op, item, choice.inputs_decide),
        refusal,
    )
