"""The Lagrangian bound on the step time of one mesh and one count of micro-batches.

Two kinds of constraint couple the ops: memory must fit at each moment, and traffic overlaps only
with as much compute as its pass has. With a Lagrange multiplier on each, the DP minimises

    totals @ multipliers - (sum of memory's multipliers) * limit

which no plan that fits can beat, whichever blocks it checkpoints. The multipliers come from column
generation: they are the dual values of a small LP that mixes the DP's answers so far.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from costmodel.memory import ALLOWANCE
from planner.search.coefficients import (
    EXPOSED,
    LARGEST_UNIT,
    MOMENTS,
    OVERLAPPED,
    PASSES,
    PEAK_OP,
    TOTALS,
    TRANSIENT,
    estimated_bytes,
)
from planner.search.problem import Choices, ShardingProblem
from planner.solver import Deadline, solve
from planner.solver.master_lp import Mix, cheapest_mix

_CONSTRAINTS = MOMENTS + PASSES
_CLOSE = 0.002  # the gap between the bound and the LP at which the multipliers have converged
_MOST_ROUNDS = 12
_MOST_REPRICINGS, _MOST_REPRICED = 8, 2  # between two rounds, and the answers that each looks at
# The LP may break a constraint for a penalty, in step times per limit, which caps its multiplier.
# Low penalties keep the first rounds stable, and those that bind then grow.
_FIRST_PENALTIES = np.array([0.5] * len(MOMENTS) + [0.4] * len(PASSES))
_MOST_PENALTIES = np.array([1e3] * len(MOMENTS) + [1.0] * len(PASSES))
_GROWTH = 8
_MOST_ALONE = 10  # answers that are priced alone
_PRICE_SCALES = (0.25, 1, 4, 64)  # of memory, at which each of those picks its ZeRO stages
_SLIGHT = 1e-6
_STAGE_GROUPS = 4


class Column(NamedTuple):
    """One answer of the DP, with its totals at the level of checkpointing that it was asked for."""

    choices: Choices
    totals: np.ndarray


class Alone(NamedTuple):
    """One answer of the DP with its best memory options, by the additive model."""

    time_s: float
    choices: Choices
    multipliers: np.ndarray


def time_multipliers(problem: ShardingProblem) -> np.ndarray:
    """The multipliers that give the step's time if no constraint binds."""
    multipliers = np.zeros(TOTALS)
    multipliers[[EXPOSED, OVERLAPPED]] = 1, 1 - problem.mesh.cluster.device.overlap
    return multipliers


def best_strategies(
    problem: ShardingProblem, count: int, level: int, multipliers: np.ndarray, deadline: Deadline
) -> tuple[Column, float] | None:
    """Runs the DP. Returns its answer, if any, and a lower bound on `totals @ multipliers`."""
    solution = solve(problem.arrays(count, level, multipliers), deadline=deadline, quick=True)
    if solution is None:
        return None
    totals = problem.totals(solution.choices, count, level).summed(multipliers)
    return Column(solution.choices, totals), solution.lower_bound


class Lagrangian:
    """Column generation, a round at a time. `start` lends its multipliers as a warm start.

    If it `estimates`, transient tensors count too, which is nearer the true peak but no bound.
    """

    def __init__(
        self,
        problem: ShardingProblem,
        count: int,
        limit_bytes: float,
        start: "Lagrangian | None" = None,
        *,
        estimates: bool = False,
    ) -> None:
        self.problem, self.count, self._estimates = problem, count, estimates
        self.limit_bytes = limit_bytes / (1 + ALLOWANCE)
        self._time = time_multipliers(problem)
        first = start.multipliers if start else self._time
        self.multipliers: np.ndarray = self._with(first[_CONSTRAINTS])
        self.bound_s = -math.inf  # inf once it is clear that nothing fits
        self.free_bound_s = -math.inf  # with unlimited memory, so it holds for higher counts too
        self.best_round = (0.0, 0.0)  # its bound, and its multipliers times the memory limit
        self.has_converged = self.lacks_memory = False
        self._columns: list[Column] = []
        if start and start.problem is problem:
            self._columns += start._columns
        self._penalties: np.ndarray = start._penalties if start else _FIRST_PENALTIES
        self._shares, self._rounds, self._unit_s = np.ones(1), 0, 0.0

    @property
    def mixed(self) -> list[Column]:
        """The columns that the LP uses, the largest share first."""
        order = np.argsort(-self._shares, kind="stable")
        return [self._columns[at] for at in order if self._shares[at] > _SLIGHT]

    def best_alone(self) -> list[Alone]:
        """The known strategies by the LP's cost when it may mix only their own memory options.

        A plan has one answer's strategies in all blocks, and the best may be in no mix of the LP's.
        """
        problem, levels, found = self.problem, range(len(self.problem.folded.levels)), []
        prices = [self.multipliers.copy() for _ in _PRICE_SCALES]
        for each, scale in zip(prices, _PRICE_SCALES, strict=True):
            each[[TRANSIENT, *MOMENTS]] *= scale
        latest = dict.fromkeys(x.choices for x in (*self.mixed, *self._columns[::-1]))
        for choices in itertools.islice(latest, _MOST_ALONE):
            by_level = [problem.totals(choices, self.count, level) for level in levels]
            totals = np.array([each.summed(price) for each in by_level for price in prices])
            mix = self._mix(totals, _MOST_PENALTIES)
            found.append(Alone(mix.cost * self._unit_s, choices, self._multipliers_of(mix)))
        return sorted(found, key=lambda each: each.time_s)

    def converge(self, deadline: Deadline) -> "Lagrangian":
        self.improve(deadline)
        while not self.has_converged and not deadline.expired():
            self.improve(deadline)
        return self

    def improve(self, deadline: Deadline) -> None:
        """One round: runs the DP at the current multipliers, and then the LP for the next ones."""
        multipliers, levels = self.multipliers, range(len(self.problem.folded.levels))
        worth_s, bound_s = multipliers[MOMENTS].sum() * self.limit_bytes, math.inf
        for level in levels if multipliers[PEAK_OP] + multipliers[LARGEST_UNIT] else levels[:1]:
            found = best_strategies(self.problem, self.count, level, multipliers, deadline)
            if not found:
                self.bound_s = self.free_bound_s = math.inf
                self.has_converged = True
                return
            self._columns.append(found[0])
            bound_s = min(bound_s, found[1] - worth_s)
        if bound_s > self.bound_s:
            self.bound_s, self.best_round = bound_s, (bound_s, worth_s)
        if not worth_s:
            self.free_bound_s = max(self.free_bound_s, bound_s)
        self._unit_s = self._unit_s or float(self._columns[-1].totals @ self._time) or 1.0
        self._rounds += 1
        self._update_multipliers()
        for _ in range(_MOST_REPRICINGS):
            if self.has_converged or not self._reprice():
                break

    def _reprice(self) -> bool:
        """Adds a column that needs no DP: known strategies at the best level and policies now.

        Returns whether that improved the LP, whose multipliers then moved.
        """
        problem, multipliers = self.problem, self.multipliers
        known = dict.fromkeys(column.choices for column in self._columns[::-1])
        columns = (
            Column(choices, problem.totals(choices, self.count, level).summed(multipliers))
            for choices in itertools.islice(known, _MOST_REPRICED)
            for level in range(len(problem.folded.levels))
        )
        best = min(columns, key=lambda column: column.totals @ multipliers)
        present = min(column.totals @ multipliers for column in self._columns)
        if best.totals @ multipliers > present - _CLOSE / 2 * self._unit_s:
            return False
        self._columns.append(best)
        self._update_multipliers()
        return True

    def _update_multipliers(self) -> None:
        mix = self._solve_lp()
        self.lacks_memory |= bool(mix.multipliers[: len(MOMENTS)].any())
        is_capped = mix.multipliers >= (1 - _SLIGHT) * self._penalties
        is_close = self.bound_s >= (1 - _CLOSE) * mix.cost * self._unit_s
        grows = is_capped & (self._penalties < _MOST_PENALTIES)
        self._penalties = np.minimum(self._penalties * np.where(grows, _GROWTH, 1), _MOST_PENALTIES)
        self.has_converged = (is_close and not grows.any()) or self._rounds == _MOST_ROUNDS
        if is_close and (is_capped & ~grows)[: len(MOMENTS)].any():
            self.bound_s, self.has_converged = math.inf, True
        elif is_close and grows.any():
            self._solve_lp()

    def _solve_lp(self) -> Mix:
        mix = self._mix(np.array([column.totals for column in self._columns]), self._penalties)
        self._shares, self.multipliers = mix.shares, self._multipliers_of(mix)
        return mix

    @property
    def _units(self) -> np.ndarray:
        return np.array([self.limit_bytes] * len(MOMENTS) + [self._unit_s] * len(PASSES))

    def _mix(self, totals: np.ndarray, penalties: np.ndarray) -> Mix:
        totals[:, MOMENTS] = estimated_bytes(totals, self._estimates) - self.limit_bytes
        costs, excesses = totals @ self._time / self._unit_s, totals[:, _CONSTRAINTS] / self._units
        excesses -= _SLIGHT / 10  # or a pass that doesn't run could take any multiplier
        return cheapest_mix(costs, excesses, penalties)

    def _multipliers_of(self, mix: Mix) -> np.ndarray:
        return self._with(mix.multipliers * self._unit_s / self._units)

    def _with(self, on_constraints: np.ndarray) -> np.ndarray:
        found = self._time.copy()
        found[_CONSTRAINTS] = on_constraints
        found[TRANSIENT] = self._estimates * (found[PEAK_OP] + found[LARGEST_UNIT])
        return found


def pipeline_bound_s(average: Lagrangian, limit_bytes: int, deadline: Deadline) -> float:
    """Tightens the `average` stage's bound: late stages can't lend spare memory to early ones.

    Each group of neighbouring stages is bounded as if all stages were its own. A stage that takes
    x times an even share of the model needs at least `x * (bound + worth) - worth` seconds, and
    the shares must add up to the whole model.
    """
    problem, stages = average.problem, average.problem.pipeline.stages
    if average.count < stages or math.isinf(average.bound_s):
        return average.bound_s
    per_second = free_share = 0.0
    borders = sorted({round(stages * at / _STAGE_GROUPS) for at in range(_STAGE_GROUPS + 1)})
    for first, end in itertools.pairwise(borders):
        group = Lagrangian(
            problem.of_stages(range(first, end)), average.count, limit_bytes, average
        )
        bound_s, worth_s = group.converge(deadline).best_round
        if bound_s + worth_s <= 0:
            return average.bound_s
        per_second += (end - first) / (bound_s + worth_s)
        free_share += (end - first) * worth_s / (bound_s + worth_s)
    return max(average.bound_s, (stages - free_share) / per_second)
