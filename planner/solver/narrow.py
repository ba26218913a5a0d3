"""For narrow graphs with one row of memory: find its price by exact solves, then close the gap."""

import math
from typing import NamedTuple

import numpy as np

from planner.solver import dual
from planner.solver.graph import Picks
from planner.solver.incumbent import Incumbent
from planner.solver.minimise import minimise
from planner.solver.problem import ROUNDING

MOST_PRICES = 30
# A graph counts as narrow while each price is solved to within this share.
NARROW = 0.005
# The ILP takes the choices of the last few assignments. If that leaves a wide gap, a second one
# takes those of all, and about this many pairs of low reduced cost.
RECENT = 4
WIDE_GAP = 0.02
WIDER_PAIRS = 2000
RANKING_SWEEPS = 5
ILP_WORK = 0.1


class _Seen(NamedTuple):
    picks: Picks
    cost: float
    excess: float


class PriceSearch:
    """Closes in on the price at which the best assignments on either side of the limit tie."""

    def __init__(self, best: Incumbent, share: float) -> None:
        self._best, self._part, self._share = best, best.part, share
        self._seen: list[_Seen] = []
        self._price = 0.0
        self.is_narrow = True

    def try_unpriced(self) -> None:
        self._at(0.0)

    def run(self) -> None:
        """Goes on from `try_unpriced`, once something fits."""
        assert self._best.picks is not None
        heavy, light = self._seen[0], self._record(self._best.picks)
        for _ in range(MOST_PRICES):
            if not self.is_narrow or self._best.is_done(self._share) or light.cost <= heavy.cost:
                return
            price = (light.cost - heavy.cost) / (heavy.excess - light.excess)
            found = self._at(price)
            if found is None:
                return
            gain = light.cost - found.cost + price * (light.excess - found.excess)
            if gain <= max(self._share / 4 * abs(heavy.cost), ROUNDING * abs(light.cost)):
                return
            heavy, light = (heavy, found) if found.excess <= 0 else (found, light)

    def close_gap(self) -> None:
        """Solve the ILP with the memory row, over a few choices for each node."""
        best, graph = self._best, self._part.graph
        self._search([[] for _ in graph.costs], self._seen[-RECENT:])
        if not best.is_done(WIDE_GAP):
            # The optimum may then be far from every assignment that some price makes the best.
            prices = np.full(len(self._part.memory.room), self._price)
            reduced, _ = dual.ascend(self._part.priced(prices), RANKING_SWEEPS)
            count = math.isqrt(WIDER_PAIRS // max(1, len(graph.pairs)))
            ranked = [each.argsort(kind="stable") for each in dual.excesses(reduced)]
            self._search([each[:count].tolist() for each in ranked], self._seen)

    def _search(self, extra: list[list[int]], seen: list[_Seen]) -> None:
        used = np.transpose([self._best.picks, *(each.picks for each in seen)]).tolist()
        kept = [np.array(sorted({*own, *more})) for own, more in zip(used, extra, strict=True)]
        self._best.search(self._part.narrowed(kept), ILP_WORK)

    def _at(self, price: float) -> _Seen | None:
        best, room = self._best, self._part.memory.room
        self._price = price
        found = minimise(self._part.priced(np.full(len(room), price)), best.deadline)
        # A high price makes the bound a small difference of large sums, so allow for rounding.
        best.raise_bound(found.bound - 2 * ROUNDING * price * float(room.sum()))
        if found.picks is None or found.value - found.bound > NARROW * abs(found.value):
            self.is_narrow = False
        return None if found.picks is None else self._record(found.picks)

    def _record(self, picks: Picks) -> _Seen:
        _, cost = self._best.offer(picks)
        self._seen.append(_Seen(picks, cost, float(self._part.memory.excess(picks).sum())))
        return self._seen[-1]
