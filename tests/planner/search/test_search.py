import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness.programs import program_of
from one_process import Net
from small_models import classifier, rows, transformer
from torch import nn

import shardwright
from costmodel.cluster_file import load_cluster
from costmodel.mesh import Mesh
from planner.capture.batch import read_batch
from planner.capture.export import Purpose, Subject
from planner.capture.variants import Variants
from planner.plan import plan_file
from planner.sharding.analysis import Assignment, GraphAnalysis
from shardwright import ShardwrightError


def mlp(width, hidden, batch):
    with torch.device("meta"):
        model = Net(
            lambda net, x, y: F.mse_loss(net.down(F.gelu(net.up(x))), y),
            up=nn.Linear(width, hidden),
            down=nn.Linear(hidden, width),
        )
        return model, (torch.empty(batch, width), torch.empty(batch, width))


def gpt2(batch=8, length=512, **sizes):
    with torch.device("meta"):
        model = transformer("gpt2", **{"hidden_size": 768, "num_attention_heads": 12} | sizes)
    ids = torch.ones(batch, length, dtype=torch.long)
    return model, {"input_ids": ids, "labels": ids}


def splits(plan, *names):
    return [plan.program.by_name[name].splits for name in names]


def test_a_small_model_with_a_large_batch_is_data_parallel():
    plan = shardwright.plan(*mlp(256, 1024, 65536), cluster="8xH100")
    assert splits(plan, "up:linear#1", "down:linear#1") == [("batch",), ("batch",)]
    assert [call.kind for call in plan.program.stages[0].collectives()] == ["all_reduce"]


@pytest.mark.parametrize("cluster", ["8xH100", "4xA100", "4xcpu"])
def test_a_wide_mlp_with_a_small_batch_splits_columns_then_rows(cluster):
    plan = shardwright.plan(*mlp(1024, 16384, 8), cluster=cluster)
    assert splits(plan, "up:linear#1", "down:linear#1") == [("column",), ("row",)]


def test_a_large_table_reaches_a_small_net_by_all_to_all_unless_that_is_forbidden():
    with torch.device("meta"):
        model = Net(
            lambda net, ids: net.top(net.table(ids).flatten(1)).square().mean(),
            table=nn.Embedding(10_000_000, 128),
            top=nn.Sequential(nn.Linear(26 * 128, 256), nn.ReLU(), nn.Linear(256, 1)),
        )
        ids = torch.empty(65536, 26, dtype=torch.long)
    free, without = (
        shardwright.plan(model, ids, cluster="8xH100", alltoall=flag).summary()
        for flag in (True, False)
    )
    assert free["collectives"]["all_to_all"] > 0 == without["collectives"]["all_to_all"]
    assert free["step_time_s"] < without["step_time_s"]


def test_tensor_mode_splits_a_fused_qkv_by_head_and_an_odd_vocabulary_too():
    plan = shardwright.plan(*gpt2(vocab_size=50257), cluster="4xH100", mode="tensor")
    attention = "transformer.h.0.attn"
    qkv, heads = f"{attention}.c_attn:addmm#1", f"{attention}:scaled_dot_product_attention#1"
    assert splits(plan, qkv, heads, "lm_head:linear#1") == [("head",), ("head",), ("column",)]
    between = [op for op in plan.program.ops if op.module == attention]
    assert [call for op in between for call in op.collectives()] == []


@pytest.mark.parametrize(("cluster", "batch"), [("8xH100", 8), ("2x4xA100", 64), ("6xA100", 3)])
def test_auto_lies_between_its_bound_and_every_style_that_fits(cluster, batch):
    summary = shardwright.plan(*gpt2(batch), cluster=cluster).summary()
    styles = [style["step_time_s"] for style in summary["baselines"].values() if style["fits"]]
    assert 0.8 * summary["step_time_s"] < summary["lower_bound_s"] <= summary["step_time_s"]
    assert summary["step_time_s"] <= 1.01 * min(styles)
    assert summary["step_time_s"] in styles or 1.01 * summary["step_time_s"] < min(styles)
    assert ("tensor" in summary["baselines"]) == (cluster != "2x4xA100")  # it stays in a node
    assert summary["ops_without_rule"] == []


def test_the_search_equals_brute_force_over_whole_programs():
    with torch.device("meta"):
        model = Net(
            lambda net, x: (x @ net.a).relu().matmul(net.b).sum(),
            a=nn.Parameter(torch.empty(4096, 8192)),
            b=nn.Parameter(torch.empty(8192, 64)),
        )
        batch = read_batch(torch.empty(512, 4096))
    graph = Variants(Subject(model)).at(batch, batch.shapes, Purpose.TRAIN).graph(batch.tensors)
    analysis, mesh = GraphAnalysis(graph, "adamw", True), Mesh(load_cluster("4xH100"), (4,))
    every = itertools.product(*(analysis.candidates(op, mesh, {}) for op in graph.ops))
    programs = [
        program_of(analysis, Assignment(mesh, dict(zip(graph.ops, picks, strict=True))))
        for picks in every
    ]
    plan = shardwright.plan(model, batch.tensors, cluster="4xH100", mesh=(4,))
    assert plan.summary()["step_time_s"] == pytest.approx(min(p.time_s for p in programs))


def test_a_lower_memory_cap_gives_a_slower_plan_that_fits_and_then_an_error():
    model, batch = mlp(1024, 4096, 65536)
    free = shardwright.plan(model, batch, cluster="8xH100").summary()
    cap = int(0.9 * free["peak_memory_bytes"])
    capped = shardwright.plan(model, batch, cluster="8xH100", memory=cap).summary()
    assert capped["peak_memory_bytes"] <= cap
    assert capped["step_time_s"] > free["step_time_s"]
    with pytest.raises(
        ShardwrightError, match=r"(?s)no plan fits in 1.00 MiB.*a higher memory cap"
    ):
        shardwright.plan(model, batch, cluster="8xH100", memory="1MiB", micro_batches=1)


@pytest.mark.parametrize(("optimizer", "states"), [("sgd", 0), ("momentum", 1), ("adamw", 2)])
@pytest.mark.parametrize(("mode", "shares"), [("data", 1), ("fsdp", 4)])
def test_a_style_stores_the_weights_as_its_name_says(mode, shares, optimizer, states):
    model, batch = mlp(64, 256, 8)
    plan = shardwright.plan(model, batch, cluster="4xH100", mode=mode, optimizer=optimizer)
    memory = plan.program.stages[0].events[-1].memory
    size = 4 * sum(p.numel() for p in model.parameters()) // shares
    assert (memory.parameter_bytes, memory.gradient_bytes) == (size, size)
    assert memory.optimizer_bytes == states * size


def test_a_combined_style_has_an_axis_for_each_word():
    plan = shardwright.plan(*mlp(64, 256, 8), cluster="8xH100", mode="data+tensor", mesh=(2, 4))
    assert plan.summary()["mesh"] == [2, 4]
    assert splits(plan, "up:linear#1") == [("batch", "column")]


def test_the_same_seed_draws_the_same_random_plan():
    def digest(seed):
        plan = shardwright.plan(classifier(), rows(), cluster="8xH100", mode="random", seed=seed)
        return plan_file.digest(plan)

    assert digest(1) == digest(1) != digest(2)


def test_a_time_limit_that_has_already_passed_still_gives_a_plan_that_claims_no_more():
    model, batch = mlp(1024, 4096, 64)
    best, hasty = (
        shardwright.plan(model, batch, cluster="2x8xH100", time_limit=limit).summary()
        for limit in (None, 1e-9)
    )
    assert hasty["lower_bound_s"] <= best["step_time_s"] <= hasty["step_time_s"]


def test_a_model_too_small_to_split_is_told_to_use_fewer_devices():
    assert "Use fewer devices" in str(shardwright.plan(classifier(), rows(), cluster="8xH100"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "zero"}, "unknown mode 'zero'. Use auto"),
        ({"modes": "data"}, "Did you mean mode"),
        ({"mesh": (3, 2)}, "has 6 devices, and 4xH100 has 4"),
        ({"mesh": (4,), "mode": "data+tensor"}, "one word for each axis"),
        ({"mode": "data"}, "6 rows don't divide among 4 devices"),
        ({"optimizer": "lion"}, "adamw"),
        ({"memory": "lots"}, "memory"),
        ({"time_limit": 0}, "above 0"),
    ],
)
def test_a_bad_option_is_refused_with_the_fix(options, message):
    with pytest.raises(ShardwrightError, match=message):
        shardwright.plan(classifier(), rows(6), cluster="4xH100", **options)


def test_running_a_saved_plan_never_imports_ortools(tmp_path):
    batch = torch.ones(2, 4), torch.ones(2, 1)
    plan = shardwright.plan(nn.Linear(4, 1), batch, loss_fn=F.mse_loss, cluster="1xcpu")
    plan.save(tmp_path / "plan.json")
    script = """
import sys, torch, shardwright
batch, loss_fn = (torch.ones(2, 4), torch.ones(2, 1)), torch.nn.functional.mse_loss
parallel = shardwright.parallelize(torch.nn.Linear(4, 1), batch, loss_fn=loss_fn, plan="plan.json")
parallel.forward_backward(batch)
parallel.forward_backward((torch.ones(3, 4), torch.ones(3, 1)))
assert "ortools" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
