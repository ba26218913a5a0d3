"""Compares two plans: what differs, and what each difference does to time and memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from costmodel.layout import slices
from costmodel.units import format_bytes, format_seconds
from planner.graph.kinds import INPUT, PARAMETER
from planner.plan.program import RESHARD_AFTER_FORWARD, PlanData, PlannedOp, Program
from planner.plan.throughput import StepWork
from planner.plan.words import (
    bytes_change,
    count_calls,
    count_text,
    counted,
    kind_text,
    memory_parts,
    mesh_text,
    printable,
    rate_text,
    seconds_change,
    split_words,
    stages_text,
)
from shardwright.report.costs import purpose_text, roles
from shardwright.report.details import marks_of, strategy_of
from shardwright.report.outline import Outline
from shardwright.report.overview import TIE, time_parts
from shardwright.report.summary import figures, gathered_tensors, opening

_TOTALS = "step", "peak", "CPU offload"


class FigureChange(NamedTuple):
    name: str
    first: str
    second: str
    change: str
    is_total: bool = False


class OpSide(NamedTuple):
    """How one of the two plans runs an op."""

    splits: tuple[str, ...]
    strategy: str
    calls: str
    marks: tuple[str, ...] = ()


class OpChange(NamedTuple):
    """Identical ops that change in the same way. A side is None if that plan has no such op."""

    name: str
    op: int | None  # in the first plan
    repeats: int
    first: OpSide | None
    second: OpSide | None
    time_s: float
    memory_bytes: int  # in what the ops store, or keep for backward


class PlanDiff(NamedTuple):
    """Changes are from the first plan to the second, and add up to those of the totals.

    In a pipeline, an op's time and bytes count as their mean over the stages.
    A peak is no sum over ops, so `other_bytes` is the change in it that no op accounts for.
    """

    other_name: str
    verdict: str
    faster: int | None  # 0 or 1, by throughput; None for a tie
    cautions: list[str]  # what makes the two unlike
    openings: dict[str, list[str]]  # each line with which a view opens, for both plans
    settings: list[FigureChange]
    times: list[FigureChange]
    memories: list[FigureChange]
    changes: list[OpChange]
    other_bytes: int
    resplit: dict[int, OpSide | None]  # ops of the first plan that the second splits otherwise
    has_stages: bool


def difference(
    first: PlanData, second: PlanData, outline: Outline, names: tuple[str, str]
) -> PlanDiff:
    a, b = first.program, second.program
    saved = a.memory.total_bytes - b.memory.total_bytes
    parts_s = [{"step": x.time_s, **time_parts(x.stages[x.slowest].events)} for x in (a, b)]
    sizes = [
        {"peak": x.memory.total_bytes, **memory_parts(x.memory), "CPU offload": x.host_bytes}
        for x in (a, b)
    ]
    times = _compared(parts_s, format_seconds, seconds_change)
    memories = _compared(sizes, format_bytes, bytes_change)
    resplit = {
        index: _side(b, [op.name])
        for index, op in enumerate(a.ops)
        if _sliced(a, op) != _sliced(b, b.by_name.get(op.name))
    }
    changes = _changes(first, second, outline, resplit)
    other_bytes = -saved - sum(change.memory_bytes for change in changes)
    rows = _settings(first, second), times, memories
    has_stages = a.is_pipeline or b.is_pipeline
    plans = first, second
    lines = [{"Cluster": printable(plan.cluster.name), **opening(plan)} for plan in plans]
    openings = {label: [x.get(label, "") for x in lines] for label in lines[0] | lines[1]}
    start = names[1], *_ranking(plans, names), list(_cautions(plans, names)), openings
    return PlanDiff(*start, *rows, changes, other_bytes, resplit, has_stages)


def _throughputs(plans: Sequence[PlanData]) -> tuple[str, list[float]]:
    """The whole clusters' rates, in the finest unit that both plans have."""
    works = list(map(StepWork.of, plans))
    units = {"tokens": [x.tokens for x in works], "samples": [x.samples for x in works]}
    unit, counts = next((pair for pair in units.items() if all(pair[1])), ("steps", [1, 1]))
    return f"{unit}/s", [(n or 0) / x.step_time_s for n, x in zip(counts, plans, strict=True)]


def _ranking(plans: Sequence[PlanData], names: Sequence[str]) -> tuple[str, int | None]:
    """A sentence on which plan has the higher throughput, and which one that is."""
    unit, rates = _throughputs(plans)
    best = int(rates[1] > rates[0])
    high, low = rates[best], rates[1 - best]
    if high < low * (1 + TIE):
        return f"Both plans are predicted to train {rate_text(high)} {unit}.", None
    gain = f"{high / low:.2f}x" if high > 1.01 * low else f"{high / low:.3f}x"
    return (
        f"{names[best]} is predicted to be faster: {rate_text(high)} {unit}, {gain} the "
        f"{rate_text(low)} of {names[1 - best]}."
    ), best


def _cautions(plans: Sequence[PlanData], names: Sequence[str]) -> Iterator[str]:
    a, b = works = list(map(StepWork.of, plans))
    shapes = [
        {op.name: op.outputs[0].shape for op in plan.program.ops if op.kind == PARAMETER}
        for plan in plans
    ]
    if set(plans[0].model_ops) != set(plans[1].model_ops) or shapes[0] != shapes[1]:
        counts = " and ".join(count_text(work.parameters) for work in works)
        yield f"The plans are for different models, of {counts} parameters."
    batches = [_batch_text(plan.program) for plan in plans]
    if batches[0] != batches[1]:
        yield (
            f"The batches differ, {' and '.join(batches)}, so the steps below do unlike work."
            + " Longer sequences take more FLOPs a token." * (a.length != b.length)
        )
    devices = [plan.cluster.devices for plan in plans]
    if devices[0] != devices[1]:
        unit, rates = _throughputs(plans)
        each = (rate_text(rate / count) for rate, count in zip(rates, devices, strict=True))
        yield (
            f"{names[0]} has {counted(devices[0], 'device')} and {names[1]} has {devices[1]:,}. "
            f"For each device, they train {' and '.join(each)} {unit}."
        )


def _compared(
    sides: Sequence[Mapping[str, Any]], text: Callable[[Any], str], change: Callable[[Any], str]
) -> list[FigureChange]:
    """A row for each figure that isn't 0 in both plans."""
    return [
        FigureChange(kind_text(name), text(was), text(now), change(now - was), name in _TOTALS)
        for name, was in sides[0].items()
        if (now := sides[1][name]) or was
    ]


def _settings(first: PlanData, second: PlanData) -> list[FigureChange]:
    """The options that differ, the mesh, and the number of collectives of each kind."""
    before, after = _options(first), _options(second)
    shown = [name for name in before if before[name] != after[name] or name == "mesh"]
    rows = [FigureChange(name, before[name], after[name], "") for name in shown]
    counts = (figures(plan)["collectives"] for plan in (first, second))
    calls = [{f"{kind} calls": count for kind, count in each.items()} for each in counts]
    return rows + _compared(calls, str, lambda change: f"{change:+}" if change else "same")


def _options(plan: PlanData) -> dict[str, str]:
    program = plan.program
    resharded = sum(counts[RESHARD_AFTER_FORWARD] for counts in gathered_tensors(program))
    return {
        "stages": str(program.stage_count),
        "mesh": mesh_text(program.mesh),
        "mode": plan.mode,
        "optimizer": plan.optimizer,
        "memory limit": format_bytes(plan.memory_limit_bytes),
        "batch": _batch_text(program),
        "compiled": "yes" if plan.compiled else "no",
        "precision": plan.precision or "the model's",
        "micro-batches": str(program.micro_batches),
        "reshard after forward": counted(resharded, "tensor"),
    }


def _batch_text(program: Program) -> str:
    """The shape of the first input."""
    shapes = [op.outputs[0].shape for op in program.ops if op.kind == INPUT]
    return str(list(shapes[0])) if shapes else "none"


def _changes(
    first: PlanData, second: PlanData, outline: Outline, resplit: dict[int, OpSide | None]
) -> list[OpChange]:
    """A row for each group of ops that changes, and for other work; the largest change first."""
    programs = program, other = first.program, second.program
    role_of = dict(zip(other.by_name, roles(second, Outline(other)), strict=True))
    role_of |= zip(program.by_name, roles(first, outline), strict=True)
    groups: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name in program.by_name | other.by_name:
        ops = ((each, each.by_name.get(name)) for each in programs)
        sides = (op and (op.splits, strategy_of(each, op), marks_of(op)) for each, op in ops)
        groups[role_of[name], *sides].append(name)

    changes, was_s, now_s = [], _times_s(program), _times_s(other)
    for names in groups.values():
        time_s = sum(now_s.pop(name, 0.0) - was_s.pop(name, 0.0) for name in names)
        size = _memory_bytes(other, names) - _memory_bytes(program, names)
        index = outline.index.get(names[0])
        if size or abs(time_s) > 1e-12 or index is None or index in resplit:
            was, now = (_side(each, names) for each in programs)
            name = role_of[names[0]] if len(names) > 1 else printable(names[0])
            changes.append(OpChange(name, index, len(names), was, now, time_s, size))
    for name in was_s | now_s:  # what is left belongs to no op
        if abs(time_s := now_s[name] - was_s[name]) > 1e-12:
            was, now = (OpSide((), "", format_seconds(each[name])) for each in (was_s, now_s))
            changes.append(OpChange(name, None, 1, was, now, time_s, 0))
    return sorted(changes, key=lambda change: (-abs(change.time_s), -abs(change.memory_bytes)))


def _times_s(program: Program) -> defaultdict[str, float]:
    """Splits the step time by op, or else by purpose, as the mean over the stages' timelines."""
    found = defaultdict[str, float](float)
    for event in (event for stage in program.stages for event in stage.events):
        name = event.op or (purpose_text(event.collective) if event.collective else event.part)
        found[name] += event.time_s / program.stage_count
    return found


def _memory_bytes(program: Program, names: list[str]) -> int:
    """What these ops store or save for backward, on a device of an average stage."""
    ops = (program.by_name[name] for name in names if name in program.by_name)
    return sum(op.memory.total_bytes * len(op.stages or (0,)) for op in ops) // program.stage_count


def _side(program: Program, names: Sequence[str]) -> OpSide | None:
    if not (ops := [program.by_name[name] for name in names if name in program.by_name]):
        return None
    op = ops[len(ops) // 2]  # the first and last blocks meet other neighbours
    calls = count_calls(op.collectives())
    marks = tuple(
        filter(None, (stages_text(x for each in ops for x in each.stages), *marks_of(op)))
    )
    return OpSide(split_words(op.splits), strategy_of(program, op), calls, marks)


def _sliced(program: Program, op: PlannedOp | None) -> Hashable:
    """The op's sharding in a form that can be compared between plans on different meshes."""
    if op is None:
        return None
    made = [slices(len(out.shape), out.layout, program.mesh) for out in op.outputs]
    return strategy_of(program, op), op.on_host, op.is_offloaded, op.stages, *made
