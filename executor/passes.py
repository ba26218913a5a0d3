"""The device work of one step: forward and backward for each micro-batch, then the reductions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from costmodel.errors import ShardwrightError, first_line
from costmodel.layout import REPLICATE, Layout, axes_with
from executor import randomness
from executor.calls import Run
from executor.collectives import keep_on_first
from executor.faults import Faults
from executor.gradients import Collected
from executor.grid import Grid
from executor.lowering import Fetch, Lowered
from executor.ways import MicroBatches
from planner.graph import Op
from planner.kinds import LOSS, PARAMETER


class Results(NamedTuple):
    loss: torch.Tensor
    gradients: dict[Op, torch.Tensor]  # this rank's parts, summed over the ranks
    sinks: dict[Op, torch.Tensor]
    raise_faults: Callable[[], None]


def run_passes(lowered: Lowered, source: Fetch, grid: Grid, seed: int, step: int) -> Results:
    graph, terms = lowered.graph, []
    run = Run(seed, step, MicroBatches(graph.micro_batches), Faults(graph))
    collected = Collected(graph, lowered.program, grid, run.micro)

    def fetch(op: Op, layout: Layout) -> torch.Tensor:
        trains = op.kind == PARAMETER and op.output.requires_grad
        return collected.watch(op, source(op, layout)) if trains else source(op, layout)

    # One thread, or the host's ops could reorder the collectives of backward.
    with randomness.preserved(grid.device), torch.autograd.set_multithreading_enabled(False):
        for index in range(graph.micro_batches):
            run.micro.index = index
            lowered.forward(run, fetch)
            terms.append(_backward(run, lowered, collected, grid))
    run.micro.weights.clear()
    with torch.no_grad():
        tally = torch.cat([torch.stack(terms).double().sum()[None], run.faults.counts(grid.device)])
        tally = collected.reduce(tally)
    loss = tally[0].to(terms[0].dtype).reshape(terms[0].shape)
    return Results(
        loss, collected.gradients, run.sinks, functools.partial(run.faults.raise_any, tally[1:])
    )


def _backward(run: Run, lowered: Lowered, collected: Collected, grid: Grid) -> torch.Tensor:
    """Collect one micro-batch's gradients, and return this rank's term of its loss."""
    sink = next((op for op in run.sinks if op.kind == LOSS), None)
    if sink is None:
        return torch.zeros((), device=grid.device)
    loss = run.sinks.pop(sink)
    copies = axes_with(lowered.program.by_name[sink.name].inputs[0].layout, REPLICATE, grid.shape)
    if loss.requires_grad:
        seed = torch.full_like(loss, 1 / grid.size(copies))
        leaves, roots = ([pair[at] for pair in run.micro.markers] for at in (0, 1))
        seeds = [seed, *map(torch.empty_like, roots)]
        try:
            torch.autograd.grad([loss, *roots], collected.leaves + leaves, seeds, allow_unused=True)
        except NotImplementedError as error:
            raise ShardwrightError(
                f"backward failed: {first_line(error)}. Detach that op's input, or replace the op."
            ) from error
    collected.leaves.clear()
    run.micro.markers.clear()
    return keep_on_first(loss.detach(), grid, copies)
