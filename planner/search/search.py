"""The search from the top. It has three levels, and the simulator has the last word.

    branch_and_bound   mesh, pipeline stages and micro-batches, best first under a bound
      lagrangian       for each of those, a DP picks every op's sharding strategy
        knapsack       for each answer, CP-SAT picks activation checkpointing and ZeRO stages
    winner             the best few are simulated in full, and the simplest of the fastest wins

The baselines (data, fsdp, tensor and their mixes) go through the same levels in smaller spaces.
CPU offload is a rewrite of the graph, which goes through them again where that may be worth it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from planner.graph.blocks import repeated_blocks
from planner.graph.dag import Graph
from planner.options import AUTO, FSDP, INTERLEAVED, RANDOM, TENSOR, Options
from planner.pipeline.placement import most_stages, placed_ops
from planner.plan.program import Baseline, Program
from planner.rewrites.abridging import Abridged, abridge
from planner.rewrites.offload import offloaded
from planner.search import advice, offloading
from planner.search.branch_and_bound import Explored, branch_and_bound, explore_meshes
from planner.search.candidates import CandidatePlan, SimulatedPlan
from planner.search.degrees import DegreeSpace
from planner.search.random_plans import random_plan
from planner.search.spaces import BaselineSpace, FullSpace, Space
from planner.search.winner import SimulationCache, winner
from planner.search.workload import SearchWorkload, UnlikeTwins
from planner.sharding.baselines import BASELINES, PIPELINED
from planner.sharding.pins import Demands, resolve_pins
from planner.solver import Deadline

# In a graph of more ops, a baseline that is slower than the plan keeps its estimated figures.
_MOST_OPS_FOR_BASELINES = 1500
_FEW_STAGES = 16  # so many are tried even if the model has fewer blocks

Words = tuple[str, ...]  # a baseline, such as ("fsdp", "tensor")


@dataclass(frozen=True)
class SearchRequest:
    abridged: Abridged
    cluster: Cluster
    options: Options
    stages: Sequence[int]  # the allowed counts, the lowest first
    demands: Demands  # of the pins
    baselines: Sequence[Words]
    cuts: tuple[int, ...]
    deadline: Deadline
    held_bytes: int  # by a call's outputs
    on_host: Callable[[], "SearchRequest"]  # the same with CPU offload

    @property
    def limit_bytes(self) -> int:
        limit_bytes = self.options.memory_bytes or self.cluster.device.usable_bytes
        return max(limit_bytes - self.held_bytes, 1)

    @property
    def is_small(self) -> bool:
        return len(self.abridged.whole.ops) <= _MOST_OPS_FOR_BASELINES

    def workload(self, demands: Demands) -> SearchWorkload:
        overlaps = self.cluster.device.overlap > 0
        options = replace(self.options, compile=self.options.compiles(self.cluster))
        return SearchWorkload(self.abridged, options, demands, overlaps, self.cuts)


@dataclass(frozen=True)
class SearchResult:
    cluster: Cluster
    plan: SimulatedPlan
    baselines: tuple[Baseline, ...]
    lower_bound_s: float
    is_cut_short: bool

    @property
    def program(self) -> Program:
        return self.plan.program


def search(
    graph: Graph,
    cluster: Cluster,
    options: Options,
    modules: Sequence[str],
    deadline: Deadline,
    *,
    baselines: bool = True,
    cuts: tuple[int, ...] = (),
    held_bytes: int = 0,
    advises: bool = True,
) -> SearchResult:
    """The fastest plan that fits, or an error that says what would make one fit.

    Given `cuts`, which are places among the placed ops, a pipeline takes only those.
    """
    stages = _possible(options.stage_counts(cluster), graph, options.schedule)
    wanted = (*BASELINES, *PIPELINED) if baselines else ()

    @functools.cache
    def request_for(offload: bool | None) -> SearchRequest:
        own = offloaded(graph) if offload else graph
        demands = resolve_pins(own, options, cluster.devices // stages[0], modules)
        given = stages, demands, wanted, cuts, deadline, held_bytes, lambda: request_for(True)
        return SearchRequest(
            abridge(own, demands), cluster, replace(options, offload=offload), *given
        )

    on_host = functools.cache(lambda: _fitting_plan(request_for(True)))
    if (options.offload or offloading.is_drawn(options, cluster)) and _works(on_host()):
        return on_host()
    request = request_for(options.offload)
    result = on_host() if options.offload else _fitting_plan(request)
    if result.plan.fits and not options.offload:
        return result
    workload, plan, host_bytes = request.workload({}), result.plan, 0
    if options.offload or offloading.is_searched(options, cluster):
        host_bytes = offloading.trade(workload, cluster).host_bytes
        if host_bytes and offloading.has_room(cluster, host_bytes):
            if _works(on_host()):
                return on_host()
            host_bytes = on_host().program.host_bytes
            plan = on_host().plan if offloading.has_room(cluster, host_bytes) else plan
    if not advises:  # which would search for a larger cluster
        deadline.expire()
    given = plan, workload, result.cluster, deadline, held_bytes, host_bytes
    raise advice.NothingFits(advice.nothing_fits(*given))


def _works(result: SearchResult) -> bool:
    """Whether an offloaded plan fits both the device and the host."""
    return result.plan.fits and offloading.has_room(result.cluster, result.program.host_bytes)


def _fitting_plan(request: SearchRequest) -> SearchResult:
    try:
        return _with_fallbacks(request)
    except UnlikeTwins:
        return _with_fallbacks(_unabridged(request))


def _unabridged(request: SearchRequest) -> SearchRequest:
    whole = Abridged.in_full(request.abridged.whole)
    return replace(request, abridged=whole, on_host=lambda: _unabridged(request.on_host()))


def _with_fallbacks(request: SearchRequest) -> SearchResult:
    """If nothing fits, searches again without the speed-ups that take memory."""
    cluster, options, result = request.cluster, request.options, best_plan(request)
    if options.conventions:
        return result
    if not result.plan.fits and cluster.device.overlap and cluster.devices > 1:
        cluster = replace(cluster, device=replace(cluster.device, overlap=0.0))  # no prefetching
        result = best_plan(request := replace(request, cluster=cluster))
    if result.plan.fits:
        return result
    # An all-to-all connects to every peer, which takes more than any other communicator.
    exchanges = any(each.all_to_all for each in result.program.communicators)
    if exchanges and result.plan.reserved_bytes and options.mode == AUTO and not request.demands:
        other = best_plan(replace(request, options=replace(options, alltoall=False)))
        if other.plan.fits:
            return other
    return result


def best_plan(request: SearchRequest) -> SearchResult:
    """The fastest plan that fits, or else the smallest, beside the best of each baseline."""
    options, cluster, limit_bytes = request.options, request.cluster, request.limit_bytes
    workload, simulated = request.workload(request.demands), SimulationCache()
    report = advice.ProgressLog(workload.serial(cluster).time_s / cluster.devices).report
    baselines: dict[Words, CandidatePlan] = {}
    if options.is_auto and workload.serial(cluster).state_bytes <= limit_bytes * cluster.devices:
        baselines = _search_baselines(request, workload, report)

    if options.mode == RANDOM:
        plan, bound_s = random_plan(workload, cluster, request.stages, limit_bytes), 0.0
        is_cut_short = False
    else:
        space = _space(request, workload, list(baselines.values()))
        seeds = [each for each in baselines.values() if _is_in_space(each, request)]
        explored = branch_and_bound(space, limit_bytes, request.deadline, seeds, report)
        if not explored.best:
            raise ShardwrightError(advice.pins_impossible(request.demands, space.blocked, options))
        if explored.best.fits and offloading.is_searched(options, cluster):
            explored = _with_offload(explored, request)
        is_cut_short, bound_s = request.deadline.expired(), explored.bound_s
        plan = winner(explored.candidates, seeds, simulated, request.is_small)

    if not options.is_auto and plan.fits:
        baselines = _search_baselines(request, workload, report)
        is_cut_short |= request.deadline.expired()
    figures = (_figures(*each, simulated, request.is_small) for each in baselines.items())
    found = tuple(figures) if plan.fits else ()
    return SearchResult(cluster, plan, found, min(bound_s, plan.program.time_s), is_cut_short)


def _with_offload(explored: Explored, request: SearchRequest) -> Explored:
    """Adds the candidates with CPU offload, on the meshes where it may win."""
    assert explored.best is not None
    meshes = offloading.promising_meshes(explored.candidates, request.cluster)
    if not meshes or request.deadline.expired():
        return explored
    options = replace(request.options, offload=True)
    request = replace(request.on_host(), cluster=request.cluster, options=options)
    space = _space(request, request.workload(request.demands), list(explored.candidates))
    more = explore_meshes(space, meshes, explored.best, request.deadline)
    candidates = tuple(dict.fromkeys(explored.candidates + more.candidates))
    return Explored(more.best, candidates, min(explored.bound_s, more.bound_s))


def _space(request: SearchRequest, workload: SearchWorkload, guides: list[CandidatePlan]) -> Space:
    options, cluster = request.options, request.cluster
    if options.by_degrees:
        return DegreeSpace(workload, cluster, request.stages)
    if options.mode == AUTO:
        return FullSpace(workload, cluster, options.mesh_shape, request.stages, guides)
    space = BaselineSpace(workload, cluster, options.style, options.mesh_shape, request.stages)
    if not next(space.tiers()):
        graph = workload.base.graph
        raise ShardwrightError(advice.mode_impossible(graph, cluster, options, space.meshes))
    return space


def _search_baselines(
    request: SearchRequest, workload: SearchWorkload, report: Callable[[CandidatePlan, float], None]
) -> dict[Words, CandidatePlan]:
    """Each baseline's best, without pins. After the deadline it goes on only to find any plan."""
    cluster, found = request.cluster, dict[Words, CandidatePlan]()
    needs_plan = request.options.is_auto and not request.demands
    # The likeliest to fit and be fast go first, for a search that is stopped early.
    for words in sorted(request.baselines, key=lambda x: (x[0] != FSDP, x[0] == TENSOR)):
        if request.deadline.expired() and not needs_plan:
            break
        workload = request.workload({}) if workload.demands else workload
        if words in PIPELINED and not found.keys().isdisjoint(PIPELINED):
            continue
        if stages := _pipelined_stages(request) if words in PIPELINED else (1,):
            axes = words[1:] if words in PIPELINED else words
            space = BaselineSpace(workload, cluster, axes, None, stages, is_usual=True)
            if best := branch_and_bound(space, request.limit_bytes, request.deadline).best:
                found[words] = best
                if _is_in_space(best, request):
                    needs_plan &= not best.fits
                    report(best, 0.0)
    return {words: found[words] for words in request.baselines if words in found}


def _is_in_space(baseline: CandidatePlan, request: SearchRequest) -> bool:
    """Whether the options allow this baseline as the plan."""
    options, problem = request.options, baseline.problem
    is_on_mesh = options.mesh_shape in (None, problem.mesh.shape)
    is_free = options.is_auto and not request.demands
    return is_free and is_on_mesh and problem.pipeline.stages in request.stages


def _figures(
    words: Words, best: CandidatePlan, simulated: SimulationCache, is_small: bool
) -> Baseline:
    mesh, stages = best.problem.mesh.shape, best.problem.pipeline.stages
    time_s, peak_bytes, fits = simulated.expected_s(best), best.peak_bytes, best.fits
    if is_small or best in simulated:
        plan = simulated[best]
        time_s, peak_bytes, fits = plan.program.time_s, plan.program.memory.total_bytes, plan.fits
    fits &= simulated.has_host_room(best)
    return Baseline("+".join(words), mesh, time_s, peak_bytes, fits, stages)


def _pipelined_stages(request: SearchRequest) -> Sequence[int]:
    if request.stages[0] > 1:
        return request.stages
    devices = request.cluster.devices
    counts = [count for count in range(2, devices + 1) if devices % count == 0]
    return _worth_trying(counts, request.abridged.whole, request.options.schedule)


def _worth_trying(stages: Sequence[int], graph: Graph, schedule: str | None) -> list[int]:
    """Each stage must train, have a block if there are many, and two parts to interleave."""
    blocks = sum(map(len, repeated_blocks(graph)))
    most = min(most_stages(graph), max(blocks, _FEW_STAGES))
    if schedule == INTERLEAVED:
        most = min(most, len(placed_ops(graph)) // 2)
    return [count for count in stages if count <= max(most, 1)]


def _possible(stages: Sequence[int], graph: Graph, schedule: str | None) -> list[int]:
    """The stage counts that the model is long enough for."""
    most = len(placed_ops(graph)) if len(stages) == 1 else most_stages(graph)
    if stages[0] <= max(most, 1):
        return _worth_trying(stages, graph, schedule) or [stages[0]]
    raise ShardwrightError(
        f"the model is too short for {stages[0]} stages: it can be cut into {most} at most. Use "
        "fewer stages."
    )
