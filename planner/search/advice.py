"""What the search tells the user: its progress, warnings about a plan, and why there is none."""

import dataclasses
import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from costmodel import host
from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from costmodel.memory import OPTIMIZERS
from costmodel.mesh import Mesh
from costmodel.units import format_bytes, format_seconds
from planner.graph.dag import Graph, Op
from planner.graph.kinds import PARAMETER
from planner.options import AUTO, Options
from planner.plan.program import Program
from planner.plan.words import memory_text, percent, some
from planner.rules import factors_of
from planner.search.branch_and_bound import smallest
from planner.search.candidates import CandidatePlan, SimulatedPlan
from planner.search.offloading import has_room
from planner.search.spaces import FullSpace
from planner.search.workload import SearchWorkload
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.baselines import divides_experts
from planner.sharding.expert_splits import expert_splits
from planner.sharding.pins import Demands
from planner.sharding.pricing import price
from planner.sharding.subdimensions import batch_rows
from planner.solver import Deadline

_PROGRESS_EVERY_S = 1.0
_MOST_CAUSES = 5
_NODE_DEVICES, _MOST_DEVICES = 8, 1024  # of the clusters that an error suggests
_MORE_HOST = "a host with more memory (host_memory in a cluster file)"

_logger = logging.getLogger("shardwright.search")


class NothingFits(ShardwrightError):
    """There are plans, and each needs too much memory."""


class ProgressLog:
    """Logs the best step time and the optimality gap. No plan is faster than `floor_s`.

    Opening more of the space can lower the bound. Nothing is logged until the gap has closed again.
    """

    def __init__(self, floor_s: float) -> None:
        self._floor_s, self._best_s, self._line = floor_s, math.inf, ""
        self._due, self._gap = time.monotonic() + _PROGRESS_EVERY_S, math.inf

    def report(self, best: CandidatePlan | None, bound_s: float) -> None:
        if best and best.fits:
            self._best_s = min(self._best_s, best.time_s)
        line, gap = "no plan fits yet", math.inf
        if self._best_s < math.inf:
            gap = self._best_s / min(max(bound_s, self._floor_s), self._best_s) - 1
            line = f"best step {format_seconds(self._best_s)}, optimality gap {percent(gap)}"
        if line != self._line and gap <= self._gap and time.monotonic() >= self._due:
            _logger.info("Searching: %s", line)
            self._line, self._gap, self._due = line, gap, time.monotonic() + _PROGRESS_EVERY_S


def missing_gradients(graph: Graph) -> str | None:
    names = [
        f"'{op.key}'"
        for op in graph.of_kind(PARAMETER)
        if op.output.requires_grad and not graph.gets_gradient(op.output)
    ]
    return (
        f"No gradient reaches {some(names)}, so training leaves that as it is." if names else None
    )


def eager_parts(graph: Graph, program: Program, causes: Collection[str]) -> str:
    """Says what runs eagerly and why, and what that is predicted to cost."""
    eager = {op.name for op in graph.ops if op.is_eager}
    flops = {op.name: factors_of(op).flops or 0.0 for op in graph.ops}
    share = sum(flops[name] for name in eager) / (sum(flops.values()) or 1)
    time_s = sum(op.time_s for op in program.ops if op.name in eager)
    return (
        f"Some code runs eagerly, on the global batch on every rank: {percent(share)} of the FLOPs "
        f"and a predicted {format_seconds(time_s)} a step. The modules that it calls are split, "
        "one by one and with no micro-batches. To plan the model as one graph, change: "
        f"{some(list(causes), _MOST_CAUSES)}."
    )


def warnings(
    analysis: GraphAnalysis, cluster: Cluster, program: Program, limit_bytes: int
) -> Iterator[str]:
    if missing := missing_gradients(analysis.graph):
        yield missing
    alone = Mesh.of_one(cluster)
    costs = [
        (count, price(key, analysis.candidates(key.op, alone, {})[0], alone, analysis.optimizer))
        for key, count in Counter(analysis.cost_keys.values()).items()
    ]
    time_s = sum(count * cost.time_s for count, cost in costs)
    fits = sum(count * cost.memory.total_bytes for count, cost in costs) <= limit_bytes
    if cluster.devices > 1 and fits and time_s < program.time_s:
        yield (
            f"One device alone is predicted to be faster ({format_seconds(time_s)} a step). Use "
            "fewer devices, or a larger batch."
        )


def nothing_fits(
    plan: SimulatedPlan,
    workload: SearchWorkload,
    cluster: Cluster,
    deadline: Deadline,
    held_bytes: int,
    host_bytes: int,
) -> str:
    """The error for when even `plan`, the smallest, is too large.

    `workload` has nothing offloaded. `host_bytes` is what CPU offload takes a rank, if allowed.
    """
    options, (_, program, reserved_bytes, limit_bytes) = workload.options, plan
    short_host = "" if has_room(cluster, host_bytes) else _short_host(cluster, host_bytes)
    if plan.fits:
        return f"no plan fits on {cluster.name}.{short_host}\nUse {_MORE_HOST}; or more nodes."
    memory, larger = program.holding(held_bytes).memory, None
    if options.is_auto:
        larger = _smallest_cluster(workload, cluster, limit_bytes, deadline)
    works = "the smallest such cluster that works" + " without CPU offload" * bool(host_bytes)
    fixes = [f"{larger.name}, {works}" if larger else "more devices"]
    if short_host:
        fixes.append(_MORE_HOST)
    elif options.offload is False and not options.conventions and cluster.device.kind != "cpu":
        fixes.append("CPU offload (offload=True)")
    is_fixed = options.mesh or options.pins or options.micro_batches or options.recompute
    if options.conventions:
        fixes.append("Shardwright's own executor (leave out --for)")
    elif not options.is_auto or is_fixed:
        fixes.append("mode auto with nothing fixed")
    if options.memory:
        fixes.append("a higher memory cap")
    if memory.activation_bytes > memory.total_bytes / 10:
        fixes.append("a smaller batch" + ("" if options.precision else ", or precision bf16"))
    elif OPTIMIZERS[options.optimizer].states > 1 and not options.conventions:
        fixes.append("an optimizer with less state")
    if held_bytes > memory.total_bytes / 100:
        fixes.append(f"outputs=False, since outputs take {format_bytes(held_bytes)}")
    limit_bytes = options.memory_bytes or cluster.device.usable_bytes
    beside = f", and {format_bytes(reserved_bytes)} more for NCCL" * bool(reserved_bytes)
    beside += ", with CPU offload" * any(op.is_offloaded for op in program.ops)
    return (
        f"no plan fits in {format_bytes(limit_bytes)} a device on {cluster.name}. The smallest is "
        f"predicted to need {format_bytes(memory.total_bytes)}: "
        f"{memory_text(memory)}{beside}.{short_host}\nUse {'; or '.join(fixes)}."
    )


def _short_host(cluster: Cluster, host_bytes: int) -> str:
    return (
        f" CPU offload would take {format_bytes(host_bytes)} a rank on the host, which has room "
        f"for {format_bytes(host.usable_bytes(cluster.device))}."
    )


def _smallest_cluster(
    workload: SearchWorkload, cluster: Cluster, limit_bytes: int, deadline: Deadline
) -> Cluster | None:
    """The smallest larger cluster of the same devices on which a plan fits, if time allows."""
    least = workload.serial(cluster).state_bytes / limit_bytes
    clusters = [larger for larger in _larger(cluster) if larger.devices >= least]

    def works(index: int) -> bool:
        space = FullSpace(workload, clusters[index])
        return any(x.fits for x in smallest(space, next(space.tiers()), limit_bytes, deadline))

    # A size that nothing divides by can fail above one that works, so the first few go one by one.
    low, high = -1, 0
    while high < len(clusters) and not deadline.expired() and not works(high):
        low, high = high, high + 1 if high < 3 else 4 * high
    while high < len(clusters) and high - low > 1 and not deadline.expired():
        middle = (low + high) // 2
        low, high = (low, middle) if works(middle) else (middle, high)
    return clusters[high] if high < len(clusters) and not deadline.expired() else None


def _larger(cluster: Cluster) -> Iterator[Cluster]:
    per_node, kind = cluster.devices_per_node, cluster.device.name
    while cluster.nodes == 1 and per_node < _NODE_DEVICES:
        per_node += 1
        yield dataclasses.replace(cluster, name=f"{per_node}x{kind}", devices_per_node=per_node)
    for nodes in range(cluster.nodes + 1, _MOST_DEVICES // per_node + 1):
        name = f"{nodes}x{per_node}x{kind}"
        yield dataclasses.replace(cluster, name=name, nodes=nodes, devices_per_node=per_node)


def mode_impossible(
    graph: Graph, cluster: Cluster, options: Options, meshes: Sequence[Mesh]
) -> str:
    if not meshes:
        return (
            f"mode {options.mode} needs a mesh of {len(options.style)} axes, and {cluster.devices} "
            "devices make none. Use fewer words, or more devices."
        )
    if not any(divides_experts(graph, options.style, mesh.shape) for mesh in meshes):
        found = "too few to split that way" if expert_splits(graph) else "none that capture knows"
        return (
            f"mode {options.mode} splits experts, and this model has {found}. Use "
            f"{'fsdp+expert or ' * bool(expert_splits(graph))}mode auto."
        )
    count = graph.micro_batches
    rows = f"{batch_rows(graph) or 1} rows" + f" in {count} micro-batches" * (count > 1)
    return (
        f"mode {options.mode} splits the batch, whose {rows} don't divide among "
        f"{cluster.devices} devices that way. Change the batch size, or use mode auto."
    )


def pins_impossible(demands: Demands, blocked: Op | None, options: Options) -> str:
    """The error for when no mesh has a plan. `blocked` is an op that had no strategy."""
    blocked = next((op for op in demands if blocked and op.name == blocked.name), None)
    pinned = [blocked] if blocked else list(demands)
    names = list(dict.fromkeys(demand.what for op in pinned for demand in demands[op]))
    where = f"on mesh {options.mesh_shape}" if options.mesh else "on any mesh"
    where += "" if options.mode == AUTO else f" of mode {options.mode}"
    where += f" of {options.fixed_text}" if options.by_degrees else ""
    where += f" with {options.micro_batches} micro-batches" if options.micro_batches else ""
    op = f": {blocked} has no such strategy there" if blocked else ""
    return (
        f"{some(names) or 'the pins'} can't hold {where}, together with the other pins if any{op}. "
        "Change the counts, or leave the mesh and the mode to the search."
    )
