"""Runs Megatron-LM's own parser, checks and config classes. JSON cases in, JSON answers out."""

import contextlib
import json
import os
import sys
import traceback
import typing
from unittest import mock

import typing_extensions

typing.override = typing_extensions.override  # all that its parser needs of Python 3.12
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
OWN = ["--mock-data", "--tokenizer-type", "NullTokenizer", "--train-iters", "1"]


def read(words, devices):
    from megatron.core.transformer.enums import LayerType
    from megatron.training import arguments

    sys.argv[1:], os.environ["WORLD_SIZE"] = [*words, *OWN], str(devices)
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(arguments, "get_device_arch_version", return_value=9),
    ):
        args = arguments.validate_args(arguments.parse_args())
        args.apply_rope_fusion = False  # it needs Transformer Engine, and is none of our flags
        config = arguments.core_transformer_config_from_args(args)
    found = {name: x for name, x in (vars(args) | vars(config)).items() if is_plain(x)}
    if layout := config.pipeline_model_parallel_layout:
        parts = (part for turn in zip(*layout.layout, strict=True) for part in turn)
        found["parts"] = [part.count(LayerType.decoder) for part in parts]
    return found


def is_plain(value):
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, int | float | str | None) for each in items)


def answer(case):
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return read(**case)
    except (Exception, SystemExit):
        return {"error": traceback.format_exc()}


print(json.dumps(list(map(answer, json.load(sys.stdin)))))
