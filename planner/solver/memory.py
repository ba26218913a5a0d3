"""Meet the memory limit: put a price on memory, then close the remaining gap with an ILP."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.solver import ilp
from planner.solver.deadline import Deadline
from planner.solver.minimise import Minimum, minimise
from planner.solver.problem import ROUNDING, Choices, Problem, Solution
from planner.solver.reduction import Reduction, affordable, priced, promising, usage_as_cost

MOST_PRICES = 30
# With at most this many ILP variables, a problem is solved over all its choices.
SMALL_VARIABLES = 2000
# A larger problem is left once its cost is within this share of the bound.
CLOSE_ENOUGH = 1e-4
# An unlimited optimum that doesn't fit is only found to within this share.
ROUGHLY = 0.02
# Its ILP takes the choices of the last few assignments. If that leaves a wide gap, a second one
# takes those of all, and about this many pairs of low reduced cost.
RECENT_ITERATES = 4
WIDE_GAP = 0.02
WIDER_PAIRS = 2000
# What the ILP may spend on a small problem, and on the restricted part of a larger one.
SMALL_WORK = 1.0
RESTRICTED_WORK = 0.1
# How far a sum of fractional usages can be off, as a share of it; under a byte in 100 terabytes.
USAGE_ROUNDING = 1e-14
# The multiple of that by which an ILP stays under the limit once it has overshot.
CLEARANCE = 1000


def solve(
    problem: Problem,
    *,
    cutoff: float = math.inf,
    deadline: Deadline | None = None,
    rough: bool = False,
) -> Solution | None:
    """The cheapest choices found within the limit; None if every assignment is forbidden.

    If nothing fits, the answer has the least usage, and is the cheapest of those. Once the lower
    bound reaches `cutoff`, the best assignment at hand is returned, fitting or not. After
    the deadline, the search only goes on until something fits. With no time limit the answer is
    deterministic. A `rough` answer is the best that pricing memory finds.
    """
    deadline = deadline or Deadline()
    if problem.limit == math.inf:
        found = minimise(
            problem, polish=not rough, enough=lambda found: found.bound >= cutoff, deadline=deadline
        )
        if found.choices is None:
            return None
        cost = problem.cost(found.choices)
        bound = cost if found.bound >= found.to_beat else min(cost, found.bound)
        return Solution(found.choices, cost, problem.usage(found.choices), True, bound)
    if not all((costs < math.inf).any() for costs in problem.costs):
        return None
    solution = _within_limit(problem, cutoff, deadline, rough)
    if solution is not None:
        return solution
    choices = minimise(usage_as_cost(problem), polish=not rough, deadline=deadline).choices
    if choices is None:
        return None
    least_usage = problem.usage(choices)
    if least_usage <= problem.limit:
        # The search above met only an assignment that misses the limit by rounding.
        bound = minimise(problem, polish=False, deadline=deadline).bound
        return Solution(choices, problem.cost(choices), least_usage, True, bound)
    if cutoff == math.inf and not rough:
        cheapest = _within_limit(replace(problem, limit=least_usage), cutoff, deadline, rough)
        choices = choices if cheapest is None else cheapest.choices
    usage = problem.usage(choices)
    return Solution(choices, problem.cost(choices), usage, False, math.inf)


class _Candidate(NamedTuple):
    """Choices for the reduced problem, with their cost and usage in the original."""

    choices: Choices
    cost: float
    usage: float


def _within_limit(
    problem: Problem, cutoff: float, deadline: Deadline, rough: bool
) -> Solution | None:
    """As `solve`, but None if nothing fits."""
    reduction = Reduction(problem, affordable(problem))
    if reduction.fixed_cost == math.inf:
        return None
    return _Search(problem, reduction, cutoff, deadline, rough).run()


class _Search:
    """The assignments seen so far and the best lower bound, for one problem."""

    def __init__(
        self,
        original: Problem,
        reduction: Reduction,
        cutoff: float,
        deadline: Deadline,
        rough: bool,
    ) -> None:
        self.original, self.reduction, self.problem = original, reduction, reduction.problem
        self.cutoff, self.deadline, self.rough = cutoff, deadline, rough
        self.small = ilp.size(self.problem) <= SMALL_VARIABLES
        self.seen: list[_Candidate] = []
        self.bound = -math.inf
        self.price = 0.0
        self.rounding_bytes = USAGE_ROUNDING * (abs(original.limit) + abs(reduction.fixed_usage))

    def run(self) -> Solution | None:
        heavy = self.at_price(0.0, self.cheapest_is_too_heavy)
        if heavy is None:
            return None
        if heavy.usage > self.original.limit and self.bound < self.cutoff:
            light = self.lightest()
            if light is None:
                return None
            self.search_prices(heavy, light)
            if not self.finished() and not self.rough:
                self.close_gap()
        choices, cost, usage = self.best()
        fits = usage <= self.original.limit
        bound = min(self.bound, cost) if fits else self.bound
        return Solution(self.reduction.expand(choices), cost, usage, fits, bound)

    def record(self, choices: Choices) -> _Candidate:
        whole = self.reduction.expand(choices)
        self.seen.append(_Candidate(choices, self.original.cost(whole), self.original.usage(whole)))
        return self.seen[-1]

    def best(self) -> _Candidate:
        return min(self.seen, key=lambda each: (max(each.usage, self.original.limit), each.cost))

    def finished(self) -> bool:
        cost = self.best().cost
        share = ROUGHLY if self.rough else ROUNDING if self.small else CLOSE_ENOUGH
        good_enough = cost - share * abs(cost)
        return self.bound >= min(self.cutoff, good_enough) or self.deadline.expired()

    def at_price(
        self, price: float, enough: Callable[[Minimum], bool] = lambda _: False
    ) -> _Candidate | None:
        """Minimise `cost + price * (usage - limit)`, which bounds the cost of all that fits."""
        allowance = price * (self.problem.limit + self.rounding_bytes) if price else 0.0
        # A high price makes the bound a small difference of large sums, so allow for rounding.
        offset = self.reduction.fixed_cost - allowance - 2 * ROUNDING * abs(allowance)
        found = minimise(
            priced(self.problem, price),
            polish=price == 0 and not self.rough,
            enough=lambda found: found.bound + offset >= self.cutoff or enough(found),
            deadline=self.deadline,
        )
        self.bound = max(self.bound, found.bound + offset)
        return None if found.choices is None else self.record(found.choices)

    def cheapest_is_too_heavy(self, found: Minimum) -> bool:
        """Whether the limit evidently binds, so that the exact unlimited optimum is of no use."""
        near = found.value - found.bound <= ROUGHLY * abs(found.value + self.reduction.fixed_cost)
        return near and self.problem.usage(found.choices or ()) > self.problem.limit

    def lightest(self) -> _Candidate | None:
        """An assignment of low usage that fits, if any does."""
        found = minimise(
            usage_as_cost(self.problem),
            polish=False,
            goal=self.problem.limit + self.rounding_bytes,
            deadline=self.deadline,
        )
        light = None if found.choices is None else self.record(found.choices)
        return light if light is not None and light.usage <= self.original.limit else None

    def search_prices(self, heavy: _Candidate, light: _Candidate) -> None:
        """Close in on the price at which the best assignments on either side of the limit tie."""
        for _ in range(MOST_PRICES):
            if self.finished():
                return
            if light.cost <= heavy.cost:
                # The unlimited optimum was only found roughly, and the true one may fit.
                self.at_price(0.0)
                return
            found = self.beat_both(heavy, light)
            if found is None:
                return
            heavy, light = (heavy, found) if found.usage <= self.original.limit else (found, light)

    def beat_both(self, heavy: _Candidate, light: _Candidate) -> _Candidate | None:
        """An assignment that is better at the price at which these two tie, if one is found."""
        self.price = price = (light.cost - heavy.cost) / (heavy.usage - light.usage)
        tie = self.problem.cost(light.choices) + price * self.problem.usage(light.choices)
        tolerance = (ROUGHLY / 4 if self.rough else CLOSE_ENOUGH) * abs(heavy.cost)

        def mostly_there(found: Minimum) -> bool:
            return found.value - found.bound <= max(tolerance, tie - found.value)

        found = self.at_price(price, mostly_there)
        assert found is not None, "a price forbids nothing"
        gain = light.cost - found.cost + price * (light.usage - found.usage)
        return found if gain > max(tolerance, ROUNDING * abs(light.cost)) else None

    def close_gap(self) -> None:
        """Solve the ILP with the memory row, over all choices or over a few per node."""
        masks = [np.full(len(costs), self.small) for costs in self.problem.costs]
        self.solve_ilp(masks, self.seen[-RECENT_ITERATES:])
        cost = self.best().cost
        if not self.small and not self.finished() and cost - self.bound > WIDE_GAP * abs(cost):
            # The optimum may then be far from every assignment that some price makes the best.
            self.solve_ilp(promising(priced(self.problem, self.price), WIDER_PAIRS), self.seen)

    def solve_ilp(self, keep: list[np.ndarray], candidates: list[_Candidate]) -> None:
        """Search the choices that the masks keep, and those that the candidates use."""
        for candidate in [*candidates, self.best()]:
            for mask, choice in zip(keep, candidate.choices, strict=True):
                mask[choice] = True
        part = Reduction(self.problem, keep)
        fixed_cost = self.reduction.fixed_cost + part.fixed_cost
        ceiling = min(self.best().cost, self.cutoff) - fixed_cost
        work = SMALL_WORK if self.small else RESTRICTED_WORK
        # The first try admits all that fits, so its bound is true. The ILP rounds usages down,
        # and if its answer is over the limit by that rounding, the second try keeps clear.
        for margin in (self.rounding_bytes, -CLEARANCE * self.rounding_bytes):
            problem = replace(part.problem, limit=part.problem.limit + margin)
            answer = ilp.solve(problem, ceiling=ceiling, work=work, deadline=self.deadline)
            if self.small and margin >= 0:
                self.bound = max(self.bound, fixed_cost + answer.bound)
            if answer.choices is None:
                return
            if self.record(part.expand(answer.choices)).usage <= self.original.limit:
                return
