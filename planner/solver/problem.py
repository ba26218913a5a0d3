"""What the solver is asked and what it answers."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from planner.solver.graph import Graph

# Two sums this close, relative to their size, differ only by rounding.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Edge:
    """What two nodes' choices cost together, with a row per choice of `first`; inf forbids.

    `usages` is memory that depends on the pair, and may be negative. Edges may repeat, in either
    order. If `first` is `second`, only the diagonal counts.
    """

    first: int
    second: int
    costs: np.ndarray
    usages: np.ndarray | None = None


@dataclass(frozen=True)
class Problem:
    """A cost and a usage for each choice of each node, the edges, and a limit on peak usage.

    A node is live from the start of its interval until just before the end. With no `intervals`,
    all are live at once. The usages of edges are always live, and those of nodes never negative.
    The arrays may be shared: the solver never writes to them.
    """

    costs: Sequence[np.ndarray]
    usages: Sequence[np.ndarray]
    edges: Sequence[Edge]
    limit: float
    intervals: Sequence[Sequence[int]] | np.ndarray | None = None

    def graph(self) -> Graph:
        """The costs alone."""
        pairs = [(edge.first, edge.second) for edge in self.edges]
        return Graph(self.costs, pairs, [edge.costs for edge in self.edges])

    def rows(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The intervals' starts and ends on a time line without gaps, and its length."""
        if self.intervals is None:
            return np.zeros(len(self.costs), int), np.ones(len(self.costs), int), 1
        starts, ends = np.reshape(self.intervals, (len(self.costs), 2)).T
        # Usage rises only where an interval starts.
        times = np.unique(starts[starts < ends])
        firsts, lasts = times.searchsorted(np.array([starts, ends]))
        return firsts, np.maximum(firsts, lasts), max(1, len(times))

    def cost(self, choices: Sequence[int]) -> float:
        """The total cost of one choice per node; inf if forbidden."""
        return self.graph().value(choices)

    def usage(self, choices: Sequence[int]) -> float:
        """The peak usage of one choice per node, summed exactly and rounded once."""
        own = [usages[choice] for usages, choice in zip(self.usages, choices, strict=True)]
        always = [
            edge.usages[choices[edge.first], choices[edge.second]]
            for edge in self.edges
            if edge.usages is not None
        ]
        if self.intervals is None:
            return math.fsum(own + always)
        starts, ends, rows = self.rows()
        steps = [sum(map(_exact, always)), *[0] * rows]
        for usage, start, end in zip(map(_exact, own), starts.tolist(), ends.tolist(), strict=True):
            steps[start] += usage
            steps[end] -= usage
        return float(max(itertools.accumulate(steps[:-1])))


def _exact(number: float) -> int | Fraction:
    return int(number) if float(number).is_integer() else Fraction(float(number))


@dataclass(frozen=True)
class Solution:
    """One choice per node. Nothing within the limit costs less than `lower_bound`."""

    choices: tuple[int, ...]
    cost: float
    usage: float
    fits: bool
    lower_bound: float
