"""The solver from the top: shrink the problem, find what fits, then search as its shape allows."""

import math
from dataclasses import replace

import numpy as np

from planner.solver import ilp, wide
from planner.solver.deadline import Deadline
from planner.solver.graph import Picks, joined
from planner.solver.incumbent import Incumbent
from planner.solver.minimise import minimise
from planner.solver.narrow import PriceSearch
from planner.solver.problem import ROUNDING, Edge, Problem, Solution
from planner.solver.reduction import Part, simplified

# With at most this many variables, the ILP takes the whole problem, for this much work.
SMALL_VARIABLES = 2000
SMALL_WORK = 1.0
# A larger problem is left once its cost is within this share of the bound.
CLOSE_ENOUGH = 1e-4
# The ILP rounds costs, so even its proof leaves this share between cost and bound.
ILP_ROUNDING = 1e-9
MOST_WEIGHINGS = 30
# How far a sum of fractional usages can be off, and a margin that clears the ILP's rounding too.
USAGE_ROUNDING = 1e-13
CLEARANCE = 1e-9


def solve(
    problem: Problem,
    *,
    deadline: Deadline | None = None,
    persist: bool = False,
) -> Solution | None:
    """The cheapest choices found within the limit; None if every assignment is forbidden.

    If nothing fits, the answer has the least sum of usages, and is the cheapest of those. After
    the deadline, the search only goes on until something fits. With no time limit the answer is
    deterministic. The effort is fixed unless `persist` is set, which goes on until the deadline
    or a proof.
    """
    deadline = deadline or Deadline()
    if problem.limit == math.inf:
        found = minimise(problem.graph(), deadline)
        if found.picks is not None and found.is_proven:
            return _solution(problem, found.picks, math.inf)
        if found.bound == math.inf:
            return None
    solution = _within_limit(problem, deadline, persist)
    if solution is not None or problem.limit == math.inf:
        return solution
    lightest = solve(_usage_as_cost(problem), deadline=deadline)
    if lightest is None:
        return None
    solution = _solution(problem, lightest.choices, math.inf)
    if solution.fits:  # the search above met only what misses the limit by rounding
        return replace(solution, lower_bound=minimise(problem.graph(), deadline).bound)
    if problem.intervals is None:
        tightest = replace(problem, limit=solution.usage)
        solution = _within_limit(tightest, deadline, False) or solution
    return replace(solution, fits=False, lower_bound=math.inf)


def _solution(problem: Problem, picks: Picks, bound: float) -> Solution:
    choices = tuple(np.asarray(picks, int).tolist())
    cost, usage = problem.cost(choices), problem.usage(choices)
    fits = usage <= problem.limit
    return Solution(choices, cost, usage, fits, min(bound, cost) if fits else bound)


def _within_limit(problem: Problem, deadline: Deadline, persist: bool) -> Solution | None:
    """As `solve`, but None if nothing fits."""
    paired = [edge.usages.ravel() for edge in problem.edges if edge.usages is not None]
    usages = joined([*problem.usages, *paired])
    size = abs(problem.limit) - usages[usages < 0].sum()
    is_exact = size < 2**52 and (usages == usages.round()).all()
    # The first try admits all that fits, so its bound is true. If rounding lets its answer over
    # the limit, the second keeps clear.
    bound = None
    for margin in (0.0 if is_exact else USAGE_ROUNDING * size, -CLEARANCE * size):
        part = Part.of(replace(problem, limit=problem.limit + margin))
        if not (part := part and simplified(part)):
            return None
        best = Incumbent(part, deadline)
        _search(best, persist)
        if best.picks is None or (not best.fits and best.bound == math.inf):
            return None
        bound = best.bound if bound is None else bound
        solution = _solution(problem, part.expand(best.picks), bound)
        if solution.fits or not best.fits:
            return solution
    return None


def _search(best: Incumbent, persist: bool) -> None:
    part = best.part
    is_small = ilp.size(part) <= SMALL_VARIABLES
    share = ROUNDING if is_small or persist else CLOSE_ENOUGH
    prices = PriceSearch(best, share) if len(part.memory.room) <= 1 else None
    if prices:
        prices.try_unpriced()
    if not best.fits and (best.picks is None or not best.is_within(share)):
        _lighten(best)
    if prices and prices.is_narrow and best.fits:
        prices.run()
    is_narrow = prices is not None and prices.is_narrow and best.fits
    if not best.is_done(share):
        if is_small:
            best.raise_bound(best.search(part, SMALL_WORK))
        elif prices and is_narrow:
            prices.close_gap()
    share = max(share, ILP_ROUNDING)
    if not best.is_done(share) and (persist or not is_narrow):
        wide.search(best, share, persist)
    if not best.fits and best.bound < math.inf:
        # Nothing quick has found what fits, or shown that nothing does.
        costless = replace(part, graph=part.costless())
        answer = ilp.solve(costless, ceiling=math.inf, work=math.inf, deadline=Deadline())
        if answer.picks is None:
            best.raise_bound(math.inf)
        else:
            best.offer(answer.picks, fits=True)


def _lighten(best: Incumbent) -> None:
    """Look for anything that fits, by pricing memory alone, more where the limit breaks."""
    part, costless = best.part, best.part.costless()
    weights = np.ones(len(part.memory.room))
    if len(weights) > 1:
        best.offer(part.lowest(part.memory.charges(weights)))
        if best.fits:
            return
    # With one row, a full solve decides whether anything fits. With more, it only guesses.
    deadline = best.deadline if len(weights) <= 1 else Deadline(0)
    for _ in range(MOST_WEIGHINGS):
        weights /= weights.sum()
        found = minimise(part.priced(weights, costless), deadline)
        if found.picks is not None:
            best.offer(found.picks)
        if not best.fits and found.bound > ROUNDING * (weights @ part.memory.room):
            best.raise_bound(math.inf)
        if found.picks is None or best.fits or best.bound == math.inf or len(weights) <= 1:
            return
        rows = part.memory.worst_rows(found.picks, 10)
        weights[rows] += 0.5 / max(1, len(rows))


def _usage_as_cost(problem: Problem) -> Problem:
    """The problem whose cost is the sum of all usages, with the same things forbidden."""
    costs = [
        np.where(cost < math.inf, usage, math.inf)
        for cost, usage in zip(problem.costs, problem.usages, strict=True)
    ]
    edges = []
    for edge in problem.edges:
        allowed = edge.costs < math.inf
        if edge.usages is not None or not allowed.all():
            usages = 0.0 if edge.usages is None else edge.usages
            edges.append(Edge(edge.first, edge.second, np.where(allowed, usages, math.inf)))
    return Problem(costs, problem.usages, edges, math.inf)
