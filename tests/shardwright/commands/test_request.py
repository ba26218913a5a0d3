import json

import pytest

from shardwright.commands.request import Request

CONFIG = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2}


@pytest.mark.parametrize(
    ("named", "options", "wanted"),
    [
        ({"dtype": "bfloat16"}, {}, "bf16"),
        ({"torch_dtype": "float16"}, {}, "bf16"),
        ({"dtype": "float32"}, {}, None),
        ({}, {}, None),
        ({"dtype": "bfloat16"}, {"cluster": "2xcpu"}, None),
        ({"dtype": "bfloat16"}, {"precision": "fp32"}, None),
        ({"dtype": "bfloat16"}, {"precision": None}, None),  # as a resumed run gives its own
    ],
)
def test_a_16_bit_config_makes_bf16_the_default_on_gpus(tmp_path, named, options, wanted):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | named))
    request = Request(f"hf:{tmp_path}", {}, {"cluster": "2xH100"} | options)
    assert request.load(request.cluster()).search_options().get("precision") == wanted
