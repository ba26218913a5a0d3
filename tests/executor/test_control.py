"""Ranks that disagree are all told at once, in every call."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from one_process import assert_close, cluster
from rank_pool import RankPool
from small_models import classifier, floats, rows

import shardwright
from executor.checksums import quick_checksum
from shardwright import ShardwrightError


def started(**options):
    model = classifier()
    batch = rows(12)
    parallel = shardwright.parallelize(model, batch, cluster=cluster(), **options)
    return model, parallel, batch


@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"stages": 2})])
def test_one_rank_in_another_call_is_named_with_both_calls(ranks, tmp_path, size, options):
    def work():
        model, parallel, batch = started(mode="fsdp", **options)
        first = parallel.forward_backward(batch)
        calls = {
            "evaluate": lambda: parallel.evaluate(batch),
            "predict": lambda: parallel.predict(batch),
            "full_state_dict": parallel.full_state_dict,
            "save_checkpoint": lambda: parallel.save_checkpoint(tmp_path, None),
            "load_checkpoint": lambda: parallel.load_checkpoint(tmp_path, None),
            "clip_grad_norm_": lambda: parallel.clip_grad_norm_(1.0),
            "norm of 'a.weight'": model.a.weight.grad.norm,
            "tolist of 'b.weight'": model.b.weight.tolist,
            "norm of a list": lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        }
        for number, (name, call) in enumerate(calls.items()):
            odd = number % size
            with pytest.raises(ShardwrightError, match=f"rank {odd} is in \\w*{name}") as told:
                call() if dist.get_rank() == odd else parallel.forward_backward(batch)
            assert "is in forward_backward" in str(told.value)
        assert_close(parallel.forward_backward(batch), first)

    ranks(size).run(work)


def test_other_batches_are_caught_in_every_step(ranks):
    def work():
        _, parallel, (x, y) = started(mode="data")
        is_last = dist.get_rank() == 3
        for _ in range(5):
            parallel.forward_backward((x, y))
        for other, message in [
            ((x.flip(0), y.flip(0)), "ranks . and 3 passed batches whose contents differ"),
            ((x[:8], y[:8]), "ranks . and 3 passed batches whose shapes"),
            ((x, object()), "object"),
        ]:
            with pytest.raises(ShardwrightError, match=message):
                parallel.forward_backward(other if is_last else (x, y))

    ranks(4).run(work)


@pytest.mark.parametrize(
    "change",
    [
        lambda p, rank: rank or p.data.mul_(0.5),
        lambda p, rank: (rank or p.data.mul_(0.5).dim(), p.data[0].zero_()),
        lambda p, rank: p.data.add_(p.grad, alpha=-0.1 * (rank + 1)),
        lambda p, rank: p.data.add_(torch.full(p.shape, float(rank))),
        lambda p, rank: setattr(p, "data", p.data * 0.5 + rank),
        lambda p, rank: rank or setattr(p, "grad", None),
    ],
)
def test_ranks_that_changed_a_weight_in_different_ways_are_told(ranks, change):
    def work():
        model, parallel, batch = started(mode="data")
        state = parallel.full_state_dict()
        parallel.forward_backward(batch)
        change(model.b.weight, dist.get_rank())
        with pytest.raises(ShardwrightError, match="changed 'b.weight' or its gradient"):
            parallel.forward_backward(batch)
        model.load_state_dict(state)
        model.zero_grad()
        assert_close(parallel.forward_backward(batch), classifier()(*batch).detach())

    ranks(2).run(work)


def test_tensors_that_forward_reads_are_followed_and_compared(ranks):
    def work():
        inside, outside, batch = torch.ones(32), torch.ones(32), rows()
        model = classifier(lambda net, h: h * net.inside * outside, inside=inside)
        parallel = shardwright.parallelize(model, batch, cluster=cluster(), mode="data")
        for tensor, name in ((inside, "'inside'"), (outside, ".* outside the model")):
            tensor[0] = 2 + dist.get_rank()
            with pytest.raises(ShardwrightError, match=f"different values in {name}"):
                parallel.forward_backward(batch)
            tensor[0] = 2
        expected = classifier(lambda net, h: h * inside * outside)(*batch).detach()
        assert_close(parallel.forward_backward(batch), expected)

    ranks(2).run(work)


def test_a_rank_that_is_left_waiting_says_for_what_at_the_groups_timeout(tmp_path):
    def work():
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        store = dist.FileStore(os.fspath(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        _, parallel, batch = started(mode="fsdp")
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        while rank and not (tmp_path / "told").exists():
            time.sleep(0.05)
        message = rf"rank {rank} waited in evaluate for rank {1 - rank}, .* \(1 s\)"
        with pytest.raises(ShardwrightError, match=message):
            parallel.evaluate(batch)
        (tmp_path / "told").touch()

    pool = RankPool(2)
    try:
        pool.run(work, timeout_s=60)
    finally:
        pool.close()


def test_the_checksum_sees_any_change_of_value_or_order():
    torch.manual_seed(0)
    tensor = floats(3000)[1:].float()[1:]
    changed = [tensor.clone() for _ in range(4)]
    for each, (first, second) in zip(
        changed, [(0, 1), (2, 2050), (5, 2997), (2996, 2997)], strict=True
    ):
        each[[first, second]] = each[[second, first]]
    assert quick_checksum([tensor]) == quick_checksum([tensor.clone()])
    assert len({quick_checksum([x]) for x in [tensor, tensor + 1e-3, *changed]}) == 6
