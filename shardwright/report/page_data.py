"""The JSON that the page's scripts draw from. Repeated values are stored once, by number."""

from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from planner.plan.program import BACKWARD, FORWARD, Event, PlanData, Program, whole_name
from planner.plan.words import axes_text, kind_text, printable, split_words, stages_text
from shardwright.report import pins
from shardwright.report.costs import purpose_text
from shardwright.report.details import Card, Cards, split_family, weight_chain
from shardwright.report.difference import PlanDiff
from shardwright.report.graph.diagram import Diagram, diagram
from shardwright.report.graph.drawing import drawing
from shardwright.report.outline import Outline
from shardwright.report.overview import overlapped_lane
from shardwright.report.pipeline import ONCE, length_s, schedule

_MOST_OPS_DRAWN_SINGLY = 250

Item = TypeVar("Item", bound=Hashable)


class _Numbered(Generic[Item]):
    """Numbers distinct values in the order that they first appear."""

    def __init__(self) -> None:
        self.items: dict[Item, int] = {}

    def number(self, item: Item) -> int:
        return self.items.setdefault(item, len(self.items))


def page_data(
    plans: Sequence[PlanData], outline: Outline, changed: PlanDiff | None
) -> dict[str, Any]:
    """It is of the first plan, but for a second one's schedule and what `changed` has."""
    plan = plans[0]
    return {
        "mesh": plan.program.mesh,
        "devicesPerNode": plan.cluster.devices_per_node,
        "stageDevicesPerNode": plan.pipeline.stage_cluster.devices_per_node,
        **_ops(plan, outline),
        **_pictures(plan, outline),
        "timelines": [_timeline(outline, stage.events) for stage in plan.program.stages],
        "slowest": plan.program.slowest,
        "schedules": [_schedule(x.program) for x in plans if x.program.is_pipeline],
        "afterPins": pins.stages_flag(plan.program),
        "resplit": changed.resplit if changed else {},
        "otherName": changed and changed.other_name,
        "families": {word: split_family(word) for word in _labels(plan, changed)},
    }


def _labels(plan: PlanData, changed: PlanDiff | None) -> list[str]:
    """Every label of a split that the page can show."""
    program = plan.program
    splits = [op.splits for op in program.ops]
    splits += [item.splits for choice in program.rationale.choices for item in choice.runner_ups]
    splits += [side.splits for side in changed.resplit.values() if side] if changed else []
    return sorted({word for words in splits for word in split_words(words)})


def _ops(plan: PlanData, outline: Outline) -> dict[str, Any]:
    cards, code = Cards(plan.program), dict(plan.program.rationale.code)
    distinct, sources = _Numbered[Card](), _Numbered[str]()
    ops = []
    for index, op in enumerate(outline.ops):
        entry = {
            "name": printable(op.name),
            "card": distinct.number(card := cards.of(index)),
            "source": sources.number(op.source),
            "from": [outline.index[edge.op] for edge in op.inputs],
            "leader": outline.leader[index],
        }
        if (glob := pins.inside_quotes(pins.pattern(whole_name(op.name)))) != entry["name"]:
            entry["glob"] = glob
        if op.stages:
            entry |= {"stages": op.stages, "where": stages_text(op.stages)}
        if any(card.stored):
            chains = (weight_chain(plan.program, edge.op) for edge in op.inputs)
            entry["weights"] = [outline.index[x[0].name] if x else None for x in chains]
        ops.append(entry)
    twins = {}
    for leader, group in outline.twins.items():
        if len(group) > 1:
            globs = pins.patterns([outline.ops[op].name for op in group], outline.index)
            twins[leader] = {"count": len(group), "globs": list(map(pins.inside_quotes, globs))}
    return {
        "ops": ops,
        "twins": twins,
        "cards": [_card(card) for card in distinct.items],
        "sources": [(printable(s), printable(code.get(s, ""))) for s in sources.items],
        "withoutRule": [outline.index[n] for n in plan.ops_without_rule if n in outline.index],
    }


def _card(card: Card) -> dict[str, Any]:
    nested = ("inputs", "stored", "outputs", "strategies")
    return card._asdict() | {
        key: [item and item._asdict() for item in getattr(card, key)] for key in nested
    }


def _pictures(plan: PlanData, outline: Outline) -> dict[str, Any]:
    """Lays out each scope, with small ops merged and, unless it is large, with every op."""
    flagged = frozenset(plan.ops_without_rule)
    numbers = {scope: number for number, scope in enumerate(outline.root.walk())}
    diagrams, scopes = _Numbered[Diagram](), []
    for scope in numbers:
        views = []
        for every_op in (False, True) if len(scope.loose) <= _MOST_OPS_DRAWN_SINGLY else (False,):
            found, ports = diagram(outline, scope, flagged, every_op)
            views.append({"drawing": diagrams.number(found), "ports": ports})
        scopes.append(
            {
                "path": printable(scope.module.path),
                "ops": scope.module.ops,
                "folders": [[numbers[copy] for copy in copies] for copies in scope.folders],
                "views": views,
                "costliest": max(
                    scope.loose or scope.module.ops, key=lambda op: outline.ops[op].time_s
                ),
            }
        )
    return {"scopes": scopes, "drawings": [drawing(found) for found in diagrams.items]}


def _schedule(program: Program) -> dict[str, Any]:
    """For pipeline.js: each stage's slots by kind, as (start, duration, micro-batch, position)."""
    lanes, drawn = schedule(program), []
    for stage, lane in zip(program.stages, lanes, strict=True):
        sends_s = {FORWARD: stage.send_s(False), BACKWARD: stage.send_s(True), ONCE: 0.0}
        parts = {x: (_us(y / program.virtual_stages), list[Any]()) for x, y in sends_s.items()}
        for slot in lane:
            span = _us(slot.start_s), _us(slot.end_s - slot.start_s)
            parts[slot.part][1].append((*span, slot.micro_batch + 1, slot.virtual))
        drawn.append(parts)
    length = _us(length_s(program, lanes))
    return {"lanes": drawn, "length": length, "microBatches": program.micro_batches}


def _timeline(outline: Outline, events: Sequence[Event]) -> dict[str, Any]:
    """One stage's events for timeline.js, with times in microseconds."""
    kinds = _Numbered[tuple[str, str, bool, int, str, str, int, bool]]()
    memories = _Numbered[tuple[int, ...]]()
    rows = []
    for event in events:
        call = event.collective
        kind = (
            event.phase,
            kind_text(event.part),
            call is not None,
            call.bytes if call else 0,
            axes_text(call.axes) if call else "",
            purpose_text(call) if call and not event.op else "",
            event.runs,
            event.is_repeat,
        )
        op, memory = outline.index.get(event.op, -1), memories.number(event.memory.parts)
        rows.append((_us(event.start_s), _us(event.time_s), kinds.number(kind), op, memory))
    number = {id(event): at for at, event in enumerate(events)}
    lane = overlapped_lane(events)
    overlapped = [(number[id(event)], _us(start_s), _us(time_s)) for event, start_s, time_s in lane]
    return {
        "events": rows,
        "overlapped": overlapped,
        "kinds": list(kinds.items),
        "memories": list(memories.items),
    }


def _us(time_s: float) -> float:
    return round(time_s * 1e6, 3)
