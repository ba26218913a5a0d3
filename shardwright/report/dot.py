"""A plan's graph in Graphviz's DOT language: every op, with one copy of each repeated block."""

from collections.abc import Iterator

from costmodel.collectives import ALL_TO_ALL, SEND
from costmodel.units import format_seconds
from planner.plan.program import PlanData, PlannedEdge, Program
from planner.plan.words import grid_text, printable, split_words, splits_text, stages_text
from shardwright.report.details import marks_of, split_family, strategy_of, work_s
from shardwright.report.graph.boxes import communicating
from shardwright.report.graph.diagram import (
    CALLS,
    CallLabel,
    arrow_kind,
    block_marks,
    call_of,
    calls_on,
    inner_collectives,
    send_of,
)
from shardwright.report.outline import Outline, Scope, span_name
from shardwright.report.overview import summed_text
from shardwright.report.summary import savings_text

# Pale forms of the page's colours, so that black text reads on them.
_FILLS = {
    "batch": "#b9dcf5",
    "sequence": "#f7f2a8",
    "expert": "#cfc4f2",
    "head": "#b3e6d3",
    "column": "#fbd9a0",
    "row": "#e6c3e0",
    "replicated": "#e6e6e6",
    "other": "#e3d3c0",
}
_ARROWS = {
    "": "",
    CALLS: ' color="#c2410c" fontcolor="#c2410c" penwidth=2',
    ALL_TO_ALL: ' color="#86198f" fontcolor="#86198f" penwidth=2 style=dashed',
    SEND: ' color="#a3336f" fontcolor="#a3336f" penwidth=3',
}


def dot(plan: PlanData) -> str:
    outline = Outline(plan.program)
    grid = grid_text(plan.program.stage_count, plan.program.mesh)
    title = (
        f"{plan.cluster.name}, {'mesh ' * (not plan.program.is_pipeline)}{grid}: "
        f"{format_seconds(plan.step_time_s)} a step. All times are predicted."
    )
    saves = savings_text(plan)
    notes = filter(None, [saves and f"Saves memory by: {saves}", summed_text(plan.program)])
    lines = [
        f"graph [label={_label(title, *notes)} labelloc=t fontname=Helvetica]",
        # A border would also be drawn between a node's stripes, through its text.
        "node [shape=box penwidth=0 fontname=Helvetica fontsize=11]",
        "edge [fontname=Helvetica fontsize=10]",
        *_nodes(outline, outline.root),
        *dict.fromkeys(_edges(outline)),
    ]
    return "digraph plan {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _label(*lines: str) -> str:
    """Quotes lines as a label. In one, Graphviz reads only backslashes and HTML entities."""
    special = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(special) for line in lines) + '"'


def _nodes(outline: Outline, scope: Scope) -> Iterator[str]:
    for index in scope.loose:
        op = outline.ops[index]
        time_s = work_s(op) + op.optimizer_s
        lines = [op.name, f"{splits_text(op.splits)}  {strategy_of(outline.program, op)}"]
        lines += [format_seconds(time_s)] if time_s else []
        lines += [_call_text(call_of(call)) for call in inner_collectives(outline.program, op)]
        lines += filter(None, (stages_text(op.stages), *marks_of(op)))
        fills = [_FILLS[split_family(word)] for word in split_words(op.splits)]
        style = "striped" if len(fills) > 1 else "filled"
        yield f'op{index} [label={_label(*lines)} style={style} fillcolor="{":".join(fills)}"]'
    for copies in scope.folders:
        first, name = copies[0], span_name([copy.module.path for copy in copies])
        ops = [outline.ops[index] for index in first.module.ops]
        marks = filter(None, (stages_text(x for op in ops for x in op.stages), *block_marks(ops)))
        label = _label(f"{name} ×{len(copies)}" if len(copies) > 1 else name, *marks)
        yield f"subgraph cluster_{first.module.ops[0]}_{first.module.path.count('.')} {{"
        yield f"  label={label} labeljust=l style=rounded"
        yield from (f"  {line}" for line in _nodes(outline, first))
        yield "}"


def _edges(outline: Outline) -> Iterator[str]:
    """DOT's edges. Repeated blocks are drawn once, so the edge to the next block loops back."""
    leader, program = outline.leader, outline.program
    for user, op in enumerate(outline.ops):
        for edge in op.inputs:
            producer = outline.index[edge.op]
            start = f"op{leader[producer]}"
            shared = outline.ops[producer].outputs[edge.output]
            if communicating(shared.reshards):
                # One collective serves all the users, so their edges fan out after it.
                fork = f"shared{leader[producer]}_{edge.output}"
                yield f"{fork} [shape=point]"
                yield _edge(program, start, fork, shared, "arrowhead=none")
                start = fork
            send = send_of(program, edge, op)
            goes_back = leader[producer] >= leader[user]
            extra = "constraint=false" if goes_back else ""
            yield _edge(program, start, f"op{leader[user]}", edge, extra, send)


def _call_text(call: CallLabel) -> str:
    return " ".join(filter(None, call))


def _edge(
    program: Program,
    start: str,
    end: str,
    edge: PlannedEdge,
    extra: str,
    send: CallLabel | None = None,
) -> str:
    reshards, calls = communicating(edge.reshards), calls_on(program, edge, "(again in backward)")
    calls = (send, *calls) if send else calls
    label = f" label={_label(*map(_call_text, calls))}" if calls else ""
    attributes = (extra + label + _ARROWS[SEND if send else arrow_kind(reshards)]).strip()
    return f"{start} -> {end}" + (f" [{attributes}]" if attributes else "")
