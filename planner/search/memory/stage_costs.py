"""What each op adds to the time and the memory of whichever pipeline stage it is in."""

from collections import defaultdict
from collections.abc import Mapping

from costmodel.memory import OPTIMIZERS
from planner.graph.dag import Graph, Op
from planner.graph.edges import op_of
from planner.pipeline.cuts import StageCosts
from planner.plan.program import ACCUMULATED, BACKWARD, FORWARD, ROUTING, whole_name
from planner.plan.timeline import Task
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.pricing import price
from planner.step.instructions import Step
from planner.step.memory import growth
from planner.step.timing import timeline


def stage_costs(analysis: GraphAnalysis, step: Step, copies: Mapping[Op, int]) -> StageCosts:
    """Simulates `step`, which runs the abridged graph as one stage, and splits its costs by op."""
    graph, assignment = analysis.graph, step.stage.assignment
    found = StageCosts(*(defaultdict(float) for _ in StageCosts._fields))
    names, tasks = _names(graph), list(dict.fromkeys(timeline(analysis, step).tasks))
    # A stage gathers these before it receives, and reduces their gradients after it sends.
    sums = (x for x in step.transfers() if x.once and assignment.policy(x.edges[0]) == ACCUMULATED)
    ahead = {op_of(graph, transfer.edges[0]).name for transfer in sums}
    for task in (task for task in tasks if task.op):
        if task.phase not in (ROUTING, FORWARD, BACKWARD) or (task.once and task.op in ahead):
            found.final_s[names[task.op]] += task.exposed_s
        elif task.once:
            found.once_s[names[task.op]] += task.exposed_s
        else:
            found.micro_batch_s[names[task.op]] += task.exposed_s / graph.micro_batches
    for op, time_s in _exposed_sums(step, tasks, copies).items():
        found.final_s[names[op.name]] += time_s
    temporaries = OPTIMIZERS[analysis.optimizer].temporaries_of_all(
        assignment.mesh.cluster.device.kind
    )
    sizes = growth(analysis, step)
    for op in graph.ops:
        name, cost_key, strategy = names[op.name], analysis.cost_keys[op], assignment.strategies[op]
        memory = price(cost_key, strategy, assignment.mesh, analysis.optimizer).memory
        stored = memory.parameter_bytes + memory.optimizer_bytes
        held, kept, brief = sizes.get(op, (0, 0, 0))
        found.held_bytes[name] += stored + held
        found.kept_bytes[name] += kept
        found.brief_bytes[name] = max(found.brief_bytes[name], brief)
        found.end_bytes[name] += stored + (1 + temporaries) * memory.gradient_bytes
        found.gradient_bytes[name] += memory.gradient_bytes
    return found


def _names(graph: Graph) -> dict[str, str]:
    """Maps op names to those before the split into micro-batches. An added op joins its user."""
    names: dict[str, str] = {}
    for op in reversed(graph.ops):
        user = graph.uses[op.output][0].op if op.is_for_micro_batches else None
        names[op.name] = names[user.name] if user else whole_name(op.name)
    return names


def _exposed_sums(step: Step, tasks: list[Task], copies: Mapping[Op, int]) -> dict[Op, float]:
    """Each parameter's share of the gradient all-reduces that the last backward doesn't overlap."""
    stage, shares_s = step.stage, dict[Op, float]()
    for bucket in step.buckets():
        sizes = {op: stage.local_bytes(op.output) for op in bucket.parameters}
        s_per_byte = bucket.all_reduce.time_s / max(sum(sizes.values()), 1)
        shares_s |= {op: size * s_per_byte for op, size in sizes.items()}
    by_name = {op.name: count for op, count in copies.items()}
    sums_s = sum(copies[op] * time_s for op, time_s in shares_s.items())
    spare_s = sum(by_name[x.op] * x.time_s for x in tasks if x.is_compute and x.phase == BACKWARD)
    hidden = min(stage.pipeline.cluster.device.overlap, spare_s / sums_s) if sums_s else 0.0
    return {op: (1 - hidden) * time_s for op, time_s in shares_s.items()}
