"""A plan's predicted step in the Chrome trace format, which Perfetto opens."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from planner.plan.program import BUBBLE, COPIES, HOST_COPIES, RECOMPUTE, Event, PlanData, Program
from planner.plan.words import kind_text, memory_parts, printable, splits_text
from shardwright.report.costs import purpose_text
from shardwright.report.overview import overlapped_lane, summed_text
from shardwright.report.pipeline import schedule

_LANES = "phase", "compute", "communication", "overlapped"
_PREFIXES = {COPIES: "copy for ", HOST_COPIES: "host copy for ", RECOMPUTE: "recompute "}


def trace(plans: Sequence[tuple[str, PlanData]]) -> str:
    """The trace's JSON. Each stage of each plan is a process, and so is a pipeline's schedule."""
    processes = []
    for name, plan in plans:
        program = plan.program
        processes += [_schedule(name, program)] * program.is_pipeline
        processes += [_records(name, program, stage) for stage in range(program.stage_count)]
    records = [
        {"pid": number, **record} for number, own in enumerate(processes, 1) for record in own
    ]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": records}) + "\n"


def _schedule(name: str, program: Program) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{name}: schedule, predicted"}}
    for lane, spans in enumerate(schedule(program), 1):
        yield {"ph": "M", "tid": lane, "name": "thread_name", "args": {"name": f"stage {lane - 1}"}}
        for slot in spans:
            yield {"name": slot.title, **_between(_LANES[0], slot.start_s, slot.end_s), "tid": lane}


def _records(name: str, program: Program, stage: int) -> Iterator[dict[str, Any]]:
    events = program.stages[stage].events
    device = "one device" + f" of stage {stage}" * program.is_pipeline
    about = ". ".join(filter(None, [f"{name}: {device}, predicted", summed_text(program)]))
    yield {"ph": "M", "name": "process_name", "args": {"name": about}}
    for lane, title in enumerate(_LANES, 1):
        yield {"ph": "M", "tid": lane, "name": "thread_name", "args": {"name": title}}
    for phase, group in itertools.groupby(events, lambda event: event.phase):
        yield {"name": phase, **_span("phase", list(group))}
    for event, start_s, time_s in overlapped_lane(events):
        yield _slice(program, event) | _between("overlapped", start_s, start_s + time_s)
    memory = None
    for event in events:
        yield _slice(program, event)
        if event.memory != memory:
            memory = event.memory
            at = round(event.start_s * 1e9) / 1000
            yield {"ph": "C", "name": "memory bytes", "ts": at, "args": memory_parts(memory)}


def _slice(program: Program, event: Event) -> dict[str, Any]:
    call, op = event.collective, program.by_name.get(event.op)
    owner = printable(op.name) if op else purpose_text(call) if call else BUBBLE
    args: dict[str, Any] = {"runs": event.runs, "repeated for backward": event.is_repeat}
    if call:
        args |= {"for": owner, "bytes": call.bytes, "axes": call.axes}
        args |= {"exposed us": 1e6 * event.time_s, "overlapped us": 1e6 * event.hidden_s}
        span = _span("communication", [event])
        return {"name": kind_text(call.kind), "cat": event.phase, **span, "args": args}
    name = _PREFIXES.get(event.part, "") + owner
    args |= {"offloaded": True} if op and (op.on_host or op.is_offloaded) else {}
    args |= {"split": splits_text(op.splits), "source": printable(op.source)} if op else {}
    return {"name": name, "cat": event.phase, **_span("compute", [event]), "args": args}


def _span(lane: str, events: Sequence[Event]) -> dict[str, Any]:
    return _between(lane, events[0].start_s, events[-1].start_s + events[-1].time_s)


def _between(lane: str, start_s: float, end_s: float) -> dict[str, Any]:
    # Viewers count in whole nanoseconds, and drop a slice that rounding makes overlap another.
    start_ns, end_ns, tid = round(start_s * 1e9), round(end_s * 1e9), _LANES.index(lane) + 1
    return {"ph": "X", "tid": tid, "ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
