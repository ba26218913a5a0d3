"""Memory limits, micro-batches, and the memory options that the knapsack picks."""

import functools
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from harness.programs import program_of
from one_process import Net
from small_models import classifier, rows, tokens, transformer
from torch import nn

import shardwright
from costmodel.mesh import Mesh
from planner.capture.example import capture
from planner.options import FULL, SELECTIVE, Options
from planner.search.checkpointing import levels, recomputed_ops
from planner.search.memory import knapsack
from planner.sharding.analysis import GraphAnalysis
from planner.step.adapt import as_stored
from shardwright import ShardwrightError


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1)


INTERACTIONS = {
    "batch_norm": lambda net, h: net.norm(h),
    "matmul": lambda net, h: h @ h.T @ h,
    "sub": lambda net, h: h - h.mean(0),
    "softmax": lambda net, h: h.softmax(0),
    "roll": lambda net, h: h.roll(1, 0),
    "Clamped": lambda net, h: h @ Clamped.apply(net.a.weight @ net.a.weight.T),
}


@pytest.mark.parametrize("op", INTERACTIONS)
@pytest.mark.filterwarnings("ignore:No gradient")
def test_rows_that_interact_are_never_split_into_micro_batches(op):
    model = classifier(INTERACTIONS[op], norm=nn.BatchNorm1d(32))
    with pytest.raises(ShardwrightError, match=f"micro-batches: {op} .*test_memory.py"):
        shardwright.plan(model, rows(), cluster="2xH100", micro_batches=2)
    for seed in range(2):
        plan = shardwright.plan(model, rows(), cluster="2xH100", mode="random", seed=seed)
        assert plan.summary()["micro_batches"] == 1


def test_a_loss_that_is_no_sum_over_rows_is_not_split_either():
    model = Net(lambda net, x, y: F.cross_entropy(net.a(x), y).sqrt(), a=nn.Linear(16, 12)).double()
    with pytest.raises(ShardwrightError, match="micro-batches: sqrt"):
        shardwright.plan(model, rows(), cluster="2xH100", micro_batches=2)


def test_shrinking_caps_give_slower_plans_that_fit_and_recompute_only_some_blocks():
    with torch.device("meta"):
        model = transformer("gpt2", hidden_size=512, num_hidden_layers=6)
    batch, options = tokens(8, 1024), {"cluster": "2xH100", "mode": "data", "micro_batches": 1}
    options |= {"offload": False, "compile": False}
    plans = [shardwright.plan(model, batch, **options)]
    for share in (0.9, 0.4):
        cap = int(share * plans[0].summary()["peak_memory_bytes"])
        plans.append(shardwright.plan(model, batch, memory=cap, **options))
        assert 0.75 * cap < plans[-1].summary()["peak_memory_bytes"] <= cap
    times_s = [plan.summary()["step_time_s"] for plan in plans]
    assert times_s == sorted(set(times_s))
    assert re.search(r"selective activation checkpointing in [1-5] of 6 blocks", str(plans[1]))
    assert re.search(r"checkpointing in [1-6] of 6 blocks", str(plans[2]))
    assert any(op.recompute_s and op.is_major for op in plans[2].program.ops)


def test_a_pipeline_fits_by_savings_that_the_additive_model_misses():
    def forward(net, ids):
        x = net.embed(ids)
        for block in net.blocks:
            x = x + block(x)
        return F.cross_entropy(net.head(x).flatten(0, 1), ids.flatten())

    def block():
        return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))

    with torch.device("meta"):
        blocks = nn.ModuleList([block(), block()])
        head = nn.Linear(128, 1024, bias=False)
        model = Net(forward, embed=nn.Embedding(1024, 128), blocks=blocks, head=head)
    options = {"cluster": "2xH100", "stages": 2, "micro_batches": 2, "time_limit": 1e-9}
    plan = shardwright.plan(model, torch.zeros(6, 256).long(), memory=15_900_000, **options)
    assert plan.summary()["peak_memory_bytes"] <= 15_900_000


def test_cp_sat_picks_the_checkpointing_that_brute_force_does(monkeypatch):
    with torch.device("meta"):
        model = transformer("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=5)
    batch, options = tokens(8, 1024), {"cluster": "2xH100", "mode": "data", "micro_batches": 1}
    options["time_limit"] = 1e-9  # which leaves out the baselines
    options |= {"offload": False, "compile": False}  # as in brute force
    answers, solve = [], knapsack.solve_knapsack
    monkeypatch.setattr(
        knapsack, "solve_knapsack", lambda *x: answers.append(solve(*x)) or answers[-1]
    )
    free = shardwright.plan(model, batch, **options)
    assert not answers

    graph = capture(model, batch, None, Options(), None).graph
    analysis = GraphAnalysis(graph, "adamw", True)
    assignment = as_stored(graph, free.program, Mesh(free.cluster, (2,)))
    every = [recomputed_ops(graph, x)[:5] for x in levels(graph, dict.fromkeys(graph.ops, 1))[::-1]]
    every[-1], known = [frozenset()] * 5, []
    assert len(every) > 3
    for chosen in itertools.combinations_with_replacement(every, 5):
        assignment.recomputed = set().union(*(level[at] for at, level in enumerate(chosen)))
        program = program_of(analysis, assignment)
        known.append((program.memory.total_bytes, program.time_s))

    for share in 0.8, 0.45:
        cap = int(share * free.program.memory.total_bytes)
        program = shardwright.plan(model, batch, memory=cap, **options).program
        assert program.memory.total_bytes <= cap
        assert program.time_s <= 1.003 * min(time_s for size, time_s in known if size <= cap)
        dropped = {op.name for op in program.ops if op.recomputed}
        taken = [
            next(n for n, level in enumerate(every) if {op.name for op in level[at]} <= dropped)
            for at in range(5)
        ]
        assert taken == sorted(taken)
        assert any(tuple(map(taken.count, range(len(every)))) in counts for counts in answers)
        answers.clear()


def test_long_sequences_keep_attention_and_recompute_the_matmuls_around_it():
    with torch.device("meta"):
        model = transformer("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
    batch, options = tokens(2, 8192), {"cluster": "2xH100", "mode": "data", "time_limit": 1e-9}
    options |= {"precision": "bf16", "micro_batches": 1}
    full, selective = (
        shardwright.plan(model, batch, recompute=level, **options).program
        for level in (FULL, SELECTIVE)
    )
    assert not any(op.recomputed and op.is_major for op in selective.ops)
    cap = (3 * full.memory.total_bytes + selective.memory.total_bytes) // 4
    plan = shardwright.plan(model, batch, memory=cap, **options)
    assert plan.program.memory.total_bytes <= cap
    again = {op.kind for op in plan.program.ops if op.recompute_s and op.is_major}
    assert again == {"linear"}
    assert plan.program.time_s < 0.5 * full.time_s + 0.5 * selective.time_s
    assert "(keeping attention)" in str(plan)


def table_net(count):
    with torch.device("meta"):
        model = Net(
            lambda net, ids: net.head(net.table(ids)).square().mean(),
            table=nn.Embedding(count, 128, sparse=True),
            head=nn.Linear(128, 8),
        )
        return model, torch.empty(4096, 8, dtype=torch.long)


def test_a_table_too_large_for_the_gpus_fits_on_the_host_with_its_copies_priced():
    model, ids = table_net(10**9)
    options = {"cluster": "2xH100", "optimizer": "sgd"}
    with pytest.raises(ShardwrightError, match="no plan fits"):
        shardwright.plan(model, ids, micro_batches=1, **options)
    program = shardwright.plan(model, ids, pins={"table": {"device": "cpu"}}, **options).program
    assert program.memory.total_bytes < 2**27
    assert program.host_bytes >= 4 * 128 * 10**9 // 2
    rows_bytes = 4 * 128 * ids.numel() // 2
    assert program.by_name["table:embedding#1"].transfer_s > 2 * rows_bytes / 32e9


def test_a_weight_on_the_host_that_a_device_op_shares_is_refused():
    model = classifier(lambda net, h: h + F.linear(h[:, :16], net.a.weight))
    with pytest.raises(ShardwrightError, match=r"pin 'a' keeps a:weight on the host, and linear"):
        shardwright.plan(model, rows(), cluster="2xH100", pins={"a": {"device": "cpu"}})


def test_when_nothing_fits_the_memory_and_the_cluster_that_are_named_do():
    with torch.device("meta"):
        model = Net(lambda net, x: net.a(x).square().mean(), a=nn.Linear(6000, 6000, bias=False))
        batch = torch.empty(1, 6000)
    plan = functools.partial(shardwright.plan, model, batch, offload=False)
    with pytest.raises(ShardwrightError, match="parameters .* optimizer state") as caught:
        plan(cluster="2xH100", memory="150MiB")
    needed, cluster = re.search(r"(?s)need (\d+) MiB.*Use (\d)xH100", str(caught.value)).groups()
    plan(cluster="2xH100", memory=f"{int(needed) + 1}MiB")
    plan(cluster=f"{cluster}xH100", memory="150MiB")
    for options in (
        {"cluster": "2xH100", "memory": f"{int(needed) - 1}MiB"},
        {"cluster": f"{int(cluster) - 1}xH100", "memory": "150MiB"},
    ):
        with pytest.raises(ShardwrightError, match="no plan fits"):
            plan(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batches": 3}, "8 rows don't divide into 3 micro-batches"),
        ({"micro_batches": 8, "mode": "data"}, "8 rows in 8 micro-batches don't divide"),
        ({"micro_batches": 0}, "above 0"),
        ({"recompute": "some"}, "Use none, selective or full"),
        ({"precision": "fp4"}, "Use bf16, fp32 or fp8"),
        ({"precision": "bf16"}, r"'a.weight' is float64.*model.float\(\)"),
    ],
)
def test_a_bad_option_is_refused_with_the_fix(options, message):
    with pytest.raises(ShardwrightError, match=message):
        shardwright.plan(classifier(), rows(), cluster="2xH100", **options)


def test_a_model_that_pairs_its_rows_gets_the_counts_of_micro_batches_that_it_allows():
    def forward(net, x):
        chosen, rejected = net.a(x).sum(1).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    model, batch = Net(forward, a=nn.Linear(4, 4096)), torch.randn(64, 4)
    plan = shardwright.plan(model, batch, cluster="2xH100", memory=400_000)
    assert 1 < plan.summary()["micro_batches"] < 64


def test_overlap_is_given_up_where_only_that_makes_a_plan_fit():
    with torch.device("meta"):
        layers = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))
        model, batch = Net(lambda net, x: net.a(x).sum(), a=layers), torch.empty(8, 4096)
    options = {"cluster": "8xH100", "mode": "fsdp", "optimizer": "sgd"}
    with pytest.raises(ShardwrightError) as caught:
        shardwright.plan(model, batch, memory="1MiB", **options)
    needed = int(re.search(r"need (\d+) MiB", str(caught.value))[1]) + 1
    tight, roomy = (
        shardwright.plan(model, batch, memory=f"{size}MiB", **options).program
        for size in (needed, 2 * needed)
    )
    assert tight.stages[0].hidden_s == 0 < roomy.stages[0].hidden_s
