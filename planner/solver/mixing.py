"""The cheapest mix of some known answers that keeps within limits, and those limits' prices."""

from typing import NamedTuple

import numpy as np


class Mix(NamedTuple):
    cost: float
    shares: np.ndarray  # of each answer
    prices: np.ndarray  # of each limit


def cheapest_mix(costs: np.ndarray, excesses: np.ndarray, fines: np.ndarray) -> Mix:
    """`excesses` has a row for each answer and a column for each limit, with values near 1.

    A limit may be broken for its fine a unit, so no price is above that.
    """
    from ortools.linear_solver import pywraplp

    program = pywraplp.Solver.CreateSolver("GLOP")
    objective, whole = program.Objective(), program.Constraint(1, 1)
    limits = [program.Constraint(-program.infinity(), 0) for _ in fines]
    shares = [program.NumVar(0, program.infinity(), "") for _ in costs]
    for share, cost, row in zip(shares, costs.tolist(), excesses.tolist(), strict=True):
        objective.SetCoefficient(share, cost)
        whole.SetCoefficient(share, 1)
        for limit, excess in zip(limits, row, strict=True):
            limit.SetCoefficient(share, excess if abs(excess) > 1e-9 else 0.0)
    for limit, fine in zip(limits, fines.tolist(), strict=True):
        breach = program.NumVar(0, program.infinity(), "")
        objective.SetCoefficient(breach, fine)
        limit.SetCoefficient(breach, -1)
    if program.Solve() != program.OPTIMAL:  # it lost its precision: take the best answer alone
        fined = costs + np.maximum(excesses, 0) @ fines
        best = int(fined.argmin())
        return Mix(fined[best], np.eye(len(costs))[best], fines * (excesses[best] > 0))
    return Mix(
        objective.Value(),
        np.array([share.solution_value() for share in shares]),
        np.clip([-limit.dual_value() for limit in limits], 0, fines),
    )
