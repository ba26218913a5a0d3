"""Calibration, and one rank of a large plan against what was predicted for it."""

import dataclasses
import statistics

import pytest
import torch
import torch.distributed as dist
from decoder import Decoder, text
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright
from benchmarks.live_tensors import LiveTensors
from benchmarks.memory import TOLERANCE
from benchmarks.one_rank import planned_graph
from costmodel.cluster_file import load_cluster
from costmodel.collectives import wire_rate
from costmodel.layout import local_shape
from executor.calibration.clock import now_s
from executor.grid import Grid
from executor.hardware import local_cluster
from executor.programs import work_of
from planner.kinds import PARAMETER, SOURCES
from planner.timeline import timeline
from shardwright.cli import main

DEVICES = 8


@pytest.fixture(scope="module")
def calibrated(rank_count, tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "cluster.toml"
    assert main(["calibrate", "--devices", str(rank_count), "-o", str(path)]) == 0
    return load_cluster(path)


def test_calibration_finds_rates_of_the_data_sheets_order(calibrated, device, rank_count):
    preset = local_cluster(rank_count)
    assert (calibrated.devices, calibrated.basis) == (rank_count, "calibrated")
    assert (calibrated.device.kind, calibrated.device.name) == (device, preset.device.name)
    dtype = "bfloat16" if device == "cuda" else "float32"

    def rates(cluster):
        own = cluster.device
        yield own.rate(dtype) * own.matmul_efficiency
        yield own.memory_bandwidth_bytes_per_s * own.memory_efficiency
        if rank_count > 1:
            yield 1 / wire_rate(cluster, "all_reduce", rank_count, 1).s_per_byte

    for found, published in zip(rates(calibrated), rates(preset), strict=True):
        assert published / 20 < found < published * (1.6 if device == "cuda" else 20)


def large_plan(cluster, device, mode):
    """On a GPU with 80 GB, of 5.5 billion parameters."""
    words, width, layers, length, precision = 2048, 256, 4, 256, None
    if device == "cuda":
        layers = max(2, int(cluster.device.memory_bytes / 3.5e9))
        words, width, length, precision = 32768, 4096, 4096, "bf16"

    def model():
        with torch.device("meta"):
            return Decoder(words, width, 32 if device == "cuda" else 8, layers)

    job = shardwright.Job(model, text(DEVICES if mode == "fsdp" else 2, length, words))
    # The links are a preset's, which hide all that they can: that search needs no solver.
    cluster = dataclasses.replace(load_cluster(f"{DEVICES}xH100"), device=cluster.device)
    options = {"cluster": cluster, "mode": mode, "precision": precision, "time_limit": 1e-9}
    return job, shardwright.plan(model(), job.batch, stages=1, **options)


def first_ranks_step(job, plan, device):
    """Its tensors, and a function that takes a step with AdamW. Collectives move nothing."""
    graph, program = planned_graph(job, plan), plan.program
    grid = Grid(program.mesh, torch.device(device))
    run = work_of(plan, graph, program, grid, {})

    def made(op):
        layout = program.by_name[op.name].outputs[0].layout
        shape = local_shape(op.output.shape, layout, program.mesh)
        if op.kind == PARAMETER:
            return torch.empty(shape, device=device).normal_(std=0.02)
        return torch.randint(len(job.batch[0][0]), shape, device=device)

    held = {op: made(op) for op in graph.ops if op.kind in SOURCES}
    optimizer = torch.optim.AdamW([x for op, x in held.items() if op.kind == PARAMETER], lr=1e-6)

    def step():
        for op, gradient in run(lambda op, _: held[op].detach(), 0, 0).gradients.items():
            held[op].grad = gradient
        del gradient
        optimizer.step()
        optimizer.zero_grad()

    step()
    return [*held.values(), *(x for own in optimizer.state.values() for x in own.values())], step


def peak_bytes(step, held, device):
    if device == "cpu":
        with LiveTensors(held) as live:
            step()
        return live.peak
    others = torch.cuda.memory_allocated() - sum(x.nbytes for x in held if x.is_cuda)
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - others


@pytest.fixture
def _as_first_of_many():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=DEVICES)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("mode", ["fsdp", "tensor"])
def test_one_rank_of_a_large_plan_takes_the_predicted_memory_and_time(
    calibrated, device, mode, _as_first_of_many
):
    job, plan = large_plan(calibrated, device, mode)
    held, step = first_ranks_step(job, plan, device)
    measured_bytes, predicted_bytes = (
        peak_bytes(step, held, device),
        plan.program.memory.total_bytes,
    )
    times_s = []
    for _ in range(5):
        started_s = now_s(torch.device(device))
        step()
        times_s.append(now_s(torch.device(device)) - started_s)
    measured_s = statistics.median(times_s)
    predicted_s = sum(event.time_s for event in timeline(plan.program) if not event.collective)
    print(f"{mode}: {predicted_bytes=:,} {measured_bytes=:,} {predicted_s=:.4f} {measured_s=:.4f}")
    assert predicted_bytes == pytest.approx(measured_bytes, rel=TOLERANCE)
    assert measured_s == pytest.approx(predicted_s, rel=calibrated.expected_error)
