import math

import pytest
import torch
from decoder import Decoder, text
from one_process import assert_trains_alike
from small_models import classifier, rows, tokens

import shardwright
from shardwright import ShardwrightError

ONES = dict.fromkeys(("dp", "fsdp", "tp", "cp", "pp", "ep"), 1)


def decoder_plan(**options):
    with torch.device("meta"):
        model, batch = Decoder(512, 256, 4, 2), text(8, 128, 512)
    return shardwright.plan(model, batch, **{"cluster": "8xH100"} | options)


def test_each_axis_does_what_its_degree_says():
    plan = decoder_plan(cluster="2x8xH100", parallelism="dp=2, fsdp=2, cp=2, tp=2")
    assert plan.summary()["parallelism"] == ONES | {"dp": 2, "fsdp": 2, "cp": 2, "tp": 2}
    ops = plan.program.by_name
    assert ops["blocks.1.query:linear#1"].splits == ("batch", "batch", "sequence", "head")
    (weight,) = (op for name, op in ops.items() if name.startswith("blocks.1.query:weight"))
    assert [held.is_shard for held in weight.outputs[0].layout] == [False, True, True, True]


def test_the_search_fills_in_the_other_degrees():
    with torch.device("meta"):
        model, batch = classifier(), rows()

    def summary(**degrees):
        return shardwright.plan(model, batch, cluster="4xH100", parallelism=degrees).summary()

    found = summary(tp=2, pp=1)
    each = (summary(tp=2, **{name: 2})["step_time_s"] for name in ("dp", "fsdp"))
    assert found["parallelism"]["tp"] == 2 and found["step_time_s"] == pytest.approx(min(each))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parallelism": "tensor=2"}, "Give any of dp, fsdp, tp, cp, pp, ep once"),
        ({"parallelism": "tp=2,tp=4"}, "such as fsdp=4,tp=2"),
        ({"parallelism": {"tp": 0}}, "a whole number above 0"),
        ({"parallelism": 2}, "parallelism is 2"),
        ({"parallelism": "tp=2", "mode": "fsdp"}, "tp=2 and mode fsdp both"),
        ({"parallelism": "pp=2", "stages": 4}, "pp=2 and stages 4 differ"),
        ({"parallelism": "tp=3"}, "multiplies to 3, which does not divide the 8 devices"),
        ({"parallelism": "dp=1,fsdp=2,tp=2,cp=1,pp=1"}, "multiplies to 4, which is not the 8"),
        ({"parallelism": "ep=8,pp=2"}, "ep=8 doesn't divide the 4 devices of a stage"),
        ({"parallelism": "ep=2"}, "ep=2 splits experts, and none were found"),
        ({"parallelism": "tp=8"}, "tp=8 doesn't divide the 4 attention heads"),
        ({"parallelism": "dp=8", "micro_batches": 2}, "8 samples in 2 micro-batches"),
        ({"parallelism": "dp=4,tp=2", "mesh": (2, 4)}, r"has the mesh \(4, 2\), not \(2, 4\)"),
    ],
)
def test_degrees_that_cannot_hold_are_refused(options, message):
    with pytest.raises(ShardwrightError, match=message):
        decoder_plan(**options)


def test_pins_that_undo_the_degrees_are_refused():
    with torch.device("meta"):
        model, batch = torch.nn.Sequential(torch.nn.Linear(64, 64, False)), torch.empty(8, 64)
    options = {"cluster": "2xH100", "parallelism": "tp=2", "pins": {"0": ((2, 1), (1, 1))}}
    with pytest.raises(ShardwrightError, match="with the pins: the nearest plan has tp=1"):
        shardwright.plan(model, batch, **options)


@pytest.mark.parametrize(
    ("kind", "degrees"),
    [
        ("decoder", {"cp": 2, "tp": 2}),
        pytest.param("decoder", {"dp": 2, "fsdp": 2, "cp": 2, "tp": 2}, marks=pytest.mark.slow),
        pytest.param("llama", {"fsdp": 2, "pp": 2}, marks=pytest.mark.slow),
        pytest.param("llama", {"tp": 4}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"dp": 2, "tp": 2, "ep": 4}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"fsdp": 2, "cp": 2, "ep": 2}, marks=pytest.mark.slow),
    ],
)
def test_fixed_degrees_train_as_one_process_does(ranks, kind, degrees):
    def work():
        torch.manual_seed(0)
        if kind == "decoder":
            model = Decoder(32, 16, 4, 1)
        else:
            from harness.mixtures import from_config

            model = from_config(kind)
        batches = [text(4, 8, 32) if kind == "decoder" else tokens() for _ in range(2)]
        tolerance = 1e-9 if kind == "decoder" else 1e-5  # transformers routes in float32
        parallel = assert_trains_alike(model, batches, parallelism=degrees, tolerance=tolerance)
        assert parallel.plan.summary()["parallelism"] == ONES | degrees

    ranks(math.prod(size for name, size in degrees.items() if name != "ep")).run(work)
