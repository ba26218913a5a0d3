"""`make test-frameworks` has the tests against the frameworks' own parsers."""

import json
import re
import shlex

import pytest
from harness.framework_plans import LLAMA, layers_by_part, planned_for

from planner.plan.parallelism import parallel_form
from shardwright import ShardwrightError
from shardwright.cli import main

SHORT = LLAMA | {"num_hidden_layers": 3}


def value(planned, flag):
    return planned.arguments[planned.arguments.index(flag) + 1]


def recomputed_linears(plan):
    ops = (op for op in plan.program.ops if op.kind == "linear" and op.recomputed)
    return [op.module.removeprefix("model.layers.") for op in ops]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    options = {"parallelism": "tp=2,pp=2", "micro_batches": 4, "recompute": "none"}
    return planned_for("megatron", tmp_path_factory.mktemp("model"), SHORT, **options)


def test_megatrons_plan_has_whole_layers_zero_1_and_sequence_parallelism(pipeline):
    form, parts = parallel_form(pipeline.plan), layers_by_part(pipeline.plan)
    assert sorted(layer for part in parts for layer in part) == [0, 1, 2]
    assert form.zero_shares[1] == pytest.approx(1, abs=0.01) and form.sequence_parallel
    assert "chunked" not in str(pipeline)
    text = value(pipeline, "--pipeline-model-parallel-layout")
    for pattern in r"\((.*?)\)\*(\d+)", r"(t)\*(\d+)":
        text = re.sub(pattern, lambda x: x[1] * int(x[2]), text)
    assert text == "E" + "|".join("t" * len(part) for part in parts) + "L"
    assert value(pipeline, "--micro-batch-size") == "2"


def test_a_shell_reads_the_printed_arguments_as_the_list(pipeline):
    printed = str(pipeline).partition("on 8 GPUs:\n")[2]
    assert "|" in printed
    assert shlex.split(printed.replace("\\\n", "")) == pipeline.summary()["arguments"]


def test_megatrons_gradient_buffer_counts_with_one_micro_batch(tmp_path):
    options = {"parallelism": "fsdp=8", "micro_batches": 1, "recompute": "none"}
    planned = planned_for("megatron", tmp_path, LLAMA | {"num_hidden_layers": 1}, **options)
    assert planned.plan.program.memory.gradient_bytes >= 4 * planned.summary()["parameters"]


def test_a_saved_plan_says_whose_it_is_and_makes_a_report(pipeline, tmp_path):
    saved, page = tmp_path / "plan.json", tmp_path / "plan.html"
    pipeline.plan.save(saved)
    assert main(["report", str(saved), "-o", str(page)]) == 0
    text = page.read_text(encoding="utf-8")
    assert "only what megatron can run" in text and "has no baselines" in text
    assert "outputs=" not in str(pipeline)


@pytest.mark.slow
def test_megatron_accumulates_over_an_odd_count_of_micro_batches(tmp_path):
    options = {"parallelism": "fsdp=8", "recompute": "none", "batch": 24, "seq": 2048}
    three = planned_for("megatron", tmp_path, SHORT, micro_batches=3, **options)
    memory = int(1.1 * three.summary()["peak_memory_bytes"])
    found = planned_for("megatron", tmp_path, SHORT, memory=memory, **options)
    assert found.arguments == three.arguments


@pytest.mark.slow
def test_megatron_recomputes_only_the_first_layers_that_it_must(tmp_path):
    options = {"parallelism": "fsdp=8", "micro_batches": 2, "seq": 2048}
    peaks = [
        planned_for("megatron", tmp_path, LLAMA, recompute=x, **options).plan.program.memory
        for x in ("none", "full")
    ]
    memory = sum(each.total_bytes for each in peaks) // 2
    planned = planned_for("megatron", tmp_path, LLAMA, memory=memory, **options)
    count = int(value(planned, "--recompute-num-layers"))
    assert 0 < count < 6 and planned.summary()["peak_memory_bytes"] <= memory
    assert {int(name[0]) for name in recomputed_linears(planned.plan)} == set(range(count))


@pytest.mark.slow
def test_torchtitan_reshards_under_accumulation_and_recomputes_every_second_linear(tmp_path):
    options = {"parallelism": "fsdp=8", "micro_batches": 2, "recompute": "selective"}
    planned = planned_for("torchtitan", tmp_path, LLAMA, **options)
    assert parallel_form(planned.plan).zero_shares[3] == pytest.approx(1)
    assert value(planned, "--parallelism.fsdp_reshard_after_forward") == "always"
    names = "self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj"
    assert recomputed_linears(planned.plan) == [f"{at}.{x}" for at in range(6) for x in names]


@pytest.mark.slow
def test_the_command_prints_the_arguments_as_json(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SHORT))
    job = f"hf:{tmp_path}", "--cluster", "2xH100", "--batch", "2", "--seq", "256"
    assert main(["plan", *job, "--for", "megatron", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["precision"] == "bf16" and "--bf16" in summary["arguments"]


@pytest.mark.parametrize(
    ("framework", "changes", "options", "message"),
    [
        ("deepspeed", {}, {}, "Use torchtitan or megatron"),
        ("megatron", {}, {"mode": "fsdp"}, "no arguments for --mode"),
        ("megatron", {}, {"precision": "fp32"}, "Use --precision bf16"),
        ("megatron", {}, {"cluster": "2xcpu"}, "needs GPUs with bf16"),
        ("megatron", {}, {"recompute": "selective"}, "Use --recompute none or full"),
        ("megatron", {"model_type": "bert"}, {}, "takes a causal language model"),
        ("megatron", {"model_type": "gemma"}, {}, "no flags for a 'gemma' model"),
        ("megatron", {"hidden_act": "relu"}, {}, "hidden_act='relu'"),
        ("megatron", {"mlp_bias": True}, {}, "mlp_bias=True"),
        ("megatron", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}, "'linear'"),
        ("torchtitan", {"num_hidden_layers": 5}, {}, "no recipe has this 'llama' model's sizes"),
        ("torchtitan", {"attention_bias": True}, {}, "no recipe has"),
        ("torchtitan", {}, {"precision": "fp8"}, "llama3_debugmodel is in bf16"),
    ],
)
def test_what_the_arguments_cannot_say_is_refused(tmp_path, framework, changes, options, message):
    with pytest.raises(ShardwrightError, match=message):
        planned_for(framework, tmp_path, LLAMA | changes, **options)


def test_degrees_that_the_framework_cannot_run_are_refused(tmp_path):
    config = LLAMA | {"num_hidden_layers": 1, "num_key_value_heads": 4}
    with pytest.raises(ShardwrightError, match="tp=8 must divide the 4 KV heads"):
        planned_for("megatron", tmp_path, config, parallelism="tp=8")
