"""Completes a choice of strategies to a plan: its memory options, and its cuts if it is a pipeline.

`estimate` simulates the abridged graph, which is quick enough for every candidate. `simulate`
does it for the whole graph and writes the program, which only the best few are worth.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from planner.graph.dag import Op
from planner.pipeline.cuts import Balance, Balancer, StageCosts
from planner.pipeline.interleaving import interleaved_balance
from planner.pipeline.placement import place, virtual_counts
from planner.pipeline.stages import Stages, only_stage
from planner.plan.program import Program
from planner.rewrites.abridging import Twin
from planner.search.coefficients import MOMENTS
from planner.search.memory.knapsack import Knapsack
from planner.search.memory.options import Decisions, MemoryOptions, StageOptions
from planner.search.memory.stage_costs import stage_costs
from planner.search.problem import Choices, ShardingProblem
from planner.search.workload import SearchWorkload
from planner.sharding.analysis import Assignment, GraphAnalysis
from planner.sharding.paths import paths
from planner.sharding.pricing import price
from planner.step.assemble import assemble
from planner.step.communicators import communicators
from planner.step.timing import time_with_copies_s, timeline

TIE = 0.01  # of the plans that are within this share of the fastest, the simplest wins
_MOST_CORNERS = 4
_HOPELESS = 1.5  # of the limit: an average stage's estimate at which memory options are surely due


class Rank(NamedTuple):
    """Orders plans, the best first: those that fit by their time, and then the rest by size."""

    is_too_large: bool
    figure: float  # seconds, or bytes for what doesn't fit

    @staticmethod
    def of(time_s: float, needed_bytes: int, limit_bytes: int) -> "Rank":
        return Rank(True, needed_bytes) if needed_bytes > limit_bytes else Rank(False, time_s)

    def beats(self, other: "Rank", margin: float) -> bool:
        """Whether it is better even when its figure is raised by the share `margin`."""
        return (self.is_too_large, self.figure * (1 + margin)) < other


@dataclass(frozen=True, eq=False)
class CandidatePlan:
    """Strategies, estimated with their fastest memory options that fit, or else their leanest."""

    problem: ShardingProblem
    assignment: Assignment
    options: MemoryOptions
    limit_bytes: int
    reserved_bytes: int  # by NCCL's communicators, which come off the limit
    time_s: float
    peak_bytes: int
    capacity_bytes: float  # the knapsack's, as the simulator corrected it; inf if it doesn't bind
    error_bytes: float  # what the peak and the communicators take beyond the additive estimate
    s_per_byte: float  # what more memory would gain, at most
    balance: Balance | None = None  # a pipeline's cuts

    @property
    def rank(self) -> Rank:
        return Rank.of(self.time_s, self.peak_bytes + self.reserved_bytes, self.limit_bytes)

    @property
    def fits(self) -> bool:
        return not self.rank.is_too_large

    @property
    def lacks_memory(self) -> bool:
        return not self.fits or self.capacity_bytes < math.inf

    @functools.cached_property
    def host_bytes(self) -> int:
        """What a rank of the average stage keeps on its host."""
        folded, chosen = self.problem.folded, self.assignment
        keys, optimizer = folded.analysis.cost_keys, folded.analysis.optimizer
        sizes = (
            copies * price(keys[op], chosen.strategies[op], chosen.mesh, optimizer).host_bytes
            for op, copies in folded.copies.items()
        )
        return sum(sizes) // self.problem.pipeline.stages


class SimulatedPlan(NamedTuple):
    """A program for the whole graph, with its exact time and peak."""

    analysis: GraphAnalysis
    program: Program
    reserved_bytes: int
    limit_bytes: int

    @property
    def rank(self) -> Rank:
        needed_bytes = self.program.memory.total_bytes + self.reserved_bytes
        return Rank.of(self.program.time_s, needed_bytes, self.limit_bytes)

    @property
    def fits(self) -> bool:
        return not self.rank.is_too_large


def estimate(
    problem: ShardingProblem, choices: Choices, multipliers: np.ndarray, limit_bytes: int
) -> CandidatePlan:
    """Fits memory options to the DP's `choices` on the abridged graph, and predicts the result."""
    folded, pipeline, assignment = problem.folded, problem.pipeline, problem.assignment(choices)
    options, twins = (
        MemoryOptions(problem, choices, multipliers),
        {x: Twin(x, 0) for x in folded.copies},
    )
    in_stage = StageOptions(options, only_stage(folded.graph, assignment), twins, folded.copies)
    knapsack = Knapsack(folded.analysis, [in_stage], folded.copies, {})
    used = communicators([knapsack.step(knapsack.fastest)], pipeline)
    reserved_bytes = problem.workload.reserved_bytes(used, pipeline.cluster, problem.mesh.shape)
    room_bytes, balance = limit_bytes - reserved_bytes, None
    if pipeline.stages == 1:
        counts = knapsack.fit(room_bytes, room_bytes)
        step, peak_bytes = knapsack.step(counts), knapsack.peak_bytes(counts)
        time_s = time_with_copies_s(step, timeline(folded.analysis, step), folded.copies)
        time_s += knapsack.time_s(counts) - knapsack.time_s(knapsack.rounded(counts))
        if max(folded.copies.values()) > 1:  # a few blocks hide traffic that many would queue up
            time_s = max(time_s, knapsack.time_s(counts))
    else:
        balance, binds = _balance(problem, assignment, knapsack, room_bytes)
        counts = knapsack.leanest if binds else knapsack.fastest
        time_s, peak_bytes = balance.time_s, balance.peak_bytes
        options = MemoryOptions(problem.under(balance.pipeline), choices, multipliers)
    size_bytes, fits = knapsack.size_bytes(counts), peak_bytes <= room_bytes
    error_bytes = 0 if balance and fits else peak_bytes - max(size_bytes, in_stage.base[-1])
    capacity_bytes = math.inf if counts == knapsack.fastest and fits else size_bytes
    figures = time_s, peak_bytes, capacity_bytes, reserved_bytes + error_bytes
    worth = float(multipliers[MOMENTS].sum())
    return CandidatePlan(
        problem, assignment, options, limit_bytes, reserved_bytes, *figures, worth, balance
    )


def _balance(
    problem: ShardingProblem, assignment: Assignment, knapsack: Knapsack, limit_bytes: int
) -> tuple[Balance, bool]:
    """A pipeline's best cuts, and whether its stages need memory options."""
    folded, graph = problem.folded, problem.folded.graph
    by_name = {op.name: op for op in graph.ops}

    def crossing_bytes(name: str, index: int) -> tuple[int, int]:
        if name not in by_name:  # splitting into micro-batches has removed it
            return 0, 0
        value = by_name[name].outputs[index]
        size = value.local_bytes(assignment.ends_of(graph, value)[1], problem.mesh.shape)
        return size, size * graph.gets_gradient(value)

    costs = functools.cache(lambda x: stage_costs(folded.analysis, knapsack.step(x), folded.copies))
    workload, pipeline = problem.workload, problem.pipeline
    balance: Callable[[Sequence[StageCosts], float], Balance]
    if pipeline.virtual_stages == 1:
        chain = workload.chain(pipeline.stages)
        balance = Balancer(chain, pipeline, problem.count, crossing_bytes).balance
    else:
        counts = allowed_virtual_stages(workload, pipeline.stages)
        every = [replace(pipeline, virtual_stages=count) for count in counts if count > 1]
        chains = {each: workload.chain_for(each) for each in every}
        balance = functools.partial(interleaved_balance, chains, problem.count, crossing_bytes)
    if knapsack.size_bytes(knapsack.fastest) < _HOPELESS * limit_bytes:
        found = balance([costs(knapsack.fastest)], math.inf)
        if found.peak_bytes <= limit_bytes:
            return found, False
    return balance(list(map(costs, knapsack.corners(_MOST_CORNERS))), limit_bytes), True


def allowed_virtual_stages(workload: SearchWorkload, stages: int) -> list[int]:
    """The counts that the options allow, and for which the model has cuts enough."""
    counts = virtual_counts(workload.abridged.whole, workload.options.schedule, stages)
    most = workload.chain(stages).segments // stages if len(counts) > 1 else 0
    if (own := workload.options.conventions) and own.most_virtual_stages:
        most = min(most, own.most_virtual_stages)
    return [count for count in counts if count <= max(most, counts[0])]


def simulate(candidate: CandidatePlan) -> SimulatedPlan:
    """Carries a candidate over to the whole graph, and fits each stage's memory options anew."""
    problem, balance = candidate.problem, candidate.balance
    pipeline = balance.pipeline if balance else problem.pipeline
    analysis, twins = problem.workload.whole(problem.count)
    placement, order, capacity_bytes = {}, [0], candidate.capacity_bytes
    if balance:
        planned = problem.workload.chain_for(pipeline).stages_by_name(balance.ends)
        placement = place(analysis.graph, pipeline.depth, planned)
        # Stages that share a weight must agree, so the shortest of memory goes first.
        order = balance.levels.argsort(kind="stable").tolist()
        capacity_bytes = candidate.limit_bytes if candidate.lacks_memory else math.inf
    assignment = _unabridged(candidate.assignment, analysis, twins)
    stages = Stages(analysis.graph, assignment, pipeline, placement)
    options = {
        at: [StageOptions(candidate.options, x, twins, {}) for x in stages.of_stage(at)]
        for at in order
    }
    reserved_bytes, numbers = candidate.reserved_bytes, range(pipeline.stages)
    while True:  # the whole graph may turn out to use more communicators
        steps, peaks, decided = {}, {}, Decisions()
        for at in order:
            knapsack = Knapsack(analysis, options[at], {}, decided)
            counts = knapsack.fit(candidate.limit_bytes - reserved_bytes, capacity_bytes)
            steps[at], peaks[at] = knapsack.steps(counts), knapsack.peaks(counts)
            decided = knapsack.decisions(counts)
            if capacity_bytes < math.inf:  # the next stage's estimate is likely to err alike
                spare_bytes = candidate.limit_bytes - reserved_bytes - knapsack.peak_bytes(counts)
                capacity_bytes = knapsack.size_bytes(counts) + spare_bytes
        in_order = [steps[x][turn] for turn in range(pipeline.virtual_stages) for x in numbers]
        program = assemble(analysis, in_order, [peaks[x] for x in numbers])
        used = problem.workload.reserved_bytes(
            program.communicators, pipeline.cluster, program.mesh
        )
        plan = SimulatedPlan(analysis, program, used, candidate.limit_bytes)
        if used <= reserved_bytes or plan.fits:
            return plan
        reserved_bytes = used


def _unabridged(short: Assignment, analysis: GraphAnalysis, twins: Mapping[Op, Twin]) -> Assignment:
    """Gives each op of the whole graph the strategy of the op that stands for it."""
    graph = analysis.graph
    whole = Assignment(short.mesh, {op: short.strategies[twins[op].op] for op in graph.ops})
    for op in graph.ops:
        for value, like in zip(op.outputs, twins[op].op.outputs, strict=True):
            if wanted := whole.wanted(graph, value):
                ends = short.ends[like]
                whole.ends[value] = ends if ends.issuperset(wanted) else ends.union(wanted)
                if len(wanted) > 1 and like in short.shared:
                    whole.shared[value] = short.shared[like]
    whole.paths = paths(analysis, whole)
    return whole
