"""A custom Function keeps its backward, however the model gets at `apply`."""

import pytest
import torch
from small_models import classifier, rows

from planner.capture.batch import read_batch
from planner.capture.export import Purpose, Subject
from planner.capture.variants import Variants


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


class ReverseWithSetup(Reverse):
    @staticmethod
    def forward(x, factor=1):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]


def graph(middle):
    batch = read_batch(rows())
    return Variants(Subject(classifier(middle))).at(batch, batch.shapes, Purpose.TRAIN).general


@pytest.mark.parametrize("function", [Reverse, ReverseWithSetup])
def test_an_apply_that_was_bound_earlier_gives_the_same_graph(function):
    bound = function.apply
    direct = graph(lambda net, h: function.apply(h, 3).tanh())
    earlier = graph(lambda net, h: bound(h, 3).tanh())
    assert earlier.fingerprint == direct.fingerprint
    (op,) = (op for op in earlier.ops if op.kind == function.__name__)
    assert op.own_backward
    assert all(earlier.gets_gradient(op.output) for op in earlier.of_kind("parameter"))
    x = torch.ones((), requires_grad=True)
    function.apply(x, 3).backward()
    assert x.grad == -3
