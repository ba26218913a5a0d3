"""A problem as an integer linear program, solved by OR-Tools' CP-SAT.

CP-SAT computes in exact integers, so a byte still counts beside a terabyte, and it can be
limited by work done, which keeps the answer deterministic.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from planner.solver.deadline import Deadline
from planner.solver.problem import Choices, Problem

if TYPE_CHECKING:
    from ortools.sat.python.cp_model import CpModel, CpSolver, IntVar

# Coefficients stay under 2**COEFFICIENT_BITS, and their sum under 2**SUM_BITS, inside an int64.
COEFFICIENT_BITS = 44
SUM_BITS = 60
POLL_S = 0.02


class Answer(NamedTuple):
    """The best choices found, if any, and a lower bound on the cost of those within the limit."""

    choices: Choices | None
    bound: float


def size(problem: Problem) -> int:
    """The number of variables: one per allowed choice, and one per allowed pair of an edge."""
    return sum(int(np.count_nonzero(table < math.inf)) for table in _cost_tables(problem))


def solve(problem: Problem, *, ceiling: float, work: float, deadline: Deadline) -> Answer:
    """Look for the cheapest choices within the limit, among those that cost under `ceiling`.

    `work` is in CP-SAT's deterministic seconds. Costs and usages are rounded down, so the bound
    is true, and the caller has to check that the choices fit.
    """
    tables = _cost_tables(problem)
    floor = math.fsum(table.min() for table in tables)
    if floor >= ceiling:
        return Answer(None, ceiling)
    allowed = [table - table.min() < ceiling - floor for table in tables]
    costs, _ = _excesses(tables, allowed)
    usages, least_usage = _excesses([*problem.usages, *(e.usages for e in problem.edges)], allowed)
    slack = problem.limit - least_usage
    if slack < 0:
        return Answer(None, ceiling)

    # Imported here because it is slow, and most problems never get this far.
    from ortools.sat.python import cp_model

    model = cp_model.CpModel()
    variables = [model.new_bool_var("") for _ in costs]
    numbers = _number_entries(allowed)
    _add_structure(model, problem, variables, numbers)
    cost_scale = _scale(costs)
    model.minimize(cp_model.LinearExpr.weighted_sum(variables, _integers(costs, cost_scale)))
    if slack < usages.sum():
        scale = _scale(usages)
        usage = cp_model.LinearExpr.weighted_sum(variables, _integers(usages, scale))
        model.add(usage <= math.floor(slack * scale))

    solver = cp_model.CpSolver()
    _configure(solver, work)
    status = _run(solver, model, deadline)
    if status == cp_model.INFEASIBLE:
        return Answer(None, ceiling)
    assert status != cp_model.MODEL_INVALID, model.validate()
    if status == cp_model.UNKNOWN:
        return Answer(None, floor)
    # The extra entry is what a forbidden choice's number, -1, reads.
    values = np.array([*solver.response_proto.solution, 0])
    choices = tuple(int(values[own].argmax()) for own in numbers[: len(problem.costs)])
    return Answer(choices, min(ceiling, floor + solver.best_objective_bound / cost_scale))


def _cost_tables(problem: Problem) -> list[np.ndarray]:
    return [*problem.costs, *(edge.costs for edge in problem.edges)]


def _excesses(
    tables: Sequence[np.ndarray | None], allowed: list[np.ndarray]
) -> tuple[np.ndarray, float]:
    """Each allowed entry less the least of its table, and the sum of those least entries."""
    entries = [
        np.zeros(mask.sum()) if table is None else table[mask]
        for table, mask in zip(tables, allowed, strict=True)
    ]
    excesses = np.concatenate([each - each.min() for each in entries])
    return excesses, math.fsum(each.min() for each in entries)


def _number_entries(allowed: list[np.ndarray]) -> list[np.ndarray]:
    """Each entry's variable number, or -1 where it has none."""
    numbers, count = [], 0
    for mask in allowed:
        numbers.append(np.where(mask, count + mask.cumsum().reshape(mask.shape) - 1, -1))
        count += int(mask.sum())
    return numbers


def _add_structure(
    model: "CpModel", problem: Problem, variables: "list[IntVar]", numbers: list[np.ndarray]
) -> None:
    """Each node takes one choice, and each edge takes the pair that agrees with its nodes."""
    nodes = [own.tolist() for own in numbers[: len(problem.costs)]]
    for own in nodes:
        model.add_exactly_one([variables[number] for number in own if number >= 0])
    for edge, pairs in zip(problem.edges, numbers[len(nodes) :], strict=True):
        for node, rows in ((edge.first, pairs), (edge.second, pairs.T)):
            for choice, row in zip(nodes[node], rows.tolist(), strict=True):
                not_chosen = ~variables[choice] if choice >= 0 else True
                model.add_exactly_one([not_chosen, *(variables[pair] for pair in row if pair >= 0)])


def _scale(values: np.ndarray) -> float:
    """A power of two, so that scaling rounds nothing and whole bytes stay whole."""
    largest_bits, sum_bits = math.frexp(values.max())[1], math.frexp(values.sum())[1]
    return math.ldexp(1.0, min(COEFFICIENT_BITS - largest_bits, SUM_BITS - sum_bits))


def _integers(values: np.ndarray, scale: float) -> list[int]:
    return [int(value) for value in (values * scale).tolist()]


def _run(solver: "CpSolver", model: "CpModel", deadline: Deadline) -> Any:
    """Solve on another thread: Python runs signal handlers only while this one is free."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(solver.solve, model)
        try:
            while not deadline.expired() and not running.done():
                wait([running], POLL_S)
        finally:
            # A request to stop is lost if it comes before the search has begun.
            while not running.done():
                solver.stop_search()
                wait([running], POLL_S)
    return running.result()


def _configure(solver: "CpSolver", work: float) -> None:
    parameters = solver.parameters
    parameters.num_workers = 1
    parameters.catch_sigint_signal = False
    parameters.max_deterministic_time = work
    # The linear relaxation is nearly tight, so it gets every row at once. Preprocessing and
    # cutting planes then cost more time than they save.
    parameters.linearization_level = 2
    parameters.add_lp_constraints_lazily = False
    parameters.cp_model_presolve = False
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.cut_level = 0
