"""Whose tensors make up the memory peak, against sizes that are worked out by hand."""

import pytest
import torch
from decoder import Decoder, text
from one_process import Net
from torch import nn

import shardwright
from costmodel.memory import Memory

WIDTH, ROWS = 64, 4096


def holders(plan):
    return {plan.program.ops[at].name: memory for at, memory in plan.program.rationale.holders}


def tanh_stack(**options):
    """Each tanh saves its result for backward, and each linear its input."""
    layers = (x for _ in range(4) for x in (nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()))
    model = Net(lambda net, x: net.layers(x).sum(), layers=nn.Sequential(*layers))
    options |= {"mode": "data", "recompute": "none", "compile": False}
    return shardwright.plan(model, torch.empty(ROWS, WIDTH), **options)


def test_a_weight_holds_its_state_and_an_op_the_result_that_is_saved():
    held = holders(tanh_stack(cluster="2xH100", micro_batches=1))
    weight_bytes = 4 * WIDTH * WIDTH
    assert held["layers.0:weight"] == Memory(weight_bytes, 0, 2 * weight_bytes)
    assert held["layers.1:tanh#1"] == Memory(activation_bytes=4 * WIDTH * ROWS // 2)
    assert "layers.0:linear#1" not in held


def test_the_first_stage_holds_a_result_for_each_micro_batch_in_flight():
    plan = tanh_stack(cluster="2xH100", stages=2, micro_batches=8, schedule="1f1b")
    assert plan.program.fullest == 0
    assert holders(plan)["layers.1:tanh#1"].activation_bytes == 2 * 4 * WIDTH * ROWS // 8


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_the_holders_of_any_plan_have_all_of_its_peak_but_some_temporaries(seed):
    model = Decoder(64, 32, 4, layers=4)
    model.head.weight = model.table.weight
    options = {"stages": 2, "schedule": ("interleaved", "1f1b")[seed % 2]} if seed < 8 else {}
    options |= {"mode": "random", "seed": seed, "precision": "bf16"}
    plan = shardwright.plan(model, text(8, 16, 64), cluster="4xH100", **options)
    held, peak = holders(plan).values(), plan.program.memory
    assert min(size for memory in held for size in memory.parts) >= 0
    total = sum(held, Memory())
    assert total.parts[:-1] == peak.parts[:-1] and total.temporary_bytes <= peak.temporary_bytes
