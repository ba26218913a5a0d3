"""The frameworks' own parsers read our arguments as the plan. Run by `make test-frameworks`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness.framework_plans import LLAMA, QWEN_MOE, layers_by_part, planned_for

from shardwright.frameworks.torchtitan import MODULES, RECIPES

FEW = LLAMA | {"num_hidden_layers": 2, "num_key_value_heads": 4}
ROUTED = FEW | {"num_local_experts": 8, "num_experts_per_tok": 2}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 128,
    "n_routed_experts": 32,
    "rope_parameters": YARN | {"original_max_position_embeddings": 1024},
}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 1001}
# Each has a config, our options, and some of what the framework must then read.
MEGATRON = {
    "interleaved": (
        LLAMA | {"rope_parameters": LLAMA_3, "max_position_embeddings": 16384},
        {"parallelism": "tp=2,pp=2", "schedule": "interleaved", "recompute": "full"},
        {"recompute_granularity": "full", "rope_scaling_factor": 32.0, "rotary_base": 500000},
    ),
    "replicas": (
        FEW | {"model_type": "mistral", "sliding_window": 256},
        {"parallelism": "dp=2,fsdp=2,cp=2", "micro_batches": 2},
        {"num_distributed_optimizer_instances": 2, "window_size": [255, 0], "num_query_groups": 4},
    ),
    "gpt2": (
        GPT2,
        {"parallelism": "dp=4,tp=2", "micro_batches": 1},
        {"use_distributed_optimizer": False, "padded_vocab_size": 1002, "add_bias_linear": True},
    ),
    "qwen2": (
        FEW | {"model_type": "qwen2", "tie_word_embeddings": True},
        {"parallelism": "fsdp=8", "micro_batches": 2},
        {"add_qkv_bias": True, "untie_embeddings_and_output_weights": False},
    ),
    "experts": (
        QWEN_MOE | {"num_hidden_layers": 3, "output_router_logits": True},
        {"parallelism": "tp=2,pp=2,ep=4", "schedule": "1f1b", "recompute": "none"},
        {"expert_tensor_parallel_size": 1, "moe_aux_loss_coeff": 0.001, "qk_layernorm": True},
    ),
    "tensor parallel experts": (
        ROUTED | {"model_type": "mixtral"},
        {"parallelism": "tp=4,fsdp=2,ep=2", "micro_batches": 2},
        {"expert_tensor_parallel_size": 4, "num_moe_experts": 8, "moe_router_topk": 2},
    ),
    "deepseek": (
        DEEPSEEK,
        {"parallelism": "pp=2,fsdp=4,ep=4", "micro_batches": 4, "recompute": "none"},
        {"moe_layer_freq": [0, 1, 1], "q_lora_rank": 1536, "rotary_scaling_factor": 4.0},
    ),
    "gpt-oss": (
        ROUTED | {"model_type": "gpt_oss"},
        {"parallelism": "fsdp=4,tp=2,ep=8", "micro_batches": 2},
        {"softmax_type": "learnable", "window_size": [127, 0], "yarn_rotary_scaling_factor": 32.0},
    ),
}
TORCHTITAN = {
    "interleaved": (
        LLAMA,
        {"parallelism": "fsdp=2,tp=2,pp=2", "schedule": "interleaved", "recompute": "selective"},
        {"pipeline_parallel_schedule": "Interleaved1F1B", "checkpointing": "SelectiveAC.Config"},
    ),
    "accumulation": (
        LLAMA,
        {"parallelism": "fsdp=4,cp=2", "micro_batches": 2, "recompute": "none", "compile": False},
        {"fsdp_reshard_after_forward": "always", "checkpointing": "NoneType"},
    ),
    "experts": (
        QWEN_MOE,
        {"parallelism": "fsdp=2,tp=2,pp=2,ep=4", "schedule": "1f1b", "recompute": "full"},
        {"pipeline_parallel_schedule": "1F1B", "checkpointing": "FullAC.Config"},
    ),
}
PLAIN_RECIPES = [name for name, x in RECIPES.items() if x.precision == "bf16"]  # fp8 needs a GPU


def read(framework, arguments):
    """By name, what the framework makes of each list of arguments on 8 GPUs."""
    script = Path(__file__).with_name(f"read_{framework}.py")
    cases = json.dumps([{"words": words, "devices": 8} for words in arguments.values()])
    command = [os.environ["FRAMEWORKS_PYTHON"], script]
    done = subprocess.run(command, input=cases, stdout=subprocess.PIPE, text=True, check=True)
    return dict(zip(arguments, json.loads(done.stdout), strict=True))


def plans_of(framework, cases, folder):
    return {name: planned_for(framework, folder, x[0], **x[1]) for name, x in cases.items()}


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    plans = plans_of("megatron", MEGATRON, tmp_path_factory.mktemp("megatron"))
    return plans, read("megatron", {name: each.arguments for name, each in plans.items()})


@pytest.fixture(scope="module")
def torchtitan(tmp_path_factory):
    plans = plans_of("torchtitan", TORCHTITAN, tmp_path_factory.mktemp("torchtitan"))
    arguments = {name: each.arguments for name, each in plans.items()}
    for name in PLAIN_RECIPES:
        kind = RECIPES[name].sizes.kind
        arguments[name] = ["--module", MODULES.get(kind, kind), "--config", name]
    return plans, read("torchtitan", arguments)


@pytest.mark.parametrize("name", MEGATRON)
def test_megatron_reads_the_plan(megatron, name):
    planned, found, expected = megatron[0][name], megatron[1][name], MEGATRON[name][2]
    assert "error" not in found, found["error"]
    summary = planned.summary()
    dp, fsdp, tp, cp, pp, ep = summary["parallelism"].values()
    expected = expected | {
        "data_parallel_size": dp * fsdp,
        "tensor_model_parallel_size": tp,
        "context_parallel_size": cp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "global_batch_size": 16,
        "micro_batch_size": 16 // (dp * fsdp * summary["micro_batches"]),
        "seq_length": 512,
        "hidden_size": 256,
    }
    assert {key: found[key] for key in expected} == expected
    assert found.get("parts", [found["num_layers"]]) == list(map(len, layers_by_part(planned.plan)))


@pytest.mark.parametrize("name", TORCHTITAN)
def test_torchtitan_reads_the_plan(torchtitan, name):
    planned, found, expected = torchtitan[0][name], torchtitan[1][name], TORCHTITAN[name][2]
    assert "error" not in found, found["error"]
    summary = planned.summary()
    degrees = summary["parallelism"]
    expected = expected | {"degrees": list(degrees.values()), "global_batch_size": 16}
    expected |= {key: summary[key] for key in ("parameters", "compiled")} | {"seq_len": 512}
    assert {key: found[key] for key in expected} == expected
    assert found["seq_len"] % found["seq_len_divisor"] == 0
    size = found["pipeline_parallel_microbatch_size" if degrees["pp"] > 1 else "local_batch_size"]
    assert size * degrees["dp"] * degrees["fsdp"] * summary["micro_batches"] == 16
    if degrees["pp"] > 1:
        assert found["local_batch_size"] == size * summary["micro_batches"]
        parts = found["module_fqns_per_model_part"]
        layers = [[int(x.split(".")[1]) for x in part if "." in x] for part in parts]
        assert layers == layers_by_part(planned.plan)
        outer = {x for x in found["modules"] if x and x.count(".") == x.startswith("layers")}
        assert {x for part in parts for x in part} == outer


@pytest.mark.parametrize("name", PLAIN_RECIPES)
def test_a_recipe_is_as_torchtitan_builds_it(torchtitan, name):
    found, recipe = torchtitan[1][name], RECIPES[name]
    assert "error" not in found, found["error"]
    own = recipe.parameters, recipe.sizes.layers, recipe.positions
    assert (found["parameters"], found["layers"], found["positions"]) == own
