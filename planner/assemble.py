"""Writes out an assignment as a program: every step, each priced afresh."""

from dataclasses import replace

from costmodel.memory import Memory
from costmodel.redistribution import Step
from planner.buckets import reductions
from planner.graph import Graph, Op, Use
from planner.plan import KEPT, Peaks, PlannedInput, PlannedOp, PlannedOutput, Program
from planner.prefetch import Prefetch, overlaps
from planner.pricing import price
from planner.rules import factors_of
from planner.schedule import Schedule, Way, carried
from planner.setting import Assignment, Setting


def paths(setting: Setting, assignment: Assignment) -> dict[Way, tuple[Step, ...]]:
    """The steps of each way that has any."""
    graph, found = setting.graph, {}
    for value, uses in graph.uses.items():
        ways: list[Way] = [value, *uses]
        for way in ways:
            source, target = assignment.ends_of(graph, way)
            if source != target:
                ends = assignment.ends.get(value, frozenset((source, target)))
                routes = setting.routes(value, setting.retention.leg(way), assignment.mesh, ends)
                found[way] = routes.path(source, target)
    return found


def assemble(setting: Setting, assignment: Assignment, peaks: Peaks | None = None) -> Program:
    graph, mesh = setting.graph, assignment.mesh
    schedule = Schedule(graph, paths(setting, assignment), assignment.recomputed, assignment.holds)
    prefetch = Prefetch.chosen(schedule, mesh)
    ops = tuple(_planned(setting, assignment, schedule, prefetch, op) for op in graph.ops)
    return Program(
        graph.fingerprint,
        mesh.shape,
        ops,
        *reductions(setting, assignment),
        graph.micro_batches,
        peaks,
        overlap=overlaps(mesh) * mesh.cluster.device.overlap,
    )


def is_major(graph: Graph, op: Op) -> bool:
    """Whether it is a product or the like, or a lookup in a weight."""
    factors = factors_of(op)
    return bool(factors.flops) or (factors.rule.looks_up and op.inputs[0] in graph.weights)


def _planned(
    setting: Setting, assignment: Assignment, schedule: Schedule, prefetch: Prefetch, op: Op
) -> PlannedOp:
    graph, mesh, strategy = setting.graph, assignment.mesh, assignment.strategies[op]
    cost = price(setting.roles[op], strategy, mesh, setting.optimizer)
    memory = Memory() if op in schedule.dropped else cost.memory

    def move(way: Way) -> tuple[tuple[Step, ...], str, int | None, str, int]:
        nonlocal memory
        if way not in schedule.paths:
            return (), KEPT, None, "", 0
        value, leg = carried(way), setting.retention.leg(way)
        if leg.keeps_copy and way not in schedule.dropped:
            before, after = (
                value.local_bytes(layout, mesh.shape) for layout in assignment.ends_of(graph, way)
            )
            frees = leg.frees_original and value not in schedule.dropped
            kind = "gathered_bytes" if value in graph.weights else "activation_bytes"
            memory += Memory(**{kind: after - frees * before})
        steps, (forward, backward) = schedule.paths[way], schedule.runs(way)
        if forward * backward > 1:
            steps = tuple(replace(x, forward_runs=forward, backward_runs=backward) for x in steps)
        needed_by = prefetch.needed_by[way].name if way in prefetch.needed_by else ""
        step, convoy = prefetch.background.get(way), prefetch.convoy.get(way, 0)
        return steps, schedule.hold(way), step, needed_by, convoy

    inputs = []
    for position, (value, layout) in enumerate(zip(op.inputs, strategy.inputs, strict=True)):
        producer = graph.producer[value]
        output = producer.outputs.index(value)
        inputs.append(PlannedInput(producer.name, output, layout, *move(Use(op, position))))
    outputs = tuple(
        PlannedOutput(value.shape, value.dtype_name, layout, *move(value))
        for value, layout in zip(op.outputs, strategy.outputs, strict=True)
    )
    repeats = op in schedule.repeated
    return PlannedOp(
        op.name,
        op.kind,
        op.source,
        is_major=is_major(graph, op),
        splits=setting.parts.labels(op, strategy.options, mesh.shape),
        inputs=tuple(inputs),
        outputs=outputs,
        exchanges=cost.collectives
        + tuple(c for c in cost.collectives if repeats and not c.backward),
        forward_s=cost.forward_s,
        backward_s=cost.backward_s,
        optimizer_s=cost.optimizer_s,
        memory=memory,
        recomputed=op in schedule.recomputed,
        recompute_s=repeats * cost.forward_s,
        on_host=op.on_host,
        transfer_s=cost.transfer_s,
        host_bytes=cost.host_bytes,
        window=prefetch.window.get(op, 0),
    )
