"""Runs torchtitan's own parser and checks. JSON cases in, JSON answers out."""

import contextlib
import dataclasses
import json
import sys
import traceback

import torch
from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims


def read(words, devices):
    config = ConfigManager().parse_args(words)
    dims, sizes = ParallelDims.from_config(config.parallelism, devices), config.model_spec.model
    positions = sizes.max_seq_len
    sizes.update_from_config(config=config)
    with torch.device("meta"):
        model = sizes.build()
    return {
        **dataclasses.asdict(config.parallelism),
        **dataclasses.asdict(config.training),
        "degrees": [dims.dp_replicate, dims.dp_shard, dims.tp, dims.cp, dims.pp, dims.ep],
        "seq_len_divisor": dims.seq_len_divisor if dims.cp > 1 else dims.tp,
        "checkpointing": type(config.activation_checkpoint).__qualname__,
        "compiled": config.compile.enable and "model" in config.compile.components,
        "modules": [name for name, _ in model.named_modules()],
        "parameters": sum(each.numel() for each in model.parameters()),
        "layers": len(sizes.layers),
        "positions": positions,
    }


def answer(case):
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return read(**case)
    except (Exception, SystemExit):
        return {"error": traceback.format_exc()}


print(json.dumps(list(map(answer, json.load(sys.stdin)))))
