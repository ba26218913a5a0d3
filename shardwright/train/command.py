"""The `train` command: prepares the run in the parent process or on rank 0, then trains."""

import dataclasses
import functools
from pathlib import Path

from costmodel.errors import ShardwrightError
from executor.comm import ranks
from executor.launch import watchdog
from planner.plan import plan_file
from shardwright.commands import launching
from shardwright.commands.request import (
    Request,
)
from shardwright.plans import Plan
from shardwright.train import run_folder
from shardwright.train.data.sources import is_stream
from shardwright.train.loop import Training, train
from shardwright.train.options import TrainOptions
from shardwright.train.setup import prepare

Ending = tuple[str, int]  # what to tell the user, and the signal that stopped the run, if any


def run_train(request: Request, options: TrainOptions) -> Ending:
    watchdog.record_collective_starts()
    (text, stop_signal), reports = launching.run(
        request,
        options,
        functools.partial(_prepare_and_train, request, options),
        functools.partial(_prepare_and_launch, request, options),
    )
    return text if reports else "", stop_signal


def _prepare_and_launch(request: Request, options: TrainOptions) -> Ending:
    with run_folder.scratch(options.out) as scratch:
        training, plan = prepare(request, options, request.runnable_cluster(), scratch)
        launching.announce(plan)
        work = functools.partial(_train, training, plan)
        return launching.start_ranks(work, plan.cluster.devices, options)


def _train(training: Training, plan: Plan) -> Ending:
    done = train(training, plan)
    if done.stop_signal:
        saved = run_folder.checkpoint_path(training.options.out, done.step)
        text = f"Stopped after step {done.step}, saved in {saved}. The same command resumes."
    else:
        text = (
            f"The loss went from {done.first_loss:.4f} to {done.loss:.4f} by step {done.step}. "
            f"The {'adapter is' if training.has_adapters else 'weights are'} in "
            f"{training.weights_path}"
        )
    return text, done.stop_signal


def _prepare_and_train(request: Request, options: TrainOptions) -> Ending:
    """Runs on every rank under torchrun, srun or --nnodes. Rank 0 prepares the run for all."""
    _check_same_command(request, options)
    cluster = ranks.together(request.cluster)
    launching.check_rank_count(request.devices or cluster.devices)

    def prepare_once(scratch: Path) -> tuple[Training, Plan]:
        for path in filter(None, (options.data, options.eval_data)):
            if is_stream(path):
                raise ShardwrightError(
                    f"{path} is a pipe, which these ranks can't read. Name a file."
                )
        training, plan = prepare(request, options, cluster, scratch)
        launching.announce(plan)
        return training, plan

    with run_folder.scratch(options.out) as scratch:
        return _train(*ranks.from_first(lambda: prepare_once(scratch)))


def _check_same_command(request: Request, options: TrainOptions) -> None:
    """Refuses ranks that were started with different flags."""
    own = {
        **dataclasses.asdict(dataclasses.replace(options, nodes=None, endpoint=None)),
        **request.hub_flags,
        **request.options,
        "MODEL": request.model,
        "devices": request.devices,
        "plan": request.plan and plan_file.digest(request.plan)[:8],
    }
    first, *others = ranks.all_gather_json({name: str(value) for name, value in own.items()})
    for rank, theirs in enumerate(others, start=1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ShardwrightError(
                    f"the ranks differ in their {name}: {first.get(name)} on rank 0, and "
                    f"{theirs.get(name)} on rank {rank}. Run the same command on all nodes."
                )
