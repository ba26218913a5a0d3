"""Builds the nodes and arrows of one picture of the graph: ops, folded modules and collectives.

Nodes refer to ops by their positions within the scope, so identical blocks share one diagram.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from typing import NamedTuple

from costmodel.collectives import ALL_TO_ALL, SEND, Collective
from costmodel.redistribution import Reshard
from costmodel.units import format_bytes, format_seconds
from planner.graph.kinds import INPUT, PARAMETER, SOURCES
from planner.plan.program import PlannedEdge, PlannedInput, PlannedOp, Program
from planner.plan.words import (
    axes_text,
    count_calls,
    counted,
    kind_text,
    printable,
    split_words,
    stages_text,
)
from shardwright.report.details import marks_of
from shardwright.report.graph.boxes import boxes, communicating, main_op, stages_crossed
from shardwright.report.graph.tangles import tangled
from shardwright.report.outline import Outline, Scope, span_name
from shardwright.report.summary import checkpointing_mark

BOX, FOLDER, CALLS, PORT = "box", "folder", "calls", "port"


class CallLabel(NamedTuple):
    kind: str
    size: str
    where: str
    again: str = ""  # a mark, if it is repeated for backward


class Node(NamedTuple):
    """A box of ops, a folded module, an edge's collectives, or a port for an edge's far end.

    `target` is what a click leads to: an op, or the number of the folder or the port.
    """

    type: str
    target: int
    title: str = ""
    note: str = ""
    time: str = ""  # its compute in a step
    splits: tuple[str, ...] = ()
    ops: tuple[int, ...] = ()
    calls: tuple[CallLabel, ...] = ()
    copies: int = 1
    marks: tuple[str, ...] = ()
    is_source: bool = False


class Arrow(NamedTuple):
    source: int
    target: int
    kind: str  # "" for an edge without a collective


class Diagram(NamedTuple):
    nodes: tuple[Node, ...]
    arrows: tuple[Arrow, ...]


def diagram(
    outline: Outline, scope: Scope, flagged: Collection[str], every_op: bool
) -> tuple[Diagram, list[int]]:
    """The scope's diagram, and the op that each of its ports stands for.

    With `every_op`, small ops aren't merged into boxes. `flagged` ops never are.
    """
    builder = _DiagramBuilder(outline, scope)
    groups = [[op] for op in scope.loose] if every_op else boxes(outline, scope.loose, flagged)
    for members in groups:
        builder.add_box(members, flagged)
    for number, copies in enumerate(scope.folders):
        builder.add_folder(number, copies)
    for index in scope.module.ops:
        builder.connect(index)
    return builder.finished(), builder.ports


def call_of(reshard: Reshard | Collective) -> CallLabel:
    return CallLabel(kind_text(reshard.kind), format_bytes(reshard.bytes), axes_text(reshard.axes))


def inner_collectives(program: Program, op: PlannedOp) -> list[Collective]:
    """The collectives inside the op, such as experts' all-to-alls, in one forward."""
    calls = [call for call in op.exchanges if not call.backward]
    return calls[: len(calls) // program.micro_batches // (1 + bool(op.recompute_s))]


def calls_on(program: Program, edge: PlannedEdge, mark: str) -> tuple[CallLabel, ...]:
    """Labels for an edge's collectives, with `mark` if backward runs them again."""
    again = mark if program.repeats(edge) else ""
    return tuple(call_of(reshard)._replace(again=again) for reshard in communicating(edge.reshards))


def send_of(program: Program, edge: PlannedInput, user: PlannedOp) -> CallLabel | None:
    """A label for the edge's pipeline send, if any. It names no stage, so blocks stay equal."""
    producer = program.by_name[edge.op]
    if not (count := stages_crossed(producer, user)):
        return None
    sent = program.stages[producer.stages[0]].sent
    size = next(each.bytes for each in sent if (each.op, each.output) == (edge.op, edge.output))
    return CallLabel(SEND, format_bytes(size), "next stage" if count == 1 else f"{count} stages on")


def block_marks(ops: list[PlannedOp]) -> tuple[str, ...]:
    hosted = [op.on_host for op in ops]
    host = "offloaded" if all(hosted) else "partly offloaded" * any(hosted)
    return tuple(filter(None, [checkpointing_mark(ops), host]))


def _box_marks(shown: PlannedOp, ops: list[PlannedOp]) -> tuple[str, ...]:
    """The tags of the box's main op, and as "partly" any that only its other ops have."""
    own = marks_of(shown)
    others = dict.fromkeys(mark for op in ops for mark in marks_of(op) if mark not in own)
    return (*own, *(f"partly {mark}" for mark in others))


def arrow_kind(reshards: tuple[Reshard, ...]) -> str:
    return ALL_TO_ALL if any(s.kind == ALL_TO_ALL for s in reshards) else CALLS if reshards else ""


class _DiagramBuilder:
    def __init__(self, outline: Outline, scope: Scope) -> None:
        self._outline, self._ops, self._path = outline, outline.ops, scope.module.path
        self._place = {op: place for place, op in enumerate(scope.module.ops)}
        self._spans_stages = len({self._ops[op].stages for op in scope.module.ops}) > 1
        self._nodes: list[Node] = []
        self._op_of: list[int] = []  # for each node, an op of it
        self._node_of: dict[int, int] = {}
        self._keyed: dict[Hashable, int] = {}
        self._repeats: Counter[int] = Counter()
        self._arrows: dict[tuple[int, int], str] = {}
        self.ports: list[int] = []

    def add_box(self, members: list[int], flagged: Collection[str]) -> None:
        ops = [self._ops[index] for index in members]
        shown = main_op(ops, flagged)
        module, own_name = self._relative(shown.module), shown.name.rpartition(":")[2]
        if shown.kind == INPUT:
            key = own_name.removeprefix(f"{INPUT}.")
            title, note = (f"{INPUT} {key}", "") if key.isdecimal() else (key, INPUT)
        elif shown.kind in SOURCES:
            title, note = f"{module}.{own_name}".lstrip("."), shown.kind
        else:
            title, note = (module, own_name) if module else (own_name, "")
        others = sum(op is not shown and op.kind != PARAMETER for op in ops)
        note = note.removesuffix("#1")
        if others:
            note = f"{note} +{others}" if note else f"+{counted(others, 'op')}"
        time_s = self._outline.time_of(members).compute_s
        sizes = Counter[str]()
        for call in (call for op in ops for call in inner_collectives(self._outline.program, op)):
            sizes[call.kind] += call.bytes
        node = Node(
            BOX,
            self._place[self._outline.index[shown.name]],
            printable(title),
            printable(note),
            format_seconds(time_s) if time_s else "",
            split_words(shown.splits),
            tuple(self._place[index] for index in members),
            tuple(CallLabel(kind_text(kind), format_bytes(n), "") for kind, n in sizes.items()),
            marks=self._stage_mark([shown]) + _box_marks(shown, ops),
            is_source=shown.kind in SOURCES,
        )
        self._add(node, self._outline.index[shown.name], members)

    def add_folder(self, number: int, copies: list[Scope]) -> None:
        members = [index for copy in copies for index in copy.module.ops]
        typical = [self._ops[index] for index in copies[len(copies) // 2].module.ops]
        calls = count_calls(call for op in typical for call in op.collectives())
        each = "each: " if len(copies) > 1 else ""
        node = Node(
            FOLDER,
            number,
            printable(span_name([self._relative(copy.module.path) for copy in copies])),
            each + (calls or f"{counted(len(typical), 'op')}, no collectives"),
            format_seconds(self._outline.time_of(members).compute_s),
            split_words(_main_splits(typical)),
            copies=len(copies),
            marks=self._stage_mark(typical) + block_marks(typical),
        )
        self._add(node, members[-1], members)

    def connect(self, index: int) -> None:
        """Draw the arrows into this op, and those from it that leave the scope."""
        outline = self._outline
        for position in range(len(self._ops[index].inputs)):
            self._connect_input(index, position)
        for user in outline.users[index]:
            if user not in self._place:
                for position, edge in enumerate(self._ops[user].inputs):
                    if outline.index[edge.op] == index:
                        self._connect_input(user, position)

    def finished(self) -> Diagram:
        for node, count in self._repeats.items():
            self._nodes[node] = self._nodes[node]._replace(copies=count)
        self._untangle()
        arrows = tuple(Arrow(*ends, kind) for ends, kind in self._arrows.items())
        return Diagram(tuple(self._nodes), arrows)

    def _stage_mark(self, ops: list[PlannedOp]) -> tuple[str, ...]:
        stages = (stage for op in ops for stage in op.stages)
        return (stages_text(stages),) if self._spans_stages else ()

    def _untangle(self) -> None:
        """Replaces arrows that are too long or too many to route with a port at each end."""
        far: defaultdict[tuple[int, str], list[tuple[int, str]]] = defaultdict(list)
        for source, target in sorted(tangled(self._arrows)):
            kind = self._arrows.pop((source, target))
            far[source, "to"].append((target, kind))
            far[target, "from"].append((source, kind))
        for (node, direction), others in far.items():
            if self._nodes[node].type != PORT:
                other, kind = others[0]
                op, title = self._op_of[other], self._nodes[other].title
                if self._nodes[other].type == CALLS:
                    title = printable(self._relative(self._ops[op].name).lstrip(":"))
                port = self._port(op, Node(PORT, 0, title, direction, copies=len(others)))
                self._arrows[(node, port) if direction == "to" else (port, node)] = kind

    def _connect_input(self, user: int, position: int) -> None:
        """Draws one input's edge, with a node for each of its reshards and sends.

        Those of the producer come first, and are shared by all its users. Each is drawn only in
        scopes that hold the op which runs it.
        """
        edge = self._ops[user].inputs[position]
        producer = self._outline.index[edge.op]
        here = self._node_at(producer, ("from", self._ops[producer].module))
        last = self._node_at(user, "to")
        if here == last:
            return
        kind, program = "", self._outline.program
        made, send = (
            self._ops[producer].outputs[edge.output],
            send_of(program, edge, self._ops[user]),
        )
        sender = producer if producer in self._place else user
        for op, part, key in (
            (producer, made, (producer, edge.output)),
            *[(sender, None, (producer, edge.output))] * bool(send),
            (user, edge, (producer, edge.output, last)),
        ):
            calls = calls_on(program, part, "↻ again") if part else (send,) if send else ()
            if op in self._place and calls:
                kind = arrow_kind(communicating(part.reshards)) if part else SEND
                if (key, calls) not in self._keyed:
                    node = Node(CALLS, self._place[op], calls=calls)
                    self._keyed[key, calls] = self._add(node, op)
                stop = self._keyed[key, calls]
                self._repeats[stop] += part is edge
                self._repeats[stop] = max(1, self._repeats[stop])
                self._arrows[here, stop] = kind
                here = stop
        self._arrows[here, last] = kind

    def _node_at(self, index: int, port_key: Hashable) -> int:
        if index in self._node_of:
            return self._node_of[index]
        if port_key not in self._keyed:
            direction = "to" if port_key == "to" else "from"
            self._keyed[port_key] = self._port(index, Node(PORT, 0, note=direction))
        return self._keyed[port_key]

    def _port(self, op: int, node: Node) -> int:
        self.ports.append(op)
        return self._add(node._replace(target=len(self.ports) - 1), op)

    def _add(self, node: Node, op: int, members: Collection[int] = ()) -> int:
        self._node_of.update(dict.fromkeys(members, len(self._nodes)))
        self._nodes.append(node)
        self._op_of.append(op)
        return len(self._nodes) - 1

    def _relative(self, path: str) -> str:
        return path[len(self._path) :].lstrip(".")


def _main_splits(ops: list[PlannedOp]) -> tuple[str, ...]:
    """The split that most of the matmuls' time has, or without matmuls most of all the time."""
    times_s: dict[tuple[str, ...], float] = {}
    for op in [op for op in ops if op.is_major] or ops:
        times_s[op.splits] = times_s.get(op.splits, 0.0) + op.forward_s
    return max(times_s, key=times_s.__getitem__)
