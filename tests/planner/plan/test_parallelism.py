"""The degrees, on plans whose layouts are fixed by a mode or by pins."""

import math
from pathlib import Path

import pytest
import torch
from decoder import Decoder, text
from harness.mixtures import by_hand

import shardwright
from planner.plan.parallelism import parallel_form
from shardwright import Plan


def planned(model=None, batch=None, **options):
    model, batch = model or Decoder(64, 32, 4, 2), batch or text(8, 16, 64)
    return shardwright.plan(model, batch, **{"cluster": "4xH100", "compile": False} | options)


def degrees(plan):
    found = plan.summary()["parallelism"]
    assert math.prod(found.values()) == plan.cluster.devices * found["ep"]
    return {key: size for key, size in found.items() if size > 1}


@pytest.fixture(autouse=True)
def _without_baselines(monkeypatch):
    monkeypatch.setattr("planner.search.search._search_baselines", lambda *_: {})


@pytest.mark.parametrize(
    ("options", "wanted", "words"),
    [
        ({"mode": "data"}, {"dp": 4}, "DP 4"),
        ({"mode": "data+fsdp", "precision": "bf16"}, {"dp": 2, "fsdp": 2}, "HSDP 2 × 2"),
        ({"mode": "fsdp+tensor"}, {"fsdp": 2, "tp": 2}, " + TP 2"),
        ({"mode": "pipeline+data", "stages": 2}, {"dp": 2, "pp": 2}, "DP 2 + PP 2"),
        ({"cluster": "1xH100"}, {}, "one device"),
    ],
)
def test_a_mode_comes_back_as_its_degrees(options, wanted, words):
    plan = planned(**options)
    assert degrees(plan) == wanted and words in str(parallel_form(plan))
    assert f"  {parallel_form(plan)}, " in str(plan).splitlines()[2]


_LINEARS = "query", "key", "value", "out", "gate", "up", "down"
_ATTENTION = "blocks.*:scaled_dot_product_attention#1"


@pytest.mark.parametrize(
    ("attention", "words"),
    [
        (((1, 4, 1, 1),) * 3, "CP 4 (Ulysses"),
        (((1, 1, 4, 1), (1, 1, 1, 1), (1, 1, 1, 1)), "CP 4 (all-gathered keys"),
    ],
)
def test_a_split_sequence_is_context_parallel(attention, words):
    pins = {f"blocks.*.{name}": ((1, 4, 1), (1, 1)) for name in _LINEARS}
    plan = planned(pins=pins | {_ATTENTION: attention})
    assert degrees(plan) == {"cp": 4} and words in str(parallel_form(plan))


def test_sequence_parallelism_between_split_weights_is_tensor_parallel():
    pins = {f"blocks.*.{name}": ((1, 1, 1), (4, 1)) for name in _LINEARS}
    pins |= {f"blocks.*.{name}": ((1, 1, 4), (1, 4)) for name in ("out", "down")}
    pins |= {f"blocks.*.{name}": ((1, 4, 1), (1,), (1,)) for name in ("first", "second")}
    plan = planned(pins=pins)
    assert degrees(plan) == {"tp": 4} and str(parallel_form(plan)) == "TP 4 (sequence parallel)"


def test_devices_that_split_nothing_are_replicas_and_the_words_say_so():
    plan = planned(pins={f"blocks.*.{name}": ((1, 1, 1), (1, 1)) for name in _LINEARS})
    assert degrees(plan) == {"dp": 4} and "4 devices do the same work" in str(plan)


def test_expert_parallelism_lies_across_the_others():
    plan = planned(by_hand(), (torch.randn(16, 8), torch.randn(16, 8)), mode="expert")
    assert degrees(plan) == {"fsdp": 4, "ep": 4} and ", with EP 4" in str(plan)


def test_frozen_weights_count_as_any_other():
    model = Decoder(64, 32, 4, 2).requires_grad_(False)
    for block in model.blocks:
        block.query.requires_grad_(True)
    plan = planned(model, mode="fsdp")
    assert degrees(plan) == {"fsdp": 4} and "parameters (2.05K trained)" in str(plan)


@pytest.mark.slow
def test_the_zero_stage_is_named_by_what_a_step_sends():
    """ZeRO-3 gathers in each pass, ZeRO-2 once. Only ZeRO-1 also reduces once."""
    model, batch, seen = Decoder(64, 256, 4, 4), text(8, 4, 64), set()
    options = {"mode": "fsdp", "micro_batches": 2, "recompute": "none"}
    roomy = planned(model, batch, **options)
    tight = planned(model, batch, memory=0.55 * roomy.program.memory.total_bytes, **options)
    for plan in roomy, tight:
        calls = plan.program.stages[0].collectives()
        gathers, reductions = (
            sum(x.bytes for x in calls if x.kind == kind) / (4 * plan.summary()["parameters"])
            for kind in ("all_gather", "reduce_scatter")
        )
        _, first, second, third = parallel_form(plan).zero_shares
        assert gathers == pytest.approx(first + second + 4 * third, rel=0.05)
        assert reductions == pytest.approx(first + 2 * (second + third), rel=0.05)
        seen.add(parallel_form(plan).zero_stage)
    assert str(parallel_form(roomy)) == "FSDP 4 (ZeRO-1)" and len(seen) == 2


def test_a_format_1_file_has_degrees_and_no_mfu():
    plan = Plan.load(Path(__file__).with_name("plan_format_1.json"))
    summary = plan.summary()
    assert degrees(plan) and summary["parameters"] == 2 * (128 + 64) + 63
    assert summary["samples_per_s"] == pytest.approx(12 / summary["step_time_s"])
    assert (summary["precision"], summary["tokens_per_s"], summary["mfu"]) == ("fp64", None, None)
