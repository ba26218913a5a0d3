"""Picks the fastest activation checkpointing and ZeRO stages that fit in memory.

That is a multiple-choice knapsack, which CP-SAT solves: how many of each group's members take each
option. Its sizes are additive estimates, so the simulator runs each answer for its true peak, and
the knapsack's capacity is corrected by the secant method.
"""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from planner.graph.dag import Op
from planner.plan.program import BACKWARD, FORWARD
from planner.search.memory.options import Decisions, Member, StageOptions
from planner.sharding.analysis import GraphAnalysis
from planner.solver.knapsack import Counts, solve_knapsack
from planner.step.instructions import Step
from planner.step.memory import Peaks
from planner.step.scheduler import schedule
from planner.step.stage_memory import stage_peaks

_MOST_CORRECTIONS = 10
_WORTHWHILE = 0.002  # the share of the step's time that one more simulation must promise
_WORTH_A_GUESS = 0.005  # and where the estimates say that the answer won't fit
_MARGIN = 0.0002  # of the limit, that a correction aims to leave free; it grows with each miss
_TIE = 1e-8  # of the step's time: between options that are equally fast, the less lean one wins


class Knapsack:
    """The knapsack of one stage, over all its `virtual` stages.

    Members that other stages have `decided` keep their options.

    In an abridged graph, whose ops have `copies`, one block stands for many and can take only one
    option. It is simulated with its median option, and the additive model supplies the difference.
    """

    def __init__(
        self,
        analysis: GraphAnalysis,
        virtual: Sequence[StageOptions],
        copies: Mapping[Op, int],
        decided: Decisions,
    ) -> None:
        self._analysis, self._virtual, self._copies = analysis, virtual, copies
        self._options = options = _merged(virtual)
        self._decided = decided
        open_groups = ([x for x in group if x not in decided] for group in options.groups)
        self._groups = list(filter(None, open_groups))
        self._members = [sum(options.copies[x] for x in group) for group in self._groups]
        taken = (options.costs[x][option] for x, option in decided.items() if x in options.costs)
        self._base = sum(taken, options.base)[:3]
        self._step_s, self._costs = abs(options.base[0]), list[np.ndarray]()
        for group, members in zip(self._groups, self._members, strict=True):
            costs = np.sum([options.costs[x] for x in group], axis=0) / members
            costs[:, 0] -= _TIE * self._step_s * np.arange(len(costs))
            self._costs.append(costs[:, :3])  # no option changes the optimizer's step
        self.fastest = self._at_multiplier(0.0)
        smallest = self._all([np.lexsort((x[:, 0], x[:, 1] + x[:, 2]))[0] for x in self._costs])
        self._lean = list(dict.fromkeys([smallest, self._all([0] * len(self._costs))]))
        self._steps, self._peaks = functools.cache(self._schedule), functools.cache(self._simulate)

    @functools.cached_property
    def leanest(self) -> Counts:
        """The additive model misses some savings, so the first options are simulated too."""
        if len(self._lean) == 1:
            return self._lean[0]
        return min(self._lean, key=lambda x: max(map(sum, self.peaks(x).values())))

    def fit(self, limit_bytes: int, capacity_bytes: float) -> Counts:
        """The fastest options whose simulated peak fits, or else the leanest.

        `capacity_bytes` is the first guess of the `size_bytes` that corresponds to the limit.
        """
        best, misses, counts = self.fastest, 0, self._solve(capacity_bytes)
        below = above = None  # the (peak, size) of the best answer, and of the last too large one
        for _ in range(_MOST_CORRECTIONS):
            (passes_bytes, final_bytes), size = self._peak_bytes(counts), self.size_bytes(counts)
            if fits := max(passes_bytes, final_bytes) <= limit_bytes:
                best, below = counts, (passes_bytes, size)
            else:
                above, misses = (passes_bytes, size), misses + 1
            if counts in ([self.fastest] if fits else self._lean) or final_bytes > limit_bytes:
                break
            target_bytes = limit_bytes * (1 - _MARGIN * 3**misses)
            capacity_bytes = size + target_bytes - passes_bytes
            if below and above:
                capacity_bytes = float(np.interp(target_bytes, *np.transpose([below, above])))
            counts = self._solve(capacity_bytes)
            if below and not self._gains(counts, best, _WORTHWHILE):
                break
        return self._promoted(best, limit_bytes) if below else self.leanest

    def _promoted(self, counts: Counts, limit_bytes: int) -> Counts:
        """Tries faster options for each group's last member, which may take less than estimated.

        The last block, for one, holds its activations in backward whether it recomputes or not.
        """
        for group, own in enumerate(counts):
            last = max(np.flatnonzero(own))
            for option in range(len(own) - 1, last, -1):
                moved = tuple(n - (at == last) + (at == option) for at, n in enumerate(own))
                trial = (*counts[:group], moved, *counts[group + 1 :])
                if not self._gains(trial, counts, _WORTH_A_GUESS):
                    continue
                if self.peak_bytes(trial) <= limit_bytes:
                    counts = trial
                    break
        return counts

    def corners(self, most: int) -> list[Counts]:
        """Up to `most` points of the convex hull of time against size, from leanest to fastest.

        In each, all members of a group take one option.
        """
        found = list(dict.fromkeys([self.leanest, self.fastest]))
        while 1 < len(found) < most:
            gains = []
            for at, (low, high) in enumerate(itertools.pairwise(map(self._sums, found)), 1):
                multiplier = (low[0] - high[0]) / max((high - low)[1:].sum(), 1)
                middle = self._at_multiplier(multiplier)
                gains.append(((low - self._sums(middle)) @ [1, multiplier, multiplier], at, middle))
            gain_s, at, middle = max(gains)
            if gain_s <= _WORTHWHILE * self._step_s:
                break
            found.insert(at, middle)
        return found

    def time_s(self, counts: Counts) -> float:
        """The step's time by the additive model."""
        return float(self._sums(counts)[0])

    def size_bytes(self, counts: Counts) -> float:
        """The peak of forward and backward by the additive model."""
        return float(self._sums(counts)[1:].max())

    def peak_bytes(self, counts: Counts) -> int:
        return max(self._peak_bytes(counts))

    def step(self, counts: Counts) -> Step:
        return self.steps(counts)[0]

    def steps(self, counts: Counts) -> list[Step]:
        return self._steps(self.rounded(counts))

    def peaks(self, counts: Counts) -> Peaks:
        return self._peaks(self.rounded(counts))

    def decisions(self, counts: Counts) -> Decisions:
        """Early blocks get the leanest options, since what they keep lives longest."""
        found = dict(self._decided)
        for group, own in zip(self._groups, counts, strict=True):
            options, start = np.repeat(range(len(own)), own).tolist(), 0
            for member in group:
                found[member] = options[start + self._options.copies[member] // 2]
                start += self._options.copies[member]
        return found

    def rounded(self, counts: Counts) -> Counts:
        """The nearest counts that this graph can take. Only an abridged one changes them."""
        decisions, found = self.decisions(counts), [[0] * len(own) for own in counts]
        for group, own in zip(self._groups, found, strict=True):
            for member in group:
                own[decisions[member]] += self._options.copies[member]
        return tuple(map(tuple, found))

    def _solve(self, capacity_bytes: float) -> Counts:
        """CP-SAT is neither run nor imported unless the capacity leaves a choice."""
        if self.size_bytes(self.fastest) <= capacity_bytes:
            return self.fastest
        if self.size_bytes(self._lean[0]) >= capacity_bytes:
            return self.leanest
        room = capacity_bytes - self._base[1:]
        return solve_knapsack(self._costs, self._members, room) or self.leanest

    def _gains(self, counts: Counts, other: Counts, share: float) -> bool:
        gain_s = self.time_s(other) - self.time_s(counts)
        return gain_s > share * self._step_s or counts == self.fastest

    def _peak_bytes(self, counts: Counts) -> tuple[int, int]:
        """The simulated peak in forward and backward, and the one after them."""
        rounded, sizes = self.rounded(counts), {True: 0, False: 0}
        for (phase, _), parts in self._peaks(rounded).items():
            in_passes = phase in (FORWARD, BACKWARD)
            sizes[in_passes] = max(sizes[in_passes], sum(parts))
        if (more := round(self.size_bytes(counts) - self.size_bytes(rounded))) < 0:
            return max(sizes[True] + more, self._peak_bytes(self._lean[0])[0]), sizes[False]
        return sizes[True] + more, sizes[False]

    def _sums(self, counts: Counts) -> np.ndarray:
        parts = (own @ costs for own, costs in zip(counts, self._costs, strict=True))
        return np.asarray(sum(parts, self._base))

    def _at_multiplier(self, s_per_byte: float) -> Counts:
        return self._all([(x @ [1, s_per_byte, s_per_byte]).argmin() for x in self._costs])

    def _all(self, options: list[int]) -> Counts:
        """All members of each group take its option."""
        groups = zip(options, self._members, self._costs, strict=True)
        return tuple(tuple(n * int(at == x) for at in range(len(costs))) for x, n, costs in groups)

    def _schedule(self, counts: Counts) -> list[Step]:
        decisions = self.decisions(counts)
        return [schedule(each.apply(decisions)) for each in self._virtual]

    def _simulate(self, counts: Counts) -> Peaks:
        return stage_peaks(self._analysis, self._steps(counts), self._copies)


def _merged(virtual: Sequence[StageOptions]) -> StageOptions:
    """The members of all of a stage's virtual stages, with alike ones in one group again."""
    if len(virtual) == 1:
        return virtual[0]
    found, groups = copy.copy(virtual[0]), defaultdict[Hashable, list[Member]](list)
    found.costs, found.copies = defaultdict(lambda: np.zeros(())), {}
    for each in virtual:
        for group in each.groups:
            size = np.abs(np.mean([each.costs[x] for x in group], axis=0)).sum()
            alike = groups[group[0].group, group[0].options, f"{size:.1e}"]
            alike += [member for member in group if member not in found.copies]
        for member, costs in each.costs.items():
            found.costs[member] = found.costs[member] + costs
        found.copies |= each.copies
    found.groups = list(groups.values())
    return found
