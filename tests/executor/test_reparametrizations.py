"""Weights that a hook or a parametrization computes from others in each forward."""

import warnings

import pytest
import torch
from one_process import assert_close, cluster
from small_models import classifier, rows
from torch import nn
from torch.nn.utils import parametrizations, prune

import shardwright

WRAPS = {
    "spectral_norm": nn.utils.spectral_norm,
    "spectral_norm_parametrized": parametrizations.spectral_norm,
    "weight_norm": nn.utils.weight_norm,
    "weight_norm_parametrized": parametrizations.weight_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}
PLANS = [{"mode": "fsdp", "stages": 2}, {"mode": "tensor"}, {"mode": "random", "seed": 0}]


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_computed_weight_trains_and_evaluates_as_in_one_process(ranks, wrap):
    def build():
        model = classifier()
        model.unused = nn.Linear(4, 4)
        for layer in model.children():
            WRAPS[wrap](layer)
        return model

    def work():
        warnings.simplefilter("ignore")  # of the unused layer, and of the older weight_norm
        for options in PLANS:
            model, reference, batch = build(), build(), rows()
            parallel = shardwright.parallelize(model, batch, cluster=cluster(), **options)
            optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (parallel, reference)]
            for training in (True, True, False, True):
                model.train(training)
                expected = reference.train(training)(*batch)
                expected.backward()
                assert_close(parallel.forward_backward(batch), expected.detach())
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert_close(parallel.evaluate(batch), reference.eval()(*batch).detach())
            assert_close(parallel.full_state_dict(), dict(reference.state_dict()))

    ranks(2).run(work)
