import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from one_process import Net, assert_close, cluster
from small_models import classifier, floats, rows
from torch import nn

import shardwright
from shardwright import ShardwrightError


@pytest.mark.parametrize("options", [{"mode": "data"}, {"mode": "fsdp", "recompute": "full"}])
def test_an_op_that_fails_on_one_rank_raises_on_all_and_training_can_go_on(ranks, options):
    def forward(net, x, y):
        return F.binary_cross_entropy(net.a(x).sigmoid(), y, reduction="none").exp().mean()

    def work():
        torch.manual_seed(0)
        model = Net(forward, a=nn.Linear(4, 2)).double()
        x, y = floats(4, 4), floats(4, 2).sigmoid()
        expected = model(x, y).detach()
        parallel = shardwright.parallelize(model, (x, y), cluster=cluster(), **options)
        with pytest.raises(ShardwrightError, match="binary_cross_entropy .* between 0 and 1"):
            parallel.forward_backward((x, y.index_fill(0, torch.tensor(3), 2)))
        assert all(parameter.grad is None for parameter in parallel.parameters())
        assert_close(parallel.forward_backward((x, y)), expected)

    ranks(2).run(work)


def test_ranks_whose_models_have_come_to_differ_are_told(ranks):
    def work():
        model, batch = classifier(lambda net, h: h * net.scale, scale=1), rows()
        parallel = shardwright.parallelize(model, batch, cluster=cluster(), mode="data")
        model.scale += dist.get_rank()
        with pytest.raises(ShardwrightError, match="would run different graphs"):
            parallel.forward_backward(batch)

    ranks(2).run(work)
