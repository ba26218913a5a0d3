"""Has torch's 1F1B or GPipe schedule drive a stage's passes. Its private parts are used only here.

`PipelineStage` keeps a receive buffer for every micro-batch, for each shape of batch, and holds
each sent tensor until its backward. So this stage is made from its base class, and keeps neither.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.distributed.pipelining.stage import _PipelineStageBase

from costmodel.pipeline import is_1f1b
from executor.grid import Grid

Buffers = list[torch.Tensor]


class Work(Protocol):
    """One stage's step. A pass empties the list that it takes, and returns the buffers to send."""

    def forward_buffers(self) -> Buffers: ...

    def backward_buffers(self) -> Buffers: ...

    def forward(self, index: int, received: Buffers) -> Buffers: ...

    def backward(self, index: int, received: Buffers) -> Buffers: ...


def run_schedule(work: Work, grid: Grid, micro_batches: int) -> None:
    """Without gradients too, every forward is followed by its backward, which then does nothing."""
    stage, schedule = _schedule(grid, micro_batches)
    stage.work = work
    try:
        with torch.enable_grad():  # the schedule insists; each pass has the caller's mode
            schedule.step(target=torch.empty(micro_batches), return_outputs=False)
    finally:
        del stage.work
        stage.let_go()


@functools.cache
def _schedule(grid: Grid, micro_batches: int) -> tuple["_Stage", Schedule1F1B | ScheduleGPipe]:
    stage = _Stage(grid)
    kind = Schedule1F1B if is_1f1b(grid.stages, micro_batches) else ScheduleGPipe
    # The loss is in the last stage's graph, already divided among the micro-batches.
    return stage, kind(stage, micro_batches, loss_fn=lambda _, target: target, scale_grads=False)


class _Stage(_PipelineStageBase):
    """The schedule receives just before each pass, and has started its sends before the next."""

    work: Work

    def __init__(self, grid: Grid) -> None:
        group = grid.across(grid.all_stages)
        super().__init__(nn.Module(), grid.stage, grid.stages, grid.device, group)
        self._before, self._after = grid.rank_in(grid.stage - 1), grid.rank_in(grid.stage + 1)
        self._received: Buffers = []
        self._to_send: Buffers = []
        self._posted: list[dist.P2POp] = []

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        self._received = self.work.forward_buffers()
        return self._post(dist.irecv, self._received, self._before)

    def forward_one_chunk(self, fwd_chunk_id: int, *_: Any, **__: Any) -> None:
        self.let_go()
        self._to_send = self.work.forward(fwd_chunk_id, self._received)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._post(dist.isend, self._to_send, self._after)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        self._received = self.work.backward_buffers()
        return self._post(dist.irecv, self._received, self._after)

    def backward_one_chunk(self, bwd_chunk_id: int, *_: Any, **__: Any) -> None:
        self.let_go()
        self._to_send = self.work.backward(bwd_chunk_id, self._received)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._post(dist.isend, self._to_send, self._before)

    def let_go(self) -> None:
        """Free what has travelled, though the schedule's variables still hold these operations."""
        self._to_send = []
        while self._posted:
            self._posted.pop().tensor = torch.empty(0)

    def _post(
        self, call: Callable[..., Any], buffers: Sequence[torch.Tensor], peer: int
    ) -> list[dist.P2POp]:
        ops = [dist.P2POp(call, buffer, peer, self.group) for buffer in buffers if buffer.numel()]
        self._posted += ops
        return ops

    def _nothing_to_prepare(self, *_: Any, **__: Any) -> Any:
        """The plan has every shape."""

    _prepare_forward_infra = _prepare_backward_infra = _create_grad_recv_info = _nothing_to_prepare
