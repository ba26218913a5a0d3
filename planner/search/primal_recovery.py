"""Primal recovery: turns the Lagrangian's mix of strategies into a plan that fits."""

import numpy as np

from planner.search.candidates import CandidatePlan, estimate
from planner.search.coefficients import MOMENTS, TRANSIENT, estimated_bytes
from planner.search.lagrangian import Lagrangian, best_strategies, time_multipliers
from planner.search.problem import Choices, ShardingProblem
from planner.solver import Deadline

_CLOSE = 0.01  # an optimality gap at which to stop, or a correction too small to matter
_MOST_MIXED = 2  # of the LP's columns, that are tried
_MOST_CORRECTIONS = 4
_SECONDS_PER_BYTE = 1e-3  # enough that time only breaks ties


def recover(
    problem: ShardingProblem,
    start: Lagrangian | None,
    bound_s: float,
    limit_bytes: int,
    deadline: Deadline,
) -> list[CandidatePlan]:
    """Plans for one mesh and count of micro-batches, the best first. It stops near `bound_s`.

    While the plans fall short, the Lagrangian is solved again with its memory limit corrected by
    what the simulator found beyond the additive estimate.
    """
    tried: dict[Choices, CandidatePlan] = {}
    best: CandidatePlan | None = None

    def is_near(bound_s: float) -> bool:
        if not best or not best.fits:
            return False
        # Other strategies wouldn't change what uneven stages add.
        time_s = best.balance.even_s if best.balance else best.time_s
        return time_s <= (1 + _CLOSE) * bound_s < np.inf or deadline.expired()

    assumed_bytes = float(limit_bytes)
    for attempt in range(_MOST_CORRECTIONS):
        start = Lagrangian(problem, problem.count, assumed_bytes, start, estimates=True)
        start.converge(deadline)
        found: list[CandidatePlan] = []
        for alone_s, choices, _ in start.best_alone()[:_MOST_MIXED]:
            if found and is_near(alone_s):
                break
            if choices not in tried:
                tried[choices] = estimate(problem, choices, start.multipliers, limit_bytes)
            found.append(tried[choices])
            best = min(tried.values(), key=lambda each: each.rank)
            if is_near(bound_s):
                break
        latest = min(found, key=lambda each: each.rank, default=None)
        if not latest or is_near(bound_s) or not (latest.lacks_memory or start.lacks_memory):
            break
        corrected = limit_bytes - latest.error_bytes
        if not latest.fits:
            corrected -= (latest.rank.figure - limit_bytes) * (2**attempt - 1)
        if corrected <= 0 or abs(corrected - assumed_bytes) < _CLOSE * assumed_bytes * latest.fits:
            break
        assumed_bytes = corrected
    return sorted(tried.values(), key=lambda each: each.rank)


def leanest(
    problem: ShardingProblem, count: int, deadline: Deadline
) -> tuple[Choices, float] | None:
    """The strategies that need the least memory, and the additive estimate of their bytes."""
    multipliers = time_multipliers(problem)
    multipliers[MOMENTS], multipliers[TRANSIENT] = _SECONDS_PER_BYTE, 2 * _SECONDS_PER_BYTE
    found = best_strategies(problem, count, len(problem.folded.levels) - 1, multipliers, deadline)
    return found and (found[0].choices, estimated_bytes(found[0].totals).max())
