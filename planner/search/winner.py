"""Picks the plan: the simplest of those within 1% of the fastest, by the simulator's figures."""

from collections.abc import Collection, Sequence

from planner.search.candidates import TIE, CandidatePlan, Rank, SimulatedPlan, simulate
from planner.search.offloading import has_room

_MOST_LEAD = 0.06  # by which a pipeline is taken to be slower than its estimate, if others were
_NEAR_MISS = 0.01  # of the limit, by which the abridged graph may overstate a peak


class SimulationCache(dict[CandidatePlan, SimulatedPlan]):
    def __missing__(self, candidate: CandidatePlan) -> SimulatedPlan:
        return self.setdefault(candidate, simulate(candidate))

    def expected_s(self, candidate: CandidatePlan) -> float:
        """What the simulator is likely to say. Without a pipeline, the estimate is nearly exact."""
        known = (plan.program.time_s / x.time_s - 1 for x, plan in self.items() if x.balance)
        lead = min(max([0.0, *known]), _MOST_LEAD) if candidate.balance else 0.0
        return candidate.time_s * (1 + lead)

    def has_host_room(self, candidate: CandidatePlan) -> bool:
        if not _is_offloaded(candidate):
            return True
        plan = self[candidate].program if candidate in self else candidate
        return has_room(candidate.problem.pipeline.cluster, plan.host_bytes)


def winner(
    candidates: Sequence[CandidatePlan],
    baselines: Collection[CandidatePlan],
    simulated: SimulationCache,
    is_small: bool,
) -> SimulatedPlan:
    """Simulates whichever candidate would win, until that is one already simulated.

    If none fits, it gives the smallest. In a graph that `is_small`, all baselines are simulated.
    """

    def rank(each: CandidatePlan) -> Rank:
        plan = simulated[each] if is_small and each in baselines else simulated.get(each)
        if any_has_host_room and not simulated.has_host_room(each):
            return Rank(True, float("inf"))
        if plan:
            return plan.rank
        needed_bytes = each.peak_bytes + each.reserved_bytes
        if needed_bytes > each.limit_bytes * (1 + _NEAR_MISS):
            return Rank(True, needed_bytes * (1 + _NEAR_MISS))
        return Rank(False, simulated.expected_s(each))

    def intricacy(each: CandidatePlan) -> tuple[int, ...]:
        """Stages, offload, strategies that no baseline has, mesh axes; the first counts most."""
        axes = len(each.problem.mesh.shape)
        return bool(each.balance), _is_offloaded(each), each not in baselines, axes

    any_has_host_room = any(map(simulated.has_host_room, candidates))
    while True:
        ranks = {each: rank(each) for each in candidates}
        best = min(ranks.values())
        tie = 0.0 if best.is_too_large else TIE
        near = (each for each in candidates if not best.beats(ranks[each], tie))
        choice = min(near, key=lambda each: (intricacy(each), ranks[each]))
        if choice in simulated:
            return simulated[choice]
        simulated[choice] = simulate(choice)


def _is_offloaded(candidate: CandidatePlan) -> bool:
    return bool(candidate.problem.workload.options.offload)
