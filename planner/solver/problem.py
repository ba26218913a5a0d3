"""What the solver is asked and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Choices = tuple[int, ...]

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
    """A cost and a usage for each choice of each node, the edges, and a limit on total usage.

    The arrays may be shared: the solver never writes to them.
    """

    costs: Sequence[np.ndarray]
    usages: Sequence[np.ndarray]
    edges: Sequence[Edge]
    limit: float

    def narrowed(self, kept: Sequence[np.ndarray]) -> "Problem":
        """The problem in which each node has only the choices listed for it."""

        def cut(table: np.ndarray, *nodes: int) -> np.ndarray:
            for axis, node in enumerate(nodes):
                if len(kept[node]) < table.shape[axis]:
                    table = table.take(kept[node], axis)
            return table

        edges = [
            Edge(
                edge.first,
                edge.second,
                cut(edge.costs, edge.first, edge.second),
                None if edge.usages is None else cut(edge.usages, edge.first, edge.second),
            )
            for edge in self.edges
        ]
        costs = [cut(own, node) for node, own in enumerate(self.costs)]
        usages = [cut(own, node) for node, own in enumerate(self.usages)]
        return Problem(costs, usages, edges, self.limit)

    def cost(self, choices: Sequence[int]) -> float:
        """The total cost of one choice per node; inf if forbidden."""
        terms = [costs[choice] for costs, choice in zip(self.costs, choices, strict=True)]
        terms += [edge.costs[choices[edge.first], choices[edge.second]] for edge in self.edges]
        return math.fsum(terms)

    def usage(self, choices: Sequence[int]) -> float:
        """The total usage of one choice per node, summed exactly and rounded once."""
        terms = [usages[choice] for usages, choice in zip(self.usages, choices, strict=True)]
        terms += [
            edge.usages[choices[edge.first], choices[edge.second]]
            for edge in self.edges
            if edge.usages is not None
        ]
        return math.fsum(terms)


@dataclass(frozen=True)
class Solution:
    """One choice per node. Nothing within the limit costs less than `lower_bound`."""

    choices: tuple[int, ...]
    cost: float
    usage: float
    fits: bool
    lower_bound: float
