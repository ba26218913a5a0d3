"""Gets `train` onto its ranks: on this node, on several, or where another launcher started them."""

import contextlib
import dataclasses
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from costmodel.errors import ShardwrightError
from executor import outcomes, ranks, slurm
from executor.launch import RunFailed, launch
from executor.nodes import Meeting
from planner import plan_file
from planner.plan import Plan
from shardwright import commands, messages, run_folder
from shardwright.commands import Request
from shardwright.train import Progress, Training, train
from shardwright.train_options import TrainOptions
from shardwright.train_setup import prepare

DEFAULT_PORT = 29400  # torchrun's

Ending = tuple[str, int]  # what to tell the user, and the signal that stopped the run, if any


def run_train(request: Request, options: TrainOptions) -> Ending:
    step = slurm.step() if options.nodes != 1 else None
    is_rank = "TORCHELASTIC_RUN_ID" in os.environ or (
        "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1" and not options.nodes
    )
    if is_rank or (step and step.tasks > step.nodes):
        return _as_given_rank(request, options)
    if meeting := _meeting(options, step):
        work = functools.partial(_prepare_and_train, request, options)
        return _launch(work, _ranks_per_node(request, meeting.nodes), options, meeting)
    if _wants_allocation(request, options):
        _start_on_allocation(options)
    if (options.nodes or 1) > 1:
        raise ShardwrightError(
            "--nnodes needs --rdzv-endpoint HOST[:PORT], naming one of the nodes."
        )
    with _readable_again(options) as options:
        training, plan = prepare(request, options, commands.runnable_cluster(request))
        if isinstance(plan, Progress):
            return _finished(training, plan)
        commands.announce(plan)
        return _launch(functools.partial(_train, training, plan), plan.cluster.devices, options)


def _launch(
    work: functools.partial[Ending],
    count: int,
    options: TrainOptions,
    meeting: Meeting | None = None,
) -> Ending:
    function = functools.partial(commands.as_rank, work, frozenset(messages.warned))
    return launch(function, count, meeting, options.max_restarts, messages.say)


def _train(training: Training, plan: Plan) -> Ending:
    progress = train(training, plan)
    if not progress.stop_signal:
        return _summary(training, progress), 0
    saved = run_folder.checkpoint_path(training.options.out, progress.step)
    kept = f"saved in {saved}. The same command resumes" if saved.exists() else "not saved"
    return f"Stopped after step {progress.step}, which is {kept}.", progress.stop_signal


def _finished(training: Training, progress: Progress) -> Ending:
    messages.say(f"The run has already taken its {progress.step} steps. Raise --steps to go on.")
    training.write_weights()  # a crash may have come between the last checkpoint and them
    return _summary(training, progress), 0


def _summary(training: Training, progress: Progress) -> str:
    return (
        f"The loss went from {progress.first_loss:.4f} to {progress.loss:.4f} by step "
        f"{progress.step}. The weights are in {training.weights_path}"
    )


def _prepare_and_train(request: Request, options: TrainOptions) -> Ending:
    """On every rank of a job that has no one parent."""
    _check_same_command(request, options)
    cluster = ranks.together(lambda: commands.cluster_of(request))
    asked = request.devices or cluster.devices
    if asked != ranks.size():
        raise ShardwrightError(
            f"the command asks for {asked} devices, and the job has {ranks.size()} ranks. Start "
            f"{asked} in all, or plan for {ranks.size()}."
        )

    def prepare_once() -> tuple[Training, Plan] | str:
        for path in filter(None, (options.data, options.eval_data)):
            if _is_stream(path):
                raise ShardwrightError(
                    f"{path} is a pipe, and every rank must read it. Name a file."
                )
        training, plan = prepare(request, options, cluster)
        if isinstance(plan, Progress):
            return _finished(training, plan)[0]
        commands.announce(plan)
        return training, plan

    prepared = ranks.from_first(prepare_once)
    return (prepared, 0) if isinstance(prepared, str) else _train(*prepared)


def _check_same_command(request: Request, options: TrainOptions) -> None:
    own = {
        **dataclasses.asdict(dataclasses.replace(options, nodes=None, endpoint=None)),
        **request.hub_flags,
        **request.options,
        "MODEL": request.model,
        "devices": request.devices,
        "plan": request.plan and plan_file.digest(request.plan)[:8],
    }
    first, *others = ranks.tell_all({name: str(value) for name, value in own.items()})
    for rank, theirs in enumerate(others, start=1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ShardwrightError(
                    f"the ranks differ in their {name}: {first.get(name)} on rank 0, and "
                    f"{theirs.get(name)} on rank {rank}. Run the same command on all nodes."
                )


def _as_given_rank(request: Request, options: TrainOptions) -> Ending:
    if options.max_restarts or options.nodes:
        flag = "--max-restarts" if options.max_restarts else "--nnodes"
        raise ShardwrightError(
            f"{flag} is for whatever starts the ranks, and here they are started already. Give it "
            "to torchrun, or have srun start one task on each node."
        )
    ranks.start()
    try:
        text, stop_signal = commands.as_rank(
            functools.partial(_prepare_and_train, request, options), frozenset()
        )
    except (ShardwrightError, RunFailed):
        raise
    except Exception as error:
        raise RunFailed(outcomes.raised(error, ranks.rank()).message) from error
    return text if ranks.rank() == 0 else "", stop_signal


def _meeting(options: TrainOptions, step: slurm.Step | None) -> Meeting | None:
    if options.endpoint is not None:
        host, has_port, port = options.endpoint.partition(":")
        if not host or (has_port and not (port.isdecimal() and 0 < int(port) < 2**16)):
            raise ShardwrightError(
                f"--rdzv-endpoint is {options.endpoint!r}. Give HOST or HOST:PORT."
            )
        return Meeting(options.nodes or 1, host, int(port or DEFAULT_PORT))
    if step is None:
        return None
    if step.host is None:
        raise ShardwrightError("Slurm names no nodes here. Give --nnodes and --rdzv-endpoint.")
    return Meeting(options.nodes or step.nodes, step.host, step.port)


def _ranks_per_node(request: Request, nodes: int) -> int:
    is_given = request.plan is not None or "cluster" in request.options
    devices = commands.cluster_of(request).devices if is_given else request.devices
    if devices is not None and devices % nodes:
        raise ShardwrightError(
            f"{devices} devices in all don't divide among {nodes} nodes. Change one of the two."
        )
    here = Request(request.model, {}, {}, devices=devices and devices // nodes)
    return commands.runnable_cluster(here).devices


def _wants_allocation(request: Request, options: TrainOptions) -> bool:
    """In a Slurm allocation of several nodes, unless what is asked for fits this one."""
    if options.nodes is not None:
        return 1 < options.nodes <= slurm.idle_nodes()
    if slurm.idle_nodes() < 2:
        return False
    if request.plan is not None or "cluster" in request.options:
        return commands.cluster_of(request).nodes > 1
    return request.devices is None or 0 < torch.cuda.device_count() < request.devices


def _start_on_allocation(options: TrainOptions) -> None:
    nodes = options.nodes or slurm.idle_nodes()
    if shutil.which("srun") is None:
        raise ShardwrightError(
            f"this Slurm job has {nodes} nodes, and there is no srun to reach them. Add it to the "
            "PATH, or give --nnodes 1."
        )
    tasks = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    if options.nodes is None and slurm.asked_tasks() > nodes:
        tasks = ["--kill-on-bad-exit=1"]  # the job's cores and GPUs may be given out by task
    command = ["srun", *tasks, sys.executable, "-P", "-m", "shardwright", *sys.argv[1:]]
    messages.say(f"Starting on {nodes} nodes with srun")
    os.execvp(command[0], command)


def _is_stream(path: Path) -> bool:
    is_descriptor = path == Path("/dev/stdin") or path.parent == Path("/dev/fd")
    return path.exists() and (is_descriptor or not (path.is_file() or path.is_dir()))


@contextlib.contextmanager
def _readable_again(options: TrainOptions) -> Iterator[TrainOptions]:
    """A pipe can be read only once and by one process, so its text goes into a temporary file."""
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:

        def kept(path: Path | None, name: str) -> Path | None:
            if path is None or not _is_stream(path):
                return path
            with open(path, "rb") as pipe, open(Path(folder, name + path.suffix), "wb") as copy:
                shutil.copyfileobj(pipe, copy)
            return Path(copy.name)

        yield dataclasses.replace(
            options, data=kept(options.data, "data"), eval_data=kept(options.eval_data, "eval-data")
        )
