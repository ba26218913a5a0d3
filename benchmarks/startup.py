"""Starts a model from its function under `fsdp`, and measures ranks' tensors and the first loss."""

import argparse
import functools
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.live_tensors import LiveTensors
from costmodel.errors import ShardwrightError
from executor.comm import ranks
from executor.launch.launcher import launch
from planner.plan import plan_file
from shardwright.api import parallelize, plan
from shardwright.commands.model_spec import HubSpec
from shardwright.hf import jobs, model_files
from shardwright.job import Job
from shardwright.plans import Plan

MIB = 2**20
MOST_SHARE = 0.5
LOSS_TOLERANCE = 1e-5  # relative, in float32


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2", help="name or folder")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seq", type=int, help="tokens in each rank's one row")
    parser.add_argument("--fresh", action="store_true", help="draw the weights, and read none")
    given = parser.parse_args(arguments)
    spec = HubSpec(given.model, batch=given.ranks, seq=given.seq)
    try:
        weights = None
        if not given.fresh:
            if not model_files.has_weights(spec.name):
                raise ShardwrightError(f"{spec.name} holds no weights. Pass --fresh.")
            weights, _ = model_files.sliceable_weights(spec.load(weights=False).model(), spec.name)
    except ShardwrightError as error:
        parser.error(str(error))
    expected, model_bytes, build_s = one_process(_fresh_job(spec) if given.fresh else spec.load())

    # Under `python -m` this module is __main__, which the ranks can't import.
    from benchmarks.startup import on_rank

    results = launch(functools.partial(on_rank, spec, weights), given.ranks)
    print(f"{spec.name}: {model_bytes / MIB:.1f} MiB of weights, under fsdp. All is measured.")
    print(f"One process: first loss {expected:.7f}; built in {build_s:.1f} s of CPU time")
    for rank, result in enumerate(results):
        print(
            f"Rank {rank}: first loss {result['loss']:.7f}; tensors peak at "
            f"{result['peak'] / MIB:.1f} MiB ({result['peak'] / model_bytes:.1%}) and end at "
            f"{result['kept'] / MIB:.1f} MiB; the process grows by {result['grown'] / MIB:.0f} MiB"
            f"; parallelize takes {result['cpu_s']:.1f} s of CPU time"
        )
    is_same = all(abs(r["loss"] - expected) <= LOSS_TOLERANCE * abs(expected) for r in results)
    is_lean = all(result["peak"] <= MOST_SHARE * model_bytes for result in results)
    print(f"The same loss, to {LOSS_TOLERANCE:.0e}: {'yes' if is_same else 'NO'}")
    print(f"No rank above {MOST_SHARE:.0%} of the model: {'yes' if is_lean else 'NO'}")
    return 0 if is_same and is_lean else 1


def one_process(job: Job) -> tuple[float, int, float]:
    """The first loss, the size of the weights, and the time to build them. Eval mode keeps dropout
    out of both losses."""
    started_s = time.process_time()
    model = job.model().eval()
    build_s = time.process_time() - started_s
    with torch.no_grad():
        loss = model(**job.batch).loss
    return float(loss), sum(parameter.nbytes for parameter in model.parameters()), build_s


def on_rank(spec: HubSpec, weights: Path | None) -> list[dict[str, float]]:
    job = _fresh_job(spec)

    def build() -> torch.nn.Module:
        return job.model().eval()

    # Planning first keeps its imports and its own memory out of the process's growth.
    chosen = _from_first(plan(build, job.batch, loss_fn=job.loss_fn, mode="fsdp"))
    before, started_s = _resident_bytes("VmRSS:"), time.process_time()
    with LiveTensors(()) as tensors:
        parallel = parallelize(build, job.batch, plan=chosen, loss_fn=job.loss_fn, weights=weights)
    result = {
        "peak": tensors.peak,
        "kept": tensors.now,
        "grown": _resident_bytes("VmHWM:") - before,
        "cpu_s": time.process_time() - started_s,
    }
    return ranks.all_gather_json(result | {"loss": float(parallel.forward_backward(job.batch))})


def _fresh_job(spec: HubSpec) -> Job:
    """Its function builds the whole model on the CPU, from a seed."""
    return jobs.job_from_config(spec.config(), batch=spec.batch, seq=spec.seq, seed=spec.seed)


def _from_first(own: Plan) -> Plan:
    return Plan.of(
        plan_file.from_json(ranks.from_first(lambda: plan_file.to_json(own)), "rank 0's plan")
    )


def _resident_bytes(field: str) -> int:
    """Linux's count also sees memory that is no tensor, and the mapped pages of files."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])


if __name__ == "__main__":
    sys.exit(main())
