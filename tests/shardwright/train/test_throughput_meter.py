"""A run's MFU is its real tokens' FLOPs over the peak of the GPU that it runs on."""

import pytest
import torch

import shardwright
from costmodel.presets import PRESETS
from shardwright.train.batches import TokenBatch
from shardwright.train.throughput import ThroughputMeter


def test_mfu_is_of_the_gpu_at_hand_and_there_is_none_without_one():
    model = torch.nn.Sequential(torch.nn.Embedding(8, 16), torch.nn.Linear(16, 32))
    ids = torch.zeros(2, 4, dtype=torch.long)
    plan = shardwright.plan(model, ids, cluster="1xA100-80GB", precision="bf16")
    batch = TokenBatch([3, 2], input_ids=ids)
    line = ThroughputMeter(plan, ids, PRESETS["H100"].device).metrics(batch, 1e-9, 0)
    assert line["mfu"] == pytest.approx(5 * 6 * 16 * 32 / 1e-9 / 989.4e12)
    assert "mfu" not in ThroughputMeter(plan, ids, None).metrics(batch, 1e-9, 0)
    shorter = ids[:, :-1]  # the plan's FLOPs aren't this example's
    assert "mfu" not in ThroughputMeter(plan, shorter, PRESETS["H100"].device).metrics(batch, 1, 0)
