"""Small configs for `plan --for`, and that command's answer as an object."""

import json

from shardwright.commands.request import Request
from shardwright.frameworks.command import plan_for

# torchtitan's llama3_debugmodel and qwen3_moe_debug.
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 256,
    "num_attention_heads": 16,
    "intermediate_size": 768,
    "vocab_size": 2048,
}
QWEN_MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def planned_for(framework, folder, config, batch=16, seq=512, cluster="8xH100", **options):
    (folder / "config.json").write_text(json.dumps(config))
    request = Request(f"hf:{folder}", {"batch": batch, "seq": seq}, {"cluster": cluster, **options})
    return plan_for(framework, request)


def layers_by_part(plan):
    """The layers that each virtual stage runs, read from the ops' own places."""
    parts = [set() for _ in range(plan.pipeline.depth)]
    for op in plan.program.ops:
        if op.is_major and (words := op.module.split("."))[1:2] in (["layers"], ["h"]):
            parts[(op.positions or op.stages or [0])[0]].add(int(words[2]))
    return list(map(sorted, parts))
