"""Minimise cost with no memory limit: elimination, then dual ascent, then an ILP for the rest."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from planner.solver import dual, ilp
from planner.solver.buckets import Elimination
from planner.solver.deadline import Deadline
from planner.solver.elimination import eliminate
from planner.solver.graph import Graph
from planner.solver.problem import ROUNDING, Choices, Problem

SWEEPS_PER_ROUND = 3
MOST_ROUNDS = 12
# A round that closes less than this share of the gap has stalled.
LEAST_PROGRESS = 0.05
MOST_ILP_PAIRS = 2000
ILP_WORK = 0.5


@dataclass
class Minimum:
    """The best assignment found, if any, and a lower bound on all of them."""

    choices: Choices | None = None
    value: float = math.inf
    bound: float = -math.inf

    def offer(self, graph: Graph, picks: Mapping[int, int]) -> None:
        value = graph.value(picks)
        if value < self.value:
            self.choices, self.value = graph.expand(picks), value

    def raise_bound(self, bound: float) -> None:
        """Take a bound that holds for all assignments better than the best found."""
        self.bound = min(self.value, max(self.bound, bound))

    @property
    def to_beat(self) -> float:
        """The value under which an assignment is better by more than rounding."""
        return self.value - ROUNDING * abs(self.value) if self.value < math.inf else math.inf


def minimise(
    problem: Problem,
    *,
    polish: bool,
    enough: Callable[[Minimum], bool] = lambda _: False,
    goal: float = math.inf,
    deadline: Deadline,
) -> Minimum:
    """Minimise the problem's cost, ignoring usage.

    Whatever it takes, this finds an allowed assignment that costs at most `goal`, or proves that
    there is none, and returns no assignment only if all are forbidden. Beyond that it stops at
    the deadline, or once it has done `enough`, and tries an ILP only if `polish` is set.
    """
    kept = (
        [np.flatnonzero(costs < math.inf) for costs in problem.costs] if _forbids(problem) else []
    )
    if not all(map(len, kept)):
        return Minimum(bound=math.inf)
    elimination = Elimination(problem.narrowed(kept) if kept else problem)
    constant = elimination.constant

    def whole(part: Minimum) -> Minimum:
        if part.choices is None or constant == math.inf:
            return Minimum(bound=part.bound + constant)
        choices = elimination.expand(part.choices)
        if kept:
            choices = tuple([int(own[pick]) for own, pick in zip(kept, choices, strict=True)])
        return Minimum(choices, part.value + constant, part.bound + constant)

    if not elimination.core.costs or constant == math.inf:
        return whole(Minimum((), 0.0, 0.0))
    return whole(
        _minimise_core(
            elimination.core, polish, lambda part: enough(whole(part)), goal - constant, deadline
        )
    )


def _forbids(problem: Problem) -> bool:
    return bool(problem.costs) and bool(np.concatenate(problem.costs).max() == math.inf)


def _minimise_core(
    problem: Problem,
    polish: bool,
    enough: Callable[[Minimum], bool],
    goal: float,
    deadline: Deadline,
) -> Minimum:
    graph, best = Graph(problem), Minimum()

    def settled() -> bool:
        return best.choices is not None and (best.value <= goal or best.bound > goal)

    def finished() -> bool:
        if best.bound >= best.to_beat:
            return True
        return settled() and (deadline.expired() or enough(best))

    for round_number in range(MOST_ROUNDS):
        gap = best.value - best.bound
        if round_number:
            dual.prune(graph, best.to_beat - graph.constant)
            if graph.constant < math.inf:
                rest = Elimination(graph.as_problem())
                if not rest.core.costs:
                    best.offer(graph, dict(zip(graph.costs, rest.expand(()), strict=True)))
                    best.bound = best.value
                    return best
        _tighten(graph, best)
        best.raise_bound(graph.constant)
        if finished():
            return best
        if best.value - best.bound > (1 - LEAST_PROGRESS) * gap:
            break
    if polish:
        _solve_core(graph.copy(), best, MOST_ILP_PAIRS, ILP_WORK, deadline)
    if not finished() and not settled():
        _solve_core(graph, best, math.inf, math.inf, Deadline())
    return best


def _shrink(graph: Graph) -> None:
    """Eliminate and drop choices until neither helps."""
    eliminate(graph)
    while graph.costs and graph.constant < math.inf:
        steps = len(graph.history)
        graph.drop_unsupported()
        if len(graph.history) == steps:
            return
        eliminate(graph)


def _tighten(graph: Graph, best: Minimum) -> None:
    _shrink(graph)
    if graph.constant < math.inf:
        best.offer(graph, dual.ascend(graph, SWEEPS_PER_ROUND))


def _solve_core(
    graph: Graph, best: Minimum, most_pairs: float, work: float, deadline: Deadline
) -> None:
    """Give the most promising pairs of choices to the ILP."""
    lost = dual.prune(graph, best.to_beat - graph.constant, most_pairs)
    _tighten(graph, best)
    bound = graph.constant
    if bound < best.to_beat:
        ceiling = best.value - graph.constant
        answer = ilp.solve(graph.as_problem(), ceiling=ceiling, work=work, deadline=deadline)
        if answer.choices is not None:
            best.offer(graph, dict(zip(graph.costs, answer.choices, strict=True)))
        bound += answer.bound
    best.raise_bound(min(bound, lost))
