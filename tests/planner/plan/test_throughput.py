"""Model FLOPs against formulas and torch's own counter, and the rates that follow from them."""

import re

import pytest
import torch
import torch.nn.functional as F
from decoder import Decoder, text
from harness.mixtures import by_hand
from one_process import Net
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shardwright
from costmodel.units import parse_seconds
from planner.capture.example import capture
from planner.options import Options
from planner.step.model_flops import model_flops

WORDS, WIDTH, LAYERS, ROWS, LENGTH = 64, 32, 2, 8, 16


def flops(model, batch):
    return model_flops(capture(model, batch, None, Options(), None).graph).total


def counted_by_torch(model, batch):
    """On a CPU, it has no formula for fused attention."""
    with FlopCounterMode(display=False) as counter:
        model(*batch).backward()
    return counter.get_total_flops()


def convolutional():
    def forward(net, x, y):
        return F.cross_entropy(net.head(net.b(net.a(x).relu()).mean((2, 3))), y)

    layers = {"a": nn.Conv2d(3, 256, 3), "b": nn.Conv2d(256, 256, 3), "head": nn.Linear(256, 4)}
    return Net(forward, **layers), (torch.randn(2, 3, 8, 8), torch.randint(4, (2,)))


def test_a_decoder_has_the_usual_figures_whatever_it_recomputes():
    options = {"mode": "data", "precision": "bf16", "recompute": "full", "micro_batches": 2}
    model, batch = Decoder(WORDS, WIDTH, 4, LAYERS), text(ROWS, LENGTH, WORDS)
    model.head.weight = model.table.weight
    plan = shardwright.plan(model, batch, cluster="2xH100", **options)
    summary, lines = plan.summary(), str(plan).splitlines()
    assert summary["parameters"] == sum(x.numel() for x in model.parameters())
    assert (summary["precision"], summary["compiled"]) == ("bf16", True)
    assert summary["samples_per_s"] == pytest.approx(ROWS / summary["step_time_s"])
    assert summary["tokens_per_s"] == pytest.approx(LENGTH * summary["samples_per_s"])
    each = 6 * (LAYERS * 13 * WIDTH**2 + WORDS * WIDTH) + 6 * LAYERS * WIDTH * LENGTH
    assert summary["mfu"] == pytest.approx(summary["tokens_per_s"] * each / 2 / 989e12, rel=1e-3)
    assert "Decoder, 29K parameters, batch 8 × 16 tokens, bf16, compiled" in lines[1]
    (parts,) = (x.partition(": ")[2].split(" + ") for x in lines if x.startswith("Step time"))
    times_s = [parse_seconds(re.match(r"\S+ \S+", part)[0], "") for part in parts]
    assert sum(times_s) == pytest.approx(summary["step_time_s"], rel=0.01)


def test_frozen_weights_need_no_gradient():
    model, batch = Decoder(WORDS, WIDTH, 4, 3).requires_grad_(False), text(ROWS, LENGTH, WORDS)
    model.blocks[1].value.requires_grad_(True)
    product = ROWS * LENGTH**2 * WIDTH  # half of Q K^T. The blocks need 2, 2 + 1 and 2 + 4
    assert flops(model, batch) == counted_by_torch(model, batch) + 11 * product


def test_a_token_pays_only_for_its_own_experts():
    rows, batch = 16, (torch.randn(16, 8), torch.randn(16, 8))
    dense = 2 * 8 * 8 + 3 * 8 * 4  # the first layer's input needs no gradient
    assert flops(by_hand(experts=4, k=2), batch) == 2 * rows * (dense + 3 * 2 * (128 + 64))


def test_a_window_counts_only_the_scores_that_it_shows():
    length, window = 1024, 128

    def forward(net, x):
        at = torch.arange(length)
        mask = (at[None] <= at[:, None]) & (at[None] > at[:, None] - window)
        x = x * net.scale
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask).sum()

    model = Net(forward, scale=nn.Parameter(torch.ones(16)))
    scores = sum(min(row + 1, window) for row in range(length))
    found = flops(model, (torch.randn(1, 2, length, 16),))
    assert found == pytest.approx(3 * 4 * 2 * 16 * scores, rel=0.01)


def test_a_convolutional_model_has_no_tokens_and_is_measured_against_tf32():
    model, batch = convolutional()
    plan = shardwright.plan(model, batch, cluster="1xH100")
    summary, needed = plan.summary(), counted_by_torch(model, batch)
    assert plan.model_flops.total == needed
    assert (summary["tokens_per_s"], summary["precision"]) == (None, "fp32")
    assert summary["mfu"] == pytest.approx(needed / summary["step_time_s"] / 494.5e12, rel=0.01)
    assert "samples/s a GPU" in str(plan)
