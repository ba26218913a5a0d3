"""What Slurm's environment variables say about this process and its job."""

import os
import re
from dataclasses import dataclass

_FIRST_PORT, _PORTS = 20000, 10000  # below the range from which Linux gives out ports


@dataclass(frozen=True)
class Step:
    """The tasks that one `srun` started, of which this process is one."""

    nodes: int
    tasks: int
    host: str | None  # of task 0
    port: int


def step() -> Step | None:
    environment = os.environ
    tasks = _number("SLURM_STEP_NUM_TASKS")
    if tasks < 2 or _is_in_shell():
        return None
    listed = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST")
    # Two jobs, or two steps of one, may share a node.
    port = _FIRST_PORT + (101 * _number("SLURM_JOB_ID") + _number("SLURM_STEP_ID")) % _PORTS
    return Step(
        _number("SLURM_STEP_NUM_NODES") or 1,
        tasks,
        environment.get("MASTER_ADDR") or (first_host(listed) if listed else None),
        _number("MASTER_PORT") or port,
    )


def idle_nodes() -> int:
    """The nodes of the allocation, if this process is its script or shell, and no task."""
    is_task = _number("SLURM_STEP_NUM_TASKS") or _is_in_shell()
    return 0 if is_task else _number("SLURM_JOB_NUM_NODES")


def asked_tasks() -> int:
    return _number("SLURM_NTASKS")


def _is_in_shell() -> bool:
    """One from `srun --pty`, whose other tasks aren't running this command."""
    return "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))


def first_host(listed: str) -> str:
    """`gpu03` for `gpu[03-07,09],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", listed).partition(",")[0]


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
