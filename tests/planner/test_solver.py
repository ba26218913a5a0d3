"""The solver against brute force, on seeded random problems."""

import itertools
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from planner.solver import Deadline, Edge, Problem, buckets, dual, ilp, memory, minimise, solve

KINDS = {
    "chain": {"dense": False},
    "dense": {},
    "forbidden entries": {"forbidden": 0.15},
    "edge usages": {"edge_usages": True, "forbidden": 0.05},
    "repeated and self edges": {"dense": False, "extra_edges": 6, "edge_usages": True},
    "ties": {"values": "ties", "edge_usages": True},
    "wide scales": {"values": "wide", "edge_usages": True},
    "fractional usages": {"values": "fractional", "edge_usages": True},
}


def random_problem(
    seed, *, dense=True, forbidden=0.0, edge_usages=False, extra_edges=0, values="plain"
):
    """A problem with no limit. Its arrays are read-only, so a write to one fails the test."""
    rng = np.random.default_rng(seed)
    counts = rng.choice([1, 2, 3, 4], size=rng.integers(5, 7), p=[0.1, 0.2, 0.3, 0.4])
    draw_cost, draw_usage = {
        "plain": (rng.random, lambda shape: rng.integers(0, 1000, shape)),
        "ties": (
            lambda shape: rng.integers(0, 3, shape) / 10,
            lambda shape: rng.integers(0, 4, shape),
        ),
        "wide": (
            lambda shape: 10 ** rng.uniform(-7, 1, shape),
            lambda shape: np.round(10 ** rng.uniform(0, 12, shape)),
        ),
        "fractional": (rng.random, lambda shape: rng.random(shape) * 1e9),
    }[values]

    def frozen(array):
        array = array.astype(float)
        array.flags.writeable = False
        return array

    def costs(*shape):
        return frozen(np.where(rng.random(shape) < forbidden, np.inf, draw_cost(shape)))

    def edge(first, second):
        shape = (counts[first], counts[second])
        has_usages = edge_usages and rng.random() < 0.4
        usages = frozen(draw_usage(shape) * rng.choice([-1, 1], shape)) if has_usages else None
        return Edge(first, second, costs(*shape), usages)

    nodes = range(len(counts))
    pairs = list(itertools.combinations(nodes, 2) if dense else itertools.pairwise(nodes))
    pairs += rng.integers(len(counts), size=(extra_edges, 2)).tolist()
    return Problem(
        [costs(count) for count in counts],
        [frozen(draw_usage(count)) for count in counts],
        [edge(*pair) for pair in pairs],
        math.inf,
    )


def brute_force(problem):
    """The cost and the usage of every allowed assignment."""
    grid = np.indices([len(costs) for costs in problem.costs]).reshape(len(problem.costs), -1)
    costs = [each[choices] for each, choices in zip(problem.costs, grid, strict=True)]
    usages = [each[choices] for each, choices in zip(problem.usages, grid, strict=True)]
    for edge in problem.edges:
        costs.append(edge.costs[grid[edge.first], grid[edge.second]])
        if edge.usages is not None:
            usages.append(edge.usages[grid[edge.first], grid[edge.second]])
    cost = np.sum(costs, axis=0)
    usage = np.array([math.fsum(terms) for terms in np.transpose(usages).tolist()])
    return cost[cost < np.inf], usage[cost < np.inf]


def binding_problems(kind, seeds):
    """Problems whose cheapest assignment doesn't fit, each with the least cost that does."""
    for seed in seeds:
        problem = random_problem(seed, **KINDS[kind])
        cost, usage = brute_force(problem)
        if len(cost) == 0:
            continue
        limits = np.unique(usage[usage < usage[cost <= cost.min() * (1 + 1e-9)].min()])
        if len(limits):
            # Exactly some assignment's usage, or a byte short of it: where rounding would show.
            limit = max(limits[0], np.random.default_rng(seed).choice(limits) - seed % 2)
            yield replace(problem, limit=float(limit)), cost[usage <= limit].min()


def assert_honest(problem, solution, optimum):
    assert solution.cost == problem.cost(solution.choices) < math.inf
    assert solution.usage == problem.usage(solution.choices)
    assert solution.fits == (solution.usage <= problem.limit)
    assert solution.lower_bound <= optimum * (1 + 1e-11)


def assert_optimal(problem, solution, optimum):
    assert_honest(problem, solution, optimum)
    assert solution.fits
    assert solution.cost == pytest.approx(optimum, rel=1e-9)
    assert solution.lower_bound == pytest.approx(optimum, rel=1e-9)


@pytest.fixture
def ilp_calls(monkeypatch):
    """The problems that reach the ILP."""
    calls, real_solve = [], ilp.solve

    def recording_solve(problem, **options):
        calls.append(problem)
        return real_solve(problem, **options)

    monkeypatch.setattr(ilp, "solve", recording_solve)
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_equals_brute_force_under_a_binding_limit(kind, ilp_calls):
    for problem, optimum in itertools.islice(binding_problems(kind, itertools.count()), 30):
        assert_optimal(problem, solve(problem), optimum)
    assert any(call.limit < math.inf for call in ilp_calls)


def test_dense_graphs_with_no_limit_need_the_ilp_and_equal_brute_force(monkeypatch, ilp_calls):
    monkeypatch.setattr(buckets, "WIDE_WORK", 0)
    buckets._schedule.cache_clear()
    for seed in range(30):
        problem = random_problem(seed)
        assert_optimal(problem, solve(problem), brute_force(problem)[0].min())
    assert ilp_calls


def test_elimination_alone_solves_chains_diamonds_and_cycles(monkeypatch, ilp_calls):
    left = []
    monkeypatch.setattr(dual, "_pass_messages", lambda graph, *_: left.extend(graph.costs))
    series_parallel = {(0, 1), (1, 2), (0, 2), (2, 3), (3, 4), (2, 4), (0, 4), (4, 5), (5, 6)}
    for seed in range(30):
        problem = random_problem(seed)
        edges = [edge for edge in problem.edges if (edge.first, edge.second) in series_parallel]
        problem = replace(problem, edges=edges)
        assert_optimal(problem, solve(problem), brute_force(problem)[0].min())
    assert not left and not ilp_calls


def test_a_long_chain_of_wide_nodes_equals_a_shortest_path():
    rng = np.random.default_rng(0)
    counts = [350, 120, 350, *rng.integers(3, 60, 200), 350]
    costs = [rng.random(count) for count in counts]
    tables = [rng.random(shape) for shape in itertools.pairwise(counts)]
    distances = costs[0]
    for table, own in zip(tables, costs[1:], strict=True):
        distances = (distances[:, None] + table).min(axis=0) + own
    edges = [Edge(node, node + 1, table) for node, table in enumerate(tables)]
    problem = Problem(costs, costs, edges, math.inf)
    assert_optimal(problem, solve(problem), distances.min())


@pytest.mark.parametrize("kind", KINDS)
def test_when_nothing_fits_the_answer_is_the_cheapest_of_least_usage(kind):
    for seed in range(8):
        problem = random_problem(seed, **KINDS[kind])
        cost, usage = brute_force(problem)
        if len(cost):
            solution = solve(replace(problem, limit=usage.min() - 1))
            assert (solution.fits, solution.lower_bound) == (False, math.inf)
            assert solution.usage == usage.min()
            assert solution.cost == pytest.approx(cost[usage == usage.min()].min(), rel=1e-9)


@pytest.mark.parametrize("options", [{}, {"cutoff": 0.0}, {"deadline": Deadline(0)}])
def test_there_is_no_answer_only_if_everything_is_forbidden(options):
    outcomes = set()
    for seed in range(30):
        problem = replace(random_problem(seed, forbidden=0.25), limit=2500)
        forbidden = len(brute_force(problem)[0]) == 0
        assert (solve(problem, **options) is None) == forbidden
        outcomes.add(forbidden)
    assert outcomes == {True, False}


def test_a_restricted_ilp_fits_and_keeps_the_bound_true(monkeypatch, ilp_calls):
    monkeypatch.setattr(memory, "SMALL_VARIABLES", 0)
    monkeypatch.setattr(minimise, "MOST_ILP_PAIRS", 25)
    unproven = 0
    for kind in KINDS:
        for problem, optimum in binding_problems(kind, range(100, 105)):
            solution = solve(problem)
            assert_honest(problem, solution, optimum)
            assert solution.fits
            unproven += solution.lower_bound < 0.999 * optimum
    assert unproven and any(call.limit < math.inf for call in ilp_calls)


def test_a_wide_gap_brings_in_choices_that_no_price_makes_the_best(monkeypatch):
    monkeypatch.setattr(memory, "SMALL_VARIABLES", 0)
    # The middle choice lies above the line between the other two, and is the best that fits.
    costs, usages = np.array([np.inf, 0.0, 7.0, 10.0]), np.array([0.0, 10.0, 5.0, 0.0])
    solution = solve(Problem([costs, costs], [usages, usages], [], limit=15))
    assert solution.cost == 7 and solution.lower_bound == pytest.approx(5)


@pytest.mark.parametrize("most_pairs", [0, 20, 50])
def test_a_capped_ilp_keeps_the_bound_true(monkeypatch, most_pairs):
    monkeypatch.setattr(minimise, "MOST_ILP_PAIRS", most_pairs)
    for seed in range(20):
        problem = random_problem(seed)
        assert_honest(problem, solve(problem), brute_force(problem)[0].min())


def test_a_cutoff_stops_the_search_only_once_the_bound_reaches_it():
    stopped_early = 0
    for problem, optimum in binding_problems("edge usages", range(10)):
        assert_optimal(problem, solve(problem, cutoff=1.01 * optimum), optimum)
        solution = solve(problem, cutoff=0.9 * optimum)
        assert_honest(problem, solution, optimum)
        assert solution.lower_bound >= 0.9 * optimum * (1 - 1e-11)
        stopped_early += not solution.fits
    assert stopped_early


@pytest.mark.parametrize("kind", ["forbidden entries", "edge usages"])
def test_a_deadline_in_the_past_still_finds_what_fits(kind):
    for problem, optimum in binding_problems(kind, range(10)):
        tightest = brute_force(problem)[1].min()
        solution = solve(problem, deadline=Deadline(0))
        assert_honest(problem, solution, optimum)
        assert solution.fits
        assert solve(replace(problem, limit=tightest), deadline=Deadline(0)).fits


def test_a_limit_missed_by_rounding_alone_is_missed():
    costs = [np.array([0.0, 5.0, 1.0]), np.array([0.0, 5.0])]
    usages = [np.array([0.1, 0.0, 0.05]), np.array([0.2, 0.0])]
    assert solve(Problem(costs, usages, [], limit=0.3)).choices == (2, 0)
    assert solve(Problem(costs, usages, [], limit=0.1 + 0.2)).choices == (0, 0)


def test_a_problem_with_no_nodes_costs_nothing():
    solution = solve(Problem([], [], [], limit=0))
    assert (solution.choices, solution.cost, solution.fits) == ((), 0, True)


def test_ties_are_broken_the_same_way_and_nothing_is_printed(capfd, ilp_calls):
    for problem, _ in binding_problems("ties", range(8)):
        assert solve(problem) == solve(problem)
    assert ilp_calls
    assert capfd.readouterr() == ("", "")


def test_ortools_is_imported_only_for_an_ilp_and_torch_never():
    script = """
import sys
import numpy as np
from planner.solver import Problem, solve

costs = [np.array([gain, 0.0]) for gain in (7.0, 5.0, 5.0)]
usages = [np.array([0.0, weight]) for weight in (6.0, 5.0, 5.0)]
assert solve(Problem(costs, usages, [], 16)).cost == 0
assert "ortools" not in sys.modules
assert solve(Problem(costs, usages, [], 10)).cost == 7
assert "ortools" in sys.modules and "torch" not in sys.modules
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
