"""Describes a plan's expert parallelism: which device runs which expert, and at what cost."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from costmodel.collectives import ALL_TO_ALL, Collective
from costmodel.layout import PARTIAL, Axes, Layout, Shape, chunk_size
from costmodel.units import format_bytes, format_seconds
from planner.graph.kinds import EXPERT, EXPERT_IMBALANCE, EXPERTS
from planner.plan.program import PlanData, PlannedOp, Program
from planner.plan.words import axes_text, counted, listed, stages_text
from shardwright.report.outline import Outline


class ExpertSharding(NamedTuple):
    """How one layer's experts are sharded over the mesh."""

    experts: int
    mesh: Shape
    outers: tuple[int, ...]  # for each axis, the sub-dimension that it splits, or 0
    sending_axes: Axes  # along which the op itself sends tokens
    hidden_parts: int  # the tensor-parallel degree inside each expert
    is_padded: bool  # to a capacity, so that its sizes don't depend on the router

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis, outer in enumerate(self.outers) if outer)

    @property
    def parts(self) -> int:
        return math.prod(self.mesh[axis] for axis in self.axes)

    def held(self, coordinates: Shape) -> list[int]:
        """The experts that the device at these coordinates runs."""
        shards = [(self.outers[at], self.mesh[at], coordinates[at]) for at in self.axes]
        return [
            expert
            for expert in range(self.experts)
            if all(
                expert // chunk_size(self.experts, outer * n) % n == at for outer, n, at in shards
            )
        ]


def expert_sharding(program: Program, op: PlannedOp) -> ExpertSharding | None:
    """Reads it from the op's layouts. None without experts, or for padded, replicated ones."""
    if op.kind != EXPERTS and not (op.is_major and EXPERT in op.splits):
        return None
    shapes = [program.by_name[edge.op].outputs[edge.output].shape for edge in op.inputs]
    mesh, layouts = program.mesh, [edge.layout for edge in op.inputs]
    if op.kind == EXPERTS:  # tokens, choices and weights come before the experts' own operands
        at = next(at for at in range(3, len(shapes)) if len(shapes[at]) == 3)
        outers = _outers(layouts[at], 0)
        sending = tuple(axis for axis, x in enumerate(layouts[0]) if x.is_shard and outers[axis])
        sums = (axis for axis, x in enumerate(op.outputs[0].layout) if x == PARTIAL)
        hidden_parts = math.prod(mesh[axis] for axis in sums if not outers[axis])
        return ExpertSharding(shapes[at][0], mesh, outers, sending, hidden_parts, False)
    axis = op.splits.index(EXPERT)
    if len(shapes) < 2 or not all(edge.layout[axis].is_shard for edge in op.edges):
        return None
    dim = layouts[-1][axis].dim
    return ExpertSharding(shapes[-1][dim], mesh, _outers(layouts[-1], dim), (), 1, True)


def _outers(layout: Layout, dim: int) -> tuple[int, ...]:
    return tuple(held.outer * (held.dim == dim) for held in layout)


def expert_shardings(program: Program) -> dict[ExpertSharding, list[PlannedOp]]:
    """Groups the plan's expert ops by how they are sharded."""
    found = defaultdict(list)
    for op in program.ops:
        if sharding := expert_sharding(program, op):
            found[sharding].append(op)
    return dict(found)


def expert_lines(plan: PlanData) -> Iterator[str]:
    """A sentence or two on each sharding, and then on the load imbalance that is assumed."""
    found = expert_shardings(plan.program)
    for sharding, ops in found.items():
        yield f"In {counted(_layer_count(sharding, ops), 'layer')}, {placement_text(sharding, ops)}"
    if any(sharding.parts > 1 and not sharding.is_padded for sharding in found):
        yield (
            f"Time and memory assume that the busiest device gets {EXPERT_IMBALANCE} times the "
            "mean number of tokens. None is dropped, so a less even router takes more of both."
        )
    elif found and all(sharding.parts == 1 for sharding in found):
        split = [
            baseline for baseline in plan.baselines if EXPERT in baseline.style and baseline.fits
        ]
        if best := min(split, key=lambda baseline: baseline.step_time_s, default=None):
            yield (
                f"Expert parallelism, as in {best.style}, is predicted to take "
                f"{format_seconds(best.step_time_s)} a step, if the busiest device gets "
                f"{EXPERT_IMBALANCE} times the mean number of tokens."
            )


def placement_text(sharding: ExpertSharding, ops: list[PlannedOp]) -> str:
    cut = f", each {sharding.hidden_parts}-way tensor parallel" * (sharding.hidden_parts > 1)
    if sharding.parts == 1:
        return f"every device runs all {counted(sharding.experts, 'expert')}{cut}."
    each, where = _share_text(sharding), f"expert parallel on {axes_text(sharding.axes)}"
    text = f"{sharding.experts} experts are {where}, {each} to a device{cut}."
    if sharding.is_padded:
        return f"{text} Each is padded to the model's capacity, so the router changes no figure."
    if not sharding.sending_axes:
        return f"{text} Each device picks out its own tokens, and the results are summed."
    calls = _all_to_alls(ops)
    size, time_s = max(call.bytes for call in calls), sum(call.time_s for call in calls)
    where = axes_text(sharding.sending_axes)
    text += (
        f" Tokens are dispatched and combined by all-to-all on {where}: "
        f"{format_bytes(size)} a call, {format_seconds(time_s)} exposed"
        + " over all their stages" * (len({op.stages for op in ops}) > 1)
        + "."
    )
    if hidden_s := sum(call.hidden_s for call in calls):
        text += f" The experts run in chunks, which overlaps {format_seconds(hidden_s)} more."
    return text


class ExpertMap(NamedTuple):
    """Layers of one stage whose experts are sharded alike."""

    layers: str
    op: int
    stage: str
    facts: dict[str, str]
    homes: list[tuple[str, str]]  # each set of experts, and the devices that run it


def expert_maps(outline: Outline) -> Iterator[ExpertMap]:
    program = outline.program
    places = list(itertools.product(*map(range, program.mesh)))
    for sharding, every in expert_shardings(program).items():
        held = defaultdict(list)
        for rank, coordinates in enumerate(places if sharding.parts > 1 else ()):
            held[tuple(sharding.held(coordinates))].append(rank)
        for stages in sorted({op.stages for op in every}) if held else ():
            ops = [op for op in every if op.stages == stages]
            firsts = [stage * len(places) for stage in stages or (0,)]
            homes = [
                (
                    listed("expert", experts),
                    listed("device", [x + y for x in firsts for y in ranks]),
                )
                for experts, ranks in sorted(held.items())
            ]
            indices = [outline.index[op.name] for op in ops]
            where = outline.name(indices), indices[0], stages_text(stages)
            yield ExpertMap(*where, _facts(sharding, ops), homes)


def _facts(sharding: ExpertSharding, ops: list[PlannedOp]) -> dict[str, str]:
    facts = {
        "layers": str(_layer_count(sharding, ops)),
        "experts a layer": str(sharding.experts),
        "expert parallel": f"{sharding.parts}-way, on {axes_text(sharding.axes)}",
        "experts a device": _share_text(sharding),
    }
    if sharding.hidden_parts > 1:
        facts["tensor parallel"] = f"{sharding.hidden_parts}-way, in each expert"
    if calls := _all_to_alls(ops):
        facts["all-to-alls a step"] = (
            f"{len(calls):,}, of up to {format_bytes(max(call.bytes for call in calls))}"
        )
        facts["exposed"] = format_seconds(sum(call.time_s for call in calls))
        facts["total"] = format_seconds(sum(call.time_s + call.hidden_s for call in calls))
    return facts


def _layer_count(sharding: ExpertSharding, ops: list[PlannedOp]) -> int:
    return len({op.module for op in ops}) if sharding.is_padded else len(ops)


def _share_text(sharding: ExpertSharding) -> str:
    most = chunk_size(sharding.experts, sharding.parts)
    return f"up to {most}" if sharding.experts % sharding.parts else str(most)


def _all_to_alls(ops: list[PlannedOp]) -> list[Collective]:
    return [call for op in ops for call in op.exchanges if call.kind == ALL_TO_ALL]
