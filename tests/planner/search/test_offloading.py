"""When the search takes CPU offload, what that costs, and the limit of the host's memory."""

import dataclasses
import re

import pytest
import torch
from small_models import classifier, rows, tokens, transformer

import shardwright
from costmodel.cluster_file import load_cluster
from planner.search import search
from shardwright import ShardwrightError

FIXED = {"mode": "fsdp", "micro_batches": 1, "precision": "bf16", "time_limit": 1e-9}


@pytest.fixture(scope="module")
def llama():
    with torch.device("meta"):
        return transformer("llama", hidden_size=1024, intermediate_size=4096, num_hidden_layers=3)


def machine(**figures):
    cluster = load_cluster("2xH100")
    return dataclasses.replace(cluster, device=dataclasses.replace(cluster.device, **figures))


def is_offloaded(plan):
    return any(op.is_offloaded for op in plan.program.ops)


def test_a_weights_price_is_its_bytes_over_the_link_and_through_the_hosts_memory():
    model, size = torch.nn.Linear(4096, 4096, bias=False, device="meta"), 4 * 4096**2 // 2
    cluster = machine(host_link_bytes_per_s=1e9 / 0.8, host_bandwidth_bytes_per_s=4e9 / 0.6)
    given = {"cluster": cluster, "offload": True, "optimizer": "fused_adamw", **FIXED}
    plan = shardwright.plan(model, torch.ones(2, 4096), **given)
    (weight,) = (op for op in plan.program.ops if op.is_offloaded)
    assert weight.optimizer_s == pytest.approx(7 * size / 4e9, rel=0.01)
    assert weight.transfer_s == pytest.approx(1.5 * size / 1e9 + 1.5 * size / 4e9, rel=0.01)
    assert plan.program.host_bytes == 4.5 * size
    assert plan.program.memory.parts[:3] == (size // 2, 0, 0)
    assert plan.step_time_s > weight.optimizer_s + weight.transfer_s


def test_it_is_taken_when_nothing_else_fits_if_the_host_has_room(llama, tmp_path):
    state_bytes = 8 * sum(x.numel() for x in llama.parameters())
    batch, given = tokens(2, 16), {**FIXED, "memory": 0.9 * state_bytes}
    plan = shardwright.plan(llama, batch, cluster=machine(), **given)
    plan.save(tmp_path / "plan.json")
    again = shardwright.Plan.load(tmp_path / "plan.json")
    assert is_offloaded(again) and again.cluster == machine()
    assert plan.program.memory.total_bytes < 0.9 * state_bytes < plan.program.host_bytes

    with pytest.raises(ShardwrightError, match=re.escape("CPU offload (offload=True)")):
        shardwright.plan(llama, batch, cluster=machine(), offload=False, **given)
    for held_bytes in state_bytes, plan.program.host_bytes:  # of which a share is kept free
        with pytest.raises(ShardwrightError, match=r"(?s)a rank on the host.*host_memory"):
            shardwright.plan(llama, batch, cluster=machine(host_memory_bytes=held_bytes), **given)


def test_neither_the_plan_nor_a_baseline_that_fits_needs_more_than_the_host_has():
    model, batch = torch.nn.Linear(1024, 1024, bias=False), torch.ones(2**22, 1024, device="meta")
    cluster = load_cluster("2x1xH100")
    given = {"offload": True, "micro_batches": 1, "stages": 1, "precision": "bf16"}
    fast = {"host_link_bytes_per_s": 1e14, "host_bandwidth_bytes_per_s": 1e14}

    def plan(**figures):
        device = dataclasses.replace(cluster.device, **fast, **figures)
        small = dataclasses.replace(cluster, device=device)
        return shardwright.plan(model.to("meta"), batch, cluster=small, **given)

    roomy = plan()
    tight = plan(host_memory_bytes=roomy.program.host_bytes)
    assert tight.program.host_bytes == roomy.program.host_bytes // 2
    fits = {x.style: x.fits for x in tight.baselines}
    assert fits["fsdp"] and not fits["data"]


def test_cpu_ranks_never_choose_it(llama):
    state_bytes = 8 * sum(x.numel() for x in llama.parameters())
    with pytest.raises(ShardwrightError, match="no plan fits") as error:
        shardwright.plan(llama, tokens(2, 16), cluster="2xcpu", memory=0.9 * state_bytes, **FIXED)
    assert "offload" not in str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize(("host_speed", "wins"), [(1e14, True), (1e10, False)])
def test_it_wins_if_it_costs_less_than_recompute_and_else_is_not_searched(
    llama, monkeypatch, host_speed, wins
):
    cluster = machine(host_link_bytes_per_s=host_speed, host_bandwidth_bytes_per_s=host_speed)
    batch, given = tokens(16, 1024), {**FIXED, "cluster": cluster, "time_limit": None}
    free = shardwright.plan(llama, batch, **given)
    assert not is_offloaded(free)
    given["memory"] = 0.8 * free.program.memory.total_bytes
    fixed = [shardwright.plan(llama, batch, offload=x, **given).step_time_s for x in (False, True)]
    rewrites, offloaded = [], search.offloaded
    monkeypatch.setattr(search, "offloaded", lambda x: rewrites.append(x) or offloaded(x))
    plan = shardwright.plan(llama, batch, **given)
    assert plan.step_time_s == min(fixed)
    assert is_offloaded(plan) == bool(rewrites) == wins


@pytest.mark.slow
def test_some_random_plans_have_it():
    given = {"cluster": "2xH100", "mode": "random", "time_limit": 1e-9}
    plans = (shardwright.plan(classifier(), rows(), seed=seed, **given) for seed in range(12))
    assert set(map(is_offloaded, plans)) == {False, True}
