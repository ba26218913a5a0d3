"""Totals of a plan for `explain` and the page: the axes, and the parts of time and memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from costmodel.collectives import KINDS
from costmodel.memory import Memory
from costmodel.mesh import Mesh
from planner.plan.parallelism import parallel_form
from planner.plan.program import (
    BACKWARD,
    BUBBLE,
    COPIES,
    FORWARD,
    GRADIENTS,
    HOST_COPIES,
    OPTIMIZER,
    RECOMPUTE,
    ROUTING,
    Baseline,
    Event,
    PlanData,
    Program,
)
from planner.plan.words import counted, memory_parts, printable, split_words
from shardwright.report.details import work_s

TIE = 0.0005  # step times that differ by a smaller share count as equal
_SMALLEST_SHARE = 0.02


class Axis(NamedTuple):
    size: int
    links: str
    splits: list[tuple[str, float]]  # what it splits, with the shares of the compute time
    role: str  # dp, fsdp, tp or cp


def best_baseline(plan: PlanData) -> Baseline | None:
    fitting = [baseline for baseline in plan.baselines if baseline.fits]
    return min(fitting, key=lambda baseline: baseline.step_time_s, default=None)


def optimality_gap(plan: PlanData) -> float:
    """How much slower than its lower bound the plan is, as a share of that bound."""
    return max(0.0, plan.step_time_s / plan.lower_bound_s - 1)


def axes(plan: PlanData) -> list[Axis]:
    """Describes each mesh axis. In a pipeline, the figures are those of the slowest stage."""
    program, stage, cluster = plan.program, plan.program.slowest, plan.pipeline.stage_cluster
    mesh, roles = Mesh(cluster, program.mesh), parallel_form(plan).roles
    ops = [op for op in program.ops if stage in (op.stages or (0,))]
    compute_s = sum(map(work_s, ops))
    found = []
    for axis, size in enumerate(program.mesh):
        shares: defaultdict[str, float] = defaultdict(float)
        for op in ops:
            shares[split_words(op.splits)[axis]] += work_s(op) / (compute_s or 1)
        nodes = mesh.nodes_spanned((axis,))
        link = cluster.inter_node if nodes > 1 and cluster.inter_node else cluster.intra_node
        where = f"across {counted(nodes, 'node')}" if nodes > 1 else "within a node"
        ranked = sorted(shares.items(), key=lambda pair: -pair[1])
        splits = [(word, share) for word, share in ranked if share >= _SMALLEST_SHARE]
        links = f"{where}, {link.bandwidth_bytes_per_s / 1e9:.3g} GB/s"
        found.append(Axis(size, links, splits, roles[axis]))
    return found


def time_parts(events: Sequence[Event]) -> dict[str, float]:
    """Sums exposed time by part of the step. Unused parts are 0, so that two plans line up."""
    known = dict.fromkeys(
        (ROUTING, FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER, COPIES, HOST_COPIES, *KINDS, BUBBLE), 0.0
    )
    for event in events:
        known[event.part] += event.time_s
    return known


def peak_text(program: Program, stage: int | None = None) -> str:
    """When memory is at its peak: in this stage, or else in the fullest."""
    peak = program.stages[program.fullest if stage is None else stage].peak
    if peak.op and peak.phase in (FORWARD, BACKWARD):
        return f"in the {peak.phase} of {printable(peak.op)}"
    known = {GRADIENTS: "while gradients are reduced", OPTIMIZER: "in the optimizer step"}
    return known.get(peak.phase, "")


def overlapped_lane(events: Sequence[Event]) -> list[tuple[Event, float, float]]:
    """The overlapped collectives in launch order, each with its start and its full duration."""
    launched = [(x.launched_s, x) for x in events if x.launched_s is not None]
    lane, free_s = [], 0.0
    for launched_s, event in sorted(launched, key=lambda pair: pair[0]):
        lane.append((event, max(free_s, launched_s), event.time_s + event.hidden_s))
        free_s = sum(lane[-1][1:])
    # Summed over the micro-batches, a pipeline's last sends would seem to outlast the step.
    due_s = events[-1].start_s + events[-1].time_s
    for at, (event, start_s, time_s) in reversed(list(enumerate(lane))):
        time_s = min(time_s, due_s)
        lane[at] = event, (due_s := min(start_s, due_s - time_s)), time_s
    return lane


def summed_text(program: Program) -> str:
    count = program.micro_batches
    return f"Times are summed over the {count} micro-batches" if count > 1 else ""


def memory_kinds(memories: Iterable[Memory]) -> dict[int, str]:
    """The kinds that any of these memories has, by their positions among the six."""
    held = [any(sizes) for sizes in zip(*(each.parts for each in memories), strict=True)]
    return {at: kind for at, kind in enumerate(memory_parts(Memory())) if held[at]}
