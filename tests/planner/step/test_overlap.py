"""What compute hides of a step's traffic, and the memory that this takes."""

import dataclasses
import functools

import pytest
import torch
from harness.programs import program_of, steps_of
from one_process import Net
from small_models import tokens
from torch import nn

import shardwright
from costmodel.cluster import every_collective
from costmodel.cluster_file import load_cluster
from costmodel.mesh import Mesh
from planner.capture.batch import read_batch
from planner.capture.example import capture
from planner.capture.export import Purpose, Subject
from planner.capture.variants import Variants
from planner.graph.edges import carried
from planner.options import Options
from planner.plan.program import (
    ACCUMULATED,
    BACKWARD,
    FORWARD,
    KEPT,
    RECOMPUTE,
    RESHARD_AFTER_FORWARD,
)
from planner.rewrites.micro_batches import split_micro_batches
from planner.search.search import search
from planner.sharding.analysis import Assignment, GraphAnalysis
from planner.sharding.baselines import baseline_options
from planner.sharding.paths import paths
from planner.solver import Deadline
from planner.step.memory import peaks

CASES = [
    ("data", 1, KEPT),
    ("fsdp", 1, RESHARD_AFTER_FORWARD),
    ("fsdp", 2, KEPT),
    ("fsdp", 2, ACCUMULATED),
]


@functools.cache
def graph_of(depth, rows):
    with torch.device("meta"):
        blocks = [
            nn.Sequential(nn.Linear(2048, 4096), nn.GELU(), nn.Linear(4096, 2048))
            for _ in range(depth)
        ]
        layers = {"first": nn.Linear(64, 2048), "blocks": nn.Sequential(*blocks)}
        model = Net(lambda net, x: net.blocks(net.first(x)).square().mean(), **layers)
        batch = read_batch(torch.empty(rows, 64))
    return Variants(Subject(model)).at(batch, batch.shapes, Purpose.TRAIN).graph(batch.tensors)


def styled(graph, style, count, policy, overlap=0.85):
    cluster = load_cluster("4xL40S")
    cluster = dataclasses.replace(
        cluster, device=dataclasses.replace(cluster.device, overlap=overlap)
    )
    analysis, mesh = (
        GraphAnalysis(split_micro_batches(graph, count), "sgd", True),
        Mesh(cluster, (4,)),
    )
    assignment = Assignment(mesh)
    for op in analysis.graph.ops:
        allowed = [baseline_options(analysis.subdims, op, style, 4)]
        assignment.strategies[op] = analysis.candidates(op, mesh, {}, allowed)[0]
    steps = paths(analysis, assignment)
    assignment.policies = {
        edge: policy for edge in steps if carried(edge) in analysis.graph.weights
    }
    return analysis, assignment


def least_s(program):
    """The step's time if every pass could hide its traffic behind all of its own compute."""
    events, count, hidden_s = program.stages[0].events, program.micro_batches, 0.0
    for phase, parts in (FORWARD, (FORWARD,)), (BACKWARD, (BACKWARD, RECOMPUTE)):
        own = [event for event in events if (event.phase == FORWARD) == (phase == FORWARD)]
        compute_s = sum(event.time_s for event in own if event.part in parts) / count
        for index in range(count):
            runs = [event for event in own if event.launched_s is not None and event.runs > index]
            traffic_s = sum((event.time_s + event.hidden_s) / event.runs for event in runs)
            hidden_s += min(0.85 * traffic_s, compute_s)
    return sum(event.time_s + event.hidden_s for event in events) - hidden_s


@pytest.mark.parametrize("rows", [256, 65536], ids=["traffic-bound", "compute-bound"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_step_hides_nearly_all_that_each_pass_can_and_never_more(case, rows):
    program, blocking = (program_of(*styled(graph_of(24, rows), *case, h)) for h in (0.85, 0))
    assert least_s(program) * (1 - 1e-12) <= program.time_s < 1.02 * least_s(program)
    assert program.time_s < blocking.time_s
    assert not any(event.launched_s is not None for event in blocking.stages[0].events)
    first = [e for e in program.stages[0].events if e.op.startswith("first:") and e.collective]
    assert not any(event.launched_s is not None for event in first)


def test_a_gather_is_hidden_only_by_the_compute_between_its_start_and_its_use():
    with torch.device("meta"):
        layers = {name: nn.Linear(4096, 4096, bias=False) for name in "abc"}
        model, x = Net(lambda net, x: net.c(net.b(net.a(x))).sum(), **layers), torch.empty(64, 4096)
    program = shardwright.plan(model, x, cluster="2xL40S", mode="fsdp").program
    gathers = {e.op[0]: e for e in program.stages[0].events if e.part == "all_gather"}
    a_s, b_s = (program.by_name[f"{name}:linear#1"].forward_s for name in "ab")
    a_s += sum(op.forward_s for op in program.ops if op.kind == "input")
    assert [gathers[name].hidden_s for name in "abc"] == pytest.approx([0, a_s, b_s])


@pytest.mark.parametrize("rows", [256, 65536])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_three_blocks_with_copies_of_the_middle_one_have_the_peak_of_all(case, rows):
    def peak_bytes(depth, count):
        analysis, assignment = styled(graph_of(depth, rows), *case)
        copies = {op: count for op in analysis.graph.ops if op.module.startswith("blocks.1")}
        return max(map(sum, peaks(analysis, *steps_of(analysis, assignment), copies).values()))

    assert peak_bytes(3, 22) == peak_bytes(24, 1)


def test_a_step_pays_a_latency_for_each_call_and_not_for_each_coalesced_weight():
    with torch.device("meta"):
        blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(4)))
        model, x = Net(lambda net, x: net.blocks(x).sum(), blocks=blocks), torch.empty(4, 8)
    cluster = load_cluster("2xcpu")
    slow = dataclasses.replace(cluster.intra_node, overhead_s=every_collective(10.0))
    plan = shardwright.plan(
        model, x, cluster=dataclasses.replace(cluster, intra_node=slow), mode="fsdp"
    )
    calls = sum(plan.summary()["collectives"].values())
    assert calls < sum(len(op.collectives()) for op in plan.program.ops)
    assert plan.step_time_s == pytest.approx(10.0 * calls, rel=1e-3)


def test_a_weight_is_gathered_again_even_if_the_next_unit_runs_nothing():
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 32, "moe_intermediate_size": 16}
    sizes |= dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 8)
    sizes |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "n_routed_experts"), 4)
    sizes |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2)
    sizes |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model("deepseek_v3", **sizes, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    fixed = {"mode": "fsdp", "stages": 2, "micro_batches": 2, "schedule": "1f1b", "offload": False}
    options, cluster = Options(**fixed, memory=1, precision="bf16"), load_cluster("4xH100")
    graph = capture(model, tokens(4, 8), None, options, None).graph
    with pytest.raises(shardwright.ShardwrightError, match="no plan fits"):  # at its leanest
        search(graph, cluster, options, (), Deadline(), baselines=False, cuts=(9,))
