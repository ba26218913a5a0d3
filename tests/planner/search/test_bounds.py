"""The lower bound, against plans that are found without it."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness.programs import program_of
from one_process import Net
from small_models import tokens, transformer
from torch import nn

import shardwright
from costmodel.cluster_file import load_cluster
from costmodel.memory import ALLOWANCE
from costmodel.mesh import Mesh
from planner.capture.example import capture
from planner.graph.edges import carried
from planner.options import Options
from planner.plan.program import ACCUMULATED, KEPT, RESHARD_AFTER_FORWARD
from planner.rewrites.abridging import abridge
from planner.search.branch_and_bound import branch_and_bound
from planner.search.candidates import estimate, simulate
from planner.search.coefficients import MOMENTS, PASSES
from planner.search.lagrangian import best_strategies, time_multipliers
from planner.search.primal_recovery import recover
from planner.search.spaces import BaselineSpace, FullSpace
from planner.search.workload import SearchWorkload
from planner.sharding.analysis import Assignment
from planner.sharding.paths import paths
from planner.solver import Deadline
from shardwright import ShardwrightError


def captured(model, batch, **options):
    return capture(model, batch, None, Options(**options), None).graph


def every_program(graph, mesh):
    """Every strategy of every op, at each count and level, with all weights held alike."""
    workload = SearchWorkload(abridge(graph, {}), Options(compile=True), {}, True)
    for folded in map(workload.folded, workload.counts()):
        analysis, ops = folded.analysis, folded.graph.ops
        for picks in itertools.product(*(analysis.candidates(op, mesh, {}) for op in ops)):
            assignment = Assignment(mesh, dict(zip(ops, picks, strict=True)))
            steps = paths(analysis, assignment)
            weights = [edge for edge in steps if carried(edge) in folded.graph.weights]
            policies = (KEPT, RESHARD_AFTER_FORWARD, ACCUMULATED)[
                : 2 + (folded.count > 1) if weights else 1
            ]
            for policy in policies:
                assignment.policies = dict.fromkeys(weights, policy)
                yield program_of(analysis, assignment)


def test_under_each_cap_the_bound_is_below_brute_force_and_the_plan_is_near_it():
    with torch.device("meta"):
        model = Net(lambda net, x: (x @ net.a).sum(), a=nn.Parameter(torch.empty(4096, 4096)))
        batch = torch.empty(4, 4096, 4096)
    mesh = Mesh(load_cluster("2xH100"), (2,))
    known = [(p.memory.total_bytes, p.time_s) for p in every_program(captured(model, batch), mesh)]
    sizes = sorted(size for size, _ in known)
    fastest_bytes = min(known, key=lambda pair: pair[::-1])[0]
    for cap in np.linspace(sizes[0], fastest_bytes, 5).astype(int).tolist():
        best_s = min(time_s for size, time_s in known if size <= cap)
        summary = shardwright.plan(model, batch, cluster="2xH100", memory=cap).summary()
        assert summary["peak_memory_bytes"] <= cap
        assert 0.9 * best_s <= summary["lower_bound_s"] <= best_s * (1 + 1e-9)
        assert summary["step_time_s"] <= 1.02 * best_s
    as_brute_force = {"cluster": "2xH100", "recompute": "none", "offload": False}
    with pytest.raises(ShardwrightError, match="no plan fits"):
        shardwright.plan(model, batch, memory=sizes[0] - 1, **as_brute_force)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_additive_estimate_is_below_the_simulator_and_near_it(kind):
    with torch.device("meta"):
        model = transformer(kind, hidden_size=1024, intermediate_size=2048, num_hidden_layers=5)
    graph, cluster = captured(model, tokens(16, 512), precision="bf16"), load_cluster("2x2xH100")
    generator = random.Random(0)
    for count, recompute in (1, "none"), (1, "full"), (2, "none"), (4, "full"):
        options = Options(micro_batches=count, recompute=recompute)
        space = FullSpace(SearchWorkload(abridge(graph, {}), options, {}, True), cluster)
        problem = space.problem(Mesh(cluster, (2, 2)), count)
        for _ in range(3):
            multipliers = time_multipliers(problem)
            multipliers[MOMENTS] = [10 ** generator.uniform(-13, -9) for _ in MOMENTS]
            multipliers[PASSES] = [generator.choice([0, 0, 0.5, 0.9]) for _ in PASSES]
            column, _ = best_strategies(problem, count, 0, multipliers, Deadline())
            for limit_bytes in 0, 2**40:  # its leanest memory options, and its fastest
                program = simulate(
                    estimate(problem, column.choices, multipliers, limit_bytes)
                ).program
                size = program.memory.total_bytes / (1 + ALLOWANCE)
                worth = program.time_s + multipliers[MOMENTS].sum() * size
                assert column.totals @ multipliers <= worth
        # With unlimited memory, the estimate of these strategies' time leaves little out.
        totals = problem.totals(column.choices, count, 0).summed(time_multipliers(problem))
        estimate_s = totals @ time_multipliers(problem) + totals[PASSES].clip(0).sum()
        assert 0.85 * program.time_s < estimate_s <= program.time_s


def test_a_count_priced_from_one_micro_batch_is_just_below_its_own_graphs_price():
    # It leaves out what grows with the count, such as latencies, which is slight at these sizes.
    with torch.device("meta"):
        model = Net(
            lambda net, x, y: F.cross_entropy(net.b(F.gelu(net.a(x))).flatten(0, 1), y.flatten()),
            a=nn.Linear(4096, 16384),
            b=nn.Linear(16384, 4096),
        )
        batch = torch.empty(8, 8192, 4096), torch.empty(8, 8192, dtype=torch.long)
    cluster = load_cluster("2x2xH100")
    workload = SearchWorkload(abridge(captured(model, batch), {}), Options(), {}, True)
    space, mesh = FullSpace(workload, cluster), Mesh(cluster, (2, 2))
    for count, s_per_byte in itertools.product((2, 4, 8), (0, 1e-11, 1e-9)):
        multipliers = time_multipliers(space.problem(mesh, 1))
        multipliers[MOMENTS] = s_per_byte
        relaxed, exact = (
            best_strategies(space.problem(mesh, priced), count, 0, multipliers, Deadline())[1]
            for priced in (1, count)
        )
        assert (0.9 if s_per_byte else 0.97) * exact < relaxed <= exact


@pytest.mark.parametrize(("stages", "count"), [(1, 1), (1, 4), (2, 2), (2, 8), (4, 4)])
def test_a_floor_is_below_every_plan_and_sees_recompute_and_a_long_head(stages, count, long_headed):
    cluster, limit_bytes = load_cluster("4xH100"), 12 * 2**30
    options = Options(stages=stages, micro_batches=count, memory=limit_bytes, compile=False)
    workload = SearchWorkload(abridge(long_headed, {}), options, {}, True)
    space = BaselineSpace(workload, cluster, ("fsdp",), None, (stages,))
    (mesh,), even_s = next(space.tiers()), workload.serial(cluster).time_s / 4
    for pipeline in space.pipelines(mesh):
        problem = space.problem(mesh, count).under(pipeline)
        for limit in limit_bytes, 2**40:
            plan = simulate(recover(problem, None, 0.0, limit, Deadline())[0])
            floor_s = workload.floors.step_s(pipeline, count, limit)
            assert floor_s <= plan.program.time_s or not plan.fits
    if stages == 4:  # the head is over half of the model, and one stage runs it for all
        assert floor_s > 2 * even_s
    if count == 1:
        assert workload.floors.step_s(pipeline, count, 2**28) > 1.05 * floor_s


def test_a_count_that_must_recompute_hides_no_higher_one_that_need_not():
    with torch.device("meta"):
        layers = (nn.Linear(8192, 8192, bias=False) for _ in range(12))
        blocks = (nn.Sequential(a, nn.GELU(), b) for a, b in zip(layers, layers, strict=True))
        stack = nn.Sequential(nn.Linear(8, 8192), *blocks)
        model = Net(lambda net, x: net.stack(x).square().mean(), stack=stack)
        graph = captured(model, torch.empty(256, 4096, 8), precision="bf16")

    def explored(*seeds, **options):
        workload = SearchWorkload(abridge(graph, {}), Options(**options), {}, True)
        space = BaselineSpace(workload, load_cluster("2xH100"), ("fsdp",))
        return branch_and_bound(space, 24 * 2**30, Deadline(), seeds)

    fast, slow = (explored(micro_batches=32, recompute=x).best for x in ("none", "selective"))
    found = explored(slow)
    assert found.bound_s <= found.best.time_s <= fast.time_s < 0.995 * slow.time_s


@pytest.fixture(scope="module")
def long_headed():
    with torch.device("meta"):
        model = transformer("llama", hidden_size=2048, num_hidden_layers=4, vocab_size=65536)
    return captured(model, tokens(16, 2048))


def test_a_weight_that_two_collectives_gather_is_not_taken_to_overlap_in_both():
    with torch.device("meta"):
        model = transformer("llama", hidden_size=4096, intermediate_size=8192, num_hidden_layers=4)
    graph, cluster = captured(model, tokens(32, 4096), precision="bf16"), load_cluster("4x8xH100")
    workload = SearchWorkload(abridge(graph, {}), Options(recompute="none"), {}, True)
    problem = FullSpace(workload, cluster).problem(Mesh(cluster, (2, 16)), 1)
    multipliers = time_multipliers(problem)
    multipliers[MOMENTS] = 1e-11  # at which it shards the weights over both axes
    column, _ = best_strategies(problem, 1, 0, multipliers, Deadline())
    totals = problem.totals(column.choices, 1, 0).summed(time_multipliers(problem))
    estimate_s = totals @ time_multipliers(problem) + totals[PASSES].clip(0).sum()
    program = simulate(estimate(problem, column.choices, multipliers, 2**40)).program
    assert 0.98 * program.time_s < estimate_s <= program.time_s
