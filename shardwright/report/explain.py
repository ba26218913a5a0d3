"""`shardwright explain`: a whole plan, a module or one op, as terminal text."""

import difflib
import fnmatch
from collections.abc import Iterator

from costmodel.errors import ShardwrightError
from costmodel.layout import slices
from costmodel.memory import Memory
from costmodel.units import format_bytes, format_seconds
from planner.graph.kinds import PARAMETER
from planner.plan.program import PlanData, PlannedOp, Program
from planner.plan.words import (
    Row,
    count_calls,
    counted,
    kind_text,
    memory_parts,
    memory_text,
    mesh_text,
    percent,
    printable,
    splits_text,
    stages_text,
    table,
    tuple_text,
)
from shardwright.report import costs, overview, pins
from shardwright.report.details import Card, Cards, TensorCard, marks_of, strategy_of, weight_chain
from shardwright.report.experts import expert_lines, expert_maps
from shardwright.report.findings import findings, named_ops
from shardwright.report.outline import Outline, span_name
from shardwright.report.peak import peak_rows
from shardwright.report.pipeline import schedule_lines, schedule_text, stage_table
from shardwright.report.summary import baseline_rows, opening, savings, strategy_rows

_MOST_OPS_LISTED = 24
_MOST_HOMES = 8


def explain(plan: PlanData, subject: str | None = None) -> str:
    """Describes the ops that `subject` names, or with no subject the whole plan."""
    outline = Outline(plan.program)
    if not subject:
        lines = _plan(plan, outline)
    else:
        ops = _matching(outline, subject)
        is_one = len({outline.leader[op] for op in ops}) == 1
        lines = _op(plan, outline, ops) if is_one else _module(plan, outline, subject, ops)
    return "\n".join(map(printable, lines))


def _matching(outline: Outline, subject: str) -> list[int]:
    """The indices of the ops that an op's name, a module's path, a parameter or a glob names."""
    parameters = {
        op.name.replace(":", ".").lstrip("."): [index]
        for index, op in enumerate(outline.ops)
        if op.kind == PARAMETER
    }
    modules = {path: module.ops for path, module in outline.modules.items() if path}
    ops = {name: [index] for name, index in outline.index.items()}
    known = parameters | modules | ops
    if subject in known:
        return known[subject]
    names = fnmatch.filter(ops if ":" in subject else parameters | modules, subject)
    if names:
        return sorted({op for name in names for op in known[name]})
    endings = [name for name in known if name.endswith((f".{subject}", f":{subject}"))]
    nearest = endings or difflib.get_close_matches(subject, known, 1, cutoff=0.4)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else "Leave it out to see the whole plan."
    raise ShardwrightError(printable(f"the plan has no op or module '{subject}'. {advice}"))


def _plan(plan: PlanData, outline: Outline) -> Iterator[str]:
    program, stage = plan.program, plan.program.slowest
    of_slowest = f" in stage {stage}, the slowest" * program.is_pipeline
    yield from table([(f"{label}:", text) for label, text in opening(plan).items()])
    if plan.lower_bound_s:
        gap, bound = percent(overview.optimality_gap(plan)), format_seconds(plan.lower_bound_s)
        yield f"Optimality gap: {gap}. No plan in the search space is predicted to beat {bound}."
    if found := list(savings(plan)):
        yield from ("", "Saves memory by")
        yield from (f"  {what}. {meaning}" for what, meaning in found)
    if program.is_pipeline:
        yield from ("", f"Pipeline of {len(program.stages)} stages, {schedule_text(program)}")
        yield from (f"  {line}" for line in table(stage_table(plan)))
        yield from ("", *schedule_lines(program))
    if lines := list(expert_lines(plan)):
        yield from ("", "Experts", *(f"  {line}" for line in lines))
        for layers, _, where, _, homes in expert_maps(outline):
            yield f"  {layers}" + (where and f", in {where}")
            yield from (f"    {line}" for line in table(homes[:_MOST_HOMES]))
            yield from [f"    and {len(homes) - _MOST_HOMES} more"] * (len(homes) > _MOST_HOMES)
    yield ""
    of_each = " of each stage" * program.is_pipeline
    yield f"Mesh {mesh_text(program.mesh)}{of_each} on {plan.cluster.name}"
    for number, axis in enumerate(overview.axes(plan)):
        shares = ", ".join(f"{word} {percent(share)}" for word, share in axis.splits)
        yield f"  axis {number}: {counted(axis.size, 'device')} {axis.links}; {shares}"
    ops, calls = costs.costliest_ops(plan, outline), costs.costliest_collectives(plan, outline)
    sections = (
        baseline_rows(plan),
        [*_time_rows(plan, of_slowest.strip()), *_memory_rows(plan)],
        _peak_rows(plan, outline),
        strategy_rows(plan),
        _cost_rows(f"Costliest ops{of_slowest}", ops, program.time_s),
        _cost_rows(f"Costliest collectives{of_slowest}, by exposed time", calls, program.time_s),
    )
    for rows in filter(None, sections):
        yield from ("", *table(rows))
    yield from _warnings(plan, outline, None)


def _time_rows(plan: PlanData, where: str) -> Iterator[Row]:
    stage, step_s = plan.program.stages[plan.program.slowest], plan.step_time_s
    yield "Predicted step", format_seconds(step_s), where
    for part, time_s in overview.time_parts(stage.events).items():
        if time_s:
            yield f"  {kind_text(part)}", format_seconds(time_s), percent(time_s / step_s)
    if stage.hidden_s:
        yield "  (overlapped with compute)", format_seconds(stage.hidden_s)


def _memory_rows(plan: PlanData) -> Iterator[Row]:
    program, peak_bytes = plan.program, plan.program.memory.total_bytes
    where = f" in stage {program.fullest}," * program.is_pipeline
    limit = f"of {format_bytes(plan.memory_limit_bytes)}{where} {overview.peak_text(program)}"
    yield "Predicted peak", format_bytes(peak_bytes), limit
    for kind, size in memory_parts(program.memory).items():
        if size:
            yield f"  {kind}", format_bytes(size), percent(size / peak_bytes)
    if plan.communicator_bytes:
        yield "NCCL, beside that", format_bytes(plan.communicator_bytes)


def _peak_rows(plan: PlanData, outline: Outline) -> list[Row]:
    peak_bytes = plan.program.memory.total_bytes
    rows: list[Row] = [
        (f"  {format_bytes(size := row.memory.total_bytes)}", percent(size / peak_bytes), row.name)
        for row in peak_rows(plan, outline).get("module", ())
    ]
    return [("The peak by module",), *rows] if rows else []


def _cost_rows(title: str, found: list[costs.CostRow], total_s: float) -> list[Row]:
    rows: list[Row] = [
        (
            f"  {format_seconds(cost.time_s)}",
            percent(cost.time_s / total_s),
            f"x{cost.repeats}",
            cost.what + f", most for {cost.name}" * bool(cost.name) if cost.what else cost.name,
        )
        for cost in found
    ]
    return [(title,), *rows] if rows else []


def _warnings(plan: PlanData, outline: Outline, about: list[int] | None) -> Iterator[str]:
    """The warnings that concern these ops. With None, all of them, each with its ops' names."""
    for finding in findings(plan, outline):
        if about is None or set(about).intersection(finding.ops):
            yield from ("", f"Warning: {finding.title}. {finding.text}".rstrip())
            names, more = named_ops(outline, finding.ops if about is None else ())
            yield from (f"  {name}" for _, name in names)
            yield from [f"  and {more} more"] if more else []


def _module(plan: PlanData, outline: Outline, subject: str, indices: list[int]) -> Iterator[str]:
    program, ops = plan.program, [outline.ops[index] for index in indices]
    times = outline.time_of(indices)
    memory = sum((op.memory for op in ops), Memory())
    sizes = memory_text(memory)
    yield f"{subject}: {counted(len(ops), 'op')} on mesh {mesh_text(program.mesh)}"
    stages = {stage for op in ops for stage in op.stages}
    share = f"{percent(times.step_s / program.time_s)} of the step"
    share = "summed over its stages" if len(stages) > 1 else share
    yield from [f"Runs in {stages_text(stages)}"] * bool(stages)
    yield f"Predicted time: {format_seconds(times.step_s)}, {share}"
    if times.exposed_s or times.overlapped_s:
        exposed, overlapped = map(format_seconds, times[1:])
        yield f"  Of that, {exposed} is in exposed collectives; {overlapped} more is overlapped"
    yield from (f"  {text}" for text in [overview.summed_text(program)] if text)
    if count := sum(op.recomputed for op in ops):
        again = format_seconds(sum(op.recompute_s for op in ops))
        yield f"Recomputed: {counted(count, 'op')}, for {again} of that time"
    if hosted := [op for op in ops if op.on_host or op.is_offloaded]:
        size = format_bytes(sum(op.host_bytes for op in hosted))
        copies = format_seconds(sum(op.transfer_s for op in hosted))
        yield f"CPU offload: {counted(len(hosted), 'op')}, with {size} and {copies} of copies"
    kept = format_bytes(memory.total_bytes) + (sizes and f" ({sizes})")
    yield f"Predicted to store or save for backward: {kept}"
    if holders := dict(program.rationale.holders):
        held = sum((holders.get(index, Memory()) for index in indices), Memory())
        where = f" of stage {program.fullest}" * program.is_pipeline
        yield f"Predicted to hold at the peak{where}: {format_bytes(held.total_bytes)}"
    yield f"Collectives: {count_calls(c for op in ops for c in op.collectives()) or 'none'}"

    def step_s(group: list[PlannedOp]) -> float:
        return outline.time_of(outline.index[op.name] for op in group).step_s

    groups = [[outline.ops[index] for index in group] for group in outline.grouped(indices)]
    if len(groups) > _MOST_OPS_LISTED:
        groups = [g for g in groups if any(op.is_major or op.collectives() for op in g)] or groups
    rows: list[Row] = [("op", "split by", "slices", "time", "collectives", "")]
    for group in groups:
        name = span_name([op.name for op in group]).removeprefix(subject).lstrip(".")
        name += f" x{len(group)}" * (len(group) > 1)
        strategy = splits_text(group[0].splits), strategy_of(program, group[0])
        time = format_seconds(step_s(group))
        calls = count_calls(call for op in group for call in op.collectives())
        marks = stages_text(x for op in group for x in op.stages), *marks_of(group[0])
        rows.append((name, *strategy, time, calls, ", ".join(filter(None, marks))))
    if rest := len(ops) - sum(map(len, groups)):
        rest_s = max(0.0, times.step_s - sum(map(step_s, groups)))
        rows.append((f"{rest} more, with no collectives", "", "", format_seconds(rest_s), ""))
    yield from ("", *table(rows))
    yield from _warnings(plan, outline, indices)
    costliest = pins.inside_quotes(pins.pattern(max(ops, key=lambda op: op.time_s).name))
    yield from ("", f"For an op's runner-ups, name it: '{costliest}'")


def _op(plan: PlanData, outline: Outline, indices: list[int]) -> Iterator[str]:
    program, op = plan.program, outline.ops[indices[0]]
    card = Cards(program).of(indices[0])
    yield op.name + (f", the first of {len(indices)} alike" if len(indices) > 1 else "")
    if op.source:
        yield f"  {op.source}"
    if code := dict(program.rationale.code).get(op.source):
        yield f"    {code}"
    yield from [f"Runs in {stages_text(op.stages)}"] * bool(op.stages)
    yield f"Split by {splits_text(op.splits)} on mesh {mesh_text(program.mesh)}: {card.strategy}"
    yield "Predicted: " + (", ".join(map(" ".join, card.figures)) or "no cost of its own")
    yield from (f"  {call}" for call in (*card.calls, *card.notes))
    yield ""
    for edge, tensor, stored in zip(op.inputs, card.inputs, card.stored, strict=True):
        if stored:
            weight = weight_chain(program, edge.op)[0].name
            yield from _tensor_lines(program, f"stored as {weight}", stored, "after")
        title = f"from {edge.op}" + ", a copy of that" * bool(stored)
        yield from _tensor_lines(program, title, tensor, "before")
    for tensor in card.outputs:
        yield from _tensor_lines(program, "result", tensor, "after")
    if card.strategies:
        names = [outline.ops[index].name for index in indices]
        yield from _strategies(card, pins.patterns(names, outline.index), pins.stages_flag(program))
    yield from _warnings(plan, outline, indices)


def _tensor_lines(program: Program, title: str, tensor: TensorCard, when: str) -> Iterator[str]:
    counts = tuple_text(slices(len(tensor.shape), tensor.layout, program.mesh))
    yield title
    yield f"  {tensor.dtype} {list(tensor.shape)} in {counts} slices: {tensor.holding}"
    yield from (f"  {when}: {reshard}" for reshard in tensor.reshards)


def _strategies(card: Card, globs: list[str], suffix: str) -> Iterator[str]:
    """A table of the chosen strategy and the runner-ups, and the `--pin` flags for each."""
    rows: list[Row] = [("", "split by", "op", "reshards", "total", "time", "memory")]
    for number, row in enumerate(card.strategies):
        reshards = row.reshards + (row.collectives and f" ({row.collectives})")
        changes = (row.time_change, row.memory_change) if number else ("", "")
        label = str(number or "chosen")
        rows.append((label, splits_text(row.splits), row.own, reshards, row.time, *changes))
    title = "Strategies, each predicted for one op in a whole step, overlapped collectives included"
    yield from ("", title, *table(rows), "")
    for number, row in enumerate(card.strategies):
        flags = " ".join(pins.flag(glob, row.pin) for glob in globs) + suffix
        refused = f"{row.strategy} can't be pinned: {row.refusal}"
        yield f"{number or 'chosen':<6}  {flags if row.pin else refused}"
