"""Plans a large model, then runs one rank of each stage on fake tensors and measures its peak."""

import argparse
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright
from benchmarks.live_tensors import LiveFakes
from benchmarks.memory import TOLERANCE, job_for
from costmodel.layout import Layout, local_shape
from costmodel.units import format_bytes
from executor.grid import Grid
from executor.programs import work_of
from planner.adapt import as_planned
from planner.capture.batch import read_batch
from planner.capture.export import Purpose, Subject
from planner.capture.variants import Variants
from planner.graph import Graph, Op
from planner.kinds import PARAMETER, SOURCES
from planner.plan import Plan


def planned_graph(job: shardwright.Job, plan: Plan) -> Graph:
    batch = read_batch(job.batch)
    variants = Variants(Subject(job.model(), job.loss_fn, mixes=bool(plan.precision)))
    graph = as_planned(plan, variants.at(batch, batch.shapes, Purpose.TRAIN).graph(batch.tensors))
    assert graph.fingerprint == plan.program.graph
    return graph


def fake_peak(graph: Graph, plan: Plan, stage: int) -> int:
    """Of the stage's first rank, over forward, backward and a step of AdamW as it runs on GPUs."""
    program, devices, stages = plan.program, plan.cluster.devices, plan.pipeline.stages
    rank = stage * devices // stages
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=devices)
    grid = Grid(program.mesh, torch.device("cpu"), stages=stages)
    homes = {op.key: program.by_name[op.name].stages or (0,) for op in graph.of_kind(PARAMETER)}
    step = work_of(plan, graph, program, grid, homes)
    sources = [op for op in graph.ops if op.kind in SOURCES]
    here = [op for op in sources if stage in (program.by_name[op.name].stages or (0,))]

    def empty(op: Op) -> torch.Tensor:
        layout = program.by_name[op.name].outputs[0].layout
        return torch.empty(
            local_shape(op.output.shape, layout, program.mesh), dtype=op.output.dtype
        )

    def source(op: Op, layout: Layout) -> torch.Tensor:
        return held[op].detach()

    with FakeTensorMode(allow_non_fake_inputs=True):
        held = {op: empty(op) for op in here}
        weights = [x for op, x in held.items() if op.kind == PARAMETER and op.output.requires_grad]
        optimizer = torch.optim.AdamW([{"params": weights}], foreach=True)
        with LiveFakes(held.values()) as live:
            for weight in weights:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
            for op, gradient in step(source, 0, 0).gradients.items():
                held[op].grad = gradient
            optimizer.step()
    dist.destroy_process_group()
    return live.peak


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.one_rank", description=__doc__)
    parser.add_argument("model", help="a hub name, or a folder with a config.json")
    parser.add_argument("--cluster", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--seq", type=int)
    parser.add_argument("--precision")
    parser.add_argument("--mode", default="auto")
    parser.add_argument("--stages", type=int)
    parser.add_argument("--micro-batches", type=int)
    given = parser.parse_args(arguments)
    job = job_for(given.model, given.batch, given.seq, "meta")
    names = "cluster", "precision", "mode", "stages", "micro_batches"
    options = {name: value for name in names if (value := getattr(given, name))}
    plan = shardwright.plan(job.model(), job.batch, loss_fn=job.loss_fn, **options)
    print(plan, end="\n\n", flush=True)
    graph, is_good = planned_graph(job, plan), True
    memories = [stage.memory for stage in plan.program.stages] or [plan.program.memory]
    for stage, memory in enumerate(memories):
        predicted, measured = memory.total_bytes, fake_peak(graph, plan, stage)
        error = predicted / measured - 1
        print(
            f"{f'Stage {stage}: predicted' if memories[1:] else 'Predicted'} peak "
            f"{format_bytes(predicted)}; measured on fake tensors {format_bytes(measured)}: "
            f"{error:+.1%}",
            flush=True,
        )
        is_good &= abs(error) <= TOLERANCE and measured <= plan.memory_limit_bytes
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
