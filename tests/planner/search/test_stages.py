"""The search for pipelines, against every cut written out and priced in full."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness.programs import program_of
from harness.round_cluster import round_cluster
from one_process import Net
from small_models import tokens, transformer
from torch import nn

import shardwright
from costmodel.mesh import Mesh
from planner.capture.example import capture
from planner.options import Options
from planner.pipeline.placement import place, placed_ops
from planner.rewrites.micro_batches import split_micro_batches
from planner.sharding.analysis import Assignment, GraphAnalysis
from shardwright import ShardwrightError

SLOW_LINK = """
format = 1
nodes = 2
devices_per_node = 2
[device]
preset = "H100"
[inter_node]
bandwidth = "5 Gb/s"
"""


def chain(widths, skips=(), rows=256):
    """Layers of these widths. For each pair of `skips`, the first's output joins the second's."""

    def forward(net, x):
        outputs = []
        for index, layer in enumerate(net.layers):
            x = layer(x)
            for first in (first for first, second in skips if second == index):
                x = x + outputs[first].sum(1, keepdim=True)
            outputs.append(x)
        return F.mse_loss(x, torch.zeros_like(x))

    with torch.device("meta"):
        layers = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths))
        return Net(forward, layers=layers), torch.empty(rows, widths[0])


def every_cut(model, batch, plan, virtual=1):
    """With one device a stage, cuts are all there is to choose."""
    whole = capture(model, batch, None, Options(), None).graph
    graph, pipeline = (
        split_micro_batches(whole, plan.program.micro_batches),
        replace(plan.pipeline, virtual_stages=virtual),
    )
    analysis, mesh = GraphAnalysis(graph, "adamw", True), Mesh(pipeline.stage_cluster, (1,))
    assignment = Assignment(mesh, {op: analysis.candidates(op, mesh, {})[0] for op in graph.ops})
    ops = placed_ops(whole)
    for cuts in itertools.combinations(range(1, len(ops)), pipeline.depth - 1):
        planned = {op.name: (sum(at >= cut for cut in cuts),) for at, op in enumerate(ops)}
        if len({planned[op.name] for op in ops if op.kind == "linear"}) == pipeline.depth:
            yield program_of(analysis, assignment, pipeline, place(graph, pipeline.depth, planned))


def formula_s(program):
    """What the cuts minimise: one micro-batch through all stages, and the slowest one's rest."""
    times = [(x.times.forward_s + x.times.backward_s, x.times.final_s) for x in program.stages]
    rests_s = ((program.micro_batches - 1) * each_s + final_s for each_s, final_s in times)
    return sum(each_s for each_s, _ in times) + max(rests_s)


@pytest.mark.parametrize("seed", range(8))
def test_the_cuts_are_those_of_brute_force(seed):
    generator = random.Random(seed)
    widths = [generator.choice([128, 512, 1024, 4096]) for _ in range(generator.randint(6, 8))]
    model, batch = chain(widths)
    stages, count = generator.choice([2, 3, 4]), generator.choice([1, 2, 4, 8])
    options = {"stages": stages, "micro_batches": count, "recompute": "none", "schedule": "1f1b"}
    plan = shardwright.plan(model, batch, cluster=round_cluster(stages, 1), **options)
    programs = list(every_cut(model, batch, plan))
    best_s = min(program.time_s for program in programs)
    assert formula_s(plan.program) == pytest.approx(min(map(formula_s, programs)), rel=1e-9)
    assert plan.lower_bound_s <= best_s <= plan.step_time_s <= 1.005 * best_s


@pytest.mark.parametrize("seed", range(4))
def test_interleaved_cuts_come_near_those_of_brute_force_and_the_bound_holds(seed):
    generator = random.Random(seed)
    model, batch = chain([generator.choice([768, 1024, 1280]) for _ in range(7)], rows=2048)
    options = {"stages": 2, "micro_batches": generator.choice([2, 4]), "recompute": "none"}
    plan = shardwright.plan(
        model, batch, cluster=round_cluster(1, 2), schedule="interleaved", **options
    )
    best_s = min(x.time_s for virtual in (2, 3) for x in every_cut(model, batch, plan, virtual))
    assert plan.lower_bound_s <= best_s <= plan.step_time_s <= 1.03 * best_s


def test_the_schedule_is_searched_and_interleaving_needs_a_link_that_can_take_its_sends(tmp_path):
    model, batch = chain([2048] * 9, rows=8192)
    options = {"stages": 2, "micro_batches": 2}
    plan = shardwright.plan(model, batch, cluster="2xH100", **options)
    plain = shardwright.plan(model, batch, cluster="2xH100", schedule="1f1b", **options)
    assert plan.program.virtual_stages > plain.program.virtual_stages == 1
    assert plan.step_time_s < 0.9 * plain.step_time_s and plan.summary()["stages"] == 2
    assert "interleaved 1F1B" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert shardwright.Plan.load(tmp_path / "plan.json").program == plan.program
    (tmp_path / "slow.toml").write_text(SLOW_LINK.replace("per_node = 2", "per_node = 1"))
    slow = shardwright.plan(model, batch, cluster=tmp_path / "slow.toml", **options)
    assert slow.program.virtual_stages == 1


def test_a_tensor_that_skips_a_stage_is_sent_on():
    model, batch = chain([256] * 4, skips=[(0, 2)])
    plan = shardwright.plan(model, batch, cluster=round_cluster(3, 1), stages=3, micro_batches=4)
    sent = [{each.op for each in stage.sent} for stage in plan.program.stages]
    assert sent == [{"layers.0:linear#1"}, {"layers.0:linear#1", "layers.1:linear#1"}, set()]
    assert plan.summary()["collectives"]["send"] == 4 * 2 * 3


@pytest.fixture(scope="module")
def slow_link(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "slow.toml"
    path.write_text(SLOW_LINK)
    return path


@pytest.fixture(scope="module")
def decoder():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    with torch.device("meta"):
        model = transformer("llama", **sizes, num_hidden_layers=12, max_position_embeddings=1024)
    return model, tokens(32, 1024)


def test_a_slow_link_gets_a_pipeline_across_it(decoder, slow_link, tmp_path):
    plan = shardwright.plan(*decoder, cluster=slow_link, precision="bf16")
    summary, styles = plan.summary(), plan.summary()["baselines"]
    assert summary["stages"] > 1
    assert summary["lower_bound_s"] <= summary["step_time_s"]
    assert summary["step_time_s"] <= 1.01 * styles.pop("pipeline+fsdp+tensor")["step_time_s"]
    assert summary["step_time_s"] < min(style["step_time_s"] for style in styles.values()) / 1.5
    plan.save(tmp_path / "plan.json")
    assert shardwright.Plan.load(tmp_path / "plan.json").program == plan.program


def test_under_a_cap_early_stages_recompute_more(decoder):
    options = {"cluster": "4xH100", "stages": 4, "micro_batches": 4, "precision": "bf16"}
    options["schedule"] = "1f1b"
    free = shardwright.plan(*decoder, **options).program
    assert not any(op.recomputed for op in free.ops)
    cap = int(0.6 * free.memory.total_bytes)
    program = shardwright.plan(*decoder, **options, memory=cap).program
    assert 0.9 * cap < program.memory.total_bytes <= cap
    first, last = (sum(x.recompute_s for x in program.ops if x.stages == (at,)) for at in (0, 3))
    assert first > last


@pytest.mark.slow
def test_when_no_low_count_fits_the_next_ones_are_tried_before_the_highest():
    job = chain([512, 4096, 1024, 16384, 256, 8192, 2048], rows=4096)
    options = {"cluster": "2x2xH100", "stages": 2, "memory": 2**28, "offload": False}
    fixed = shardwright.plan(*job, **options, mode="tensor", micro_batches=16)
    assert shardwright.plan(*job, **options).step_time_s <= 1.02 * fixed.step_time_s


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 3}, "don't divide into 3 stages. They divide into 1, 2, 4, 8"),
        ({"stages": 0}, "stages is 0"),
        ({"stages": 8}, "too short for 8 stages"),
        ({"stages": 4, "schedule": "interleaved"}, "too short to interleave 4 stages"),
        ({"stages": 2, "mesh": (8,)}, "each of 2 stages has 4"),
        ({"mesh": (2, 2)}, "or ask for 2 stages"),
        ({"stages": 1, "mode": "pipeline+data"}, "needs two stages or more"),
    ],
)
def test_stages_that_cannot_be_are_refused(options, message):
    with pytest.raises(ShardwrightError, match=message):
        shardwright.plan(*chain([64] * 3), cluster="8xH100", **options)


@pytest.mark.parametrize("mode", ["auto", "pipeline+data"])
def test_a_fixed_schedule_leaves_out_the_counts_of_stages_that_cannot_have_it(mode):
    plan = shardwright.plan(*chain([64] * 5), cluster="4xH100", mode=mode, schedule="interleaved")
    assert {plan.program.stage_count, *(x.stages for x in plan.baselines)} <= {1, 2}
    assert (plan.program.virtual_stages > 1) == plan.program.is_pipeline


def test_the_pipeline_style_is_its_baseline_and_random_plans_draw_stages():
    model, batch = chain([1024] * 6)
    plan = shardwright.plan(model, batch, cluster="4xH100", mode="pipeline+fsdp+tensor").summary()
    assert plan["stages"] > 1
    assert plan["step_time_s"] == plan["baselines"]["pipeline+fsdp+tensor"]["step_time_s"]
    drawn = (
        shardwright.plan(model, batch, cluster="2xcpu", mode="random", seed=n) for n in range(8)
    )
    assert {plan.summary()["stages"] for plan in drawn} == {1, 2}
