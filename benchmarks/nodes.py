"""Trains on two "nodes" in two network namespaces, beside one node. It needs root, and iproute2.

It also counts the bytes that cross between them, and cuts their link. This file is the Job too.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn

import shardwright
from benchmarks.commands import PYTHON, Command, losses, running, steps_taken

STEPS, ROWS, WIDTH = 6, 256, 256
ADDRESSES = ("10.99.0.1", "10.99.0.2")
TOLERANCE, LIMIT_S = 1e-6, 30
CLUSTER = """
format = 1
nodes = 2
devices_per_node = 2
[device]
preset = "cpu"
[inter_node]
bandwidth = "{}"
latency = "150 us"
"""

Launcher = Callable[[int, Sequence[object]], list[list[object]]]  # a node's commands


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(self.up(hidden).tanh())


def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    while True:
        if (log := os.environ.get("TRAFFIC_LOG")) and torch.distributed.get_rank() == 0:
            with open(log, "a") as file:
                print(json.dumps(_sent_bytes()), file=file)
        rows = torch.randn(ROWS, WIDTH)
        yield rows, rows.roll(1, 1)


def _sent_bytes() -> dict[str, int]:
    """By each interface of this process's namespace."""
    lines = (line.split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    return {name.strip(): int(counts.split()[8]) for name, counts in lines}


job = shardwright.Job(
    model=lambda: nn.Sequential(*(Block() for _ in range(4))),
    batch=(torch.zeros(ROWS, WIDTH), torch.zeros(ROWS, WIDTH)),
    data=batches,
    loss_fn=nn.functional.mse_loss,
)


def by_flags(node: int, line: Sequence[object]) -> list[list[object]]:
    return [[*PYTHON, *line, "--nnodes", 2, "--rdzv-endpoint", ADDRESSES[0]]]


def by_torchrun(node: int, line: Sequence[object]) -> list[list[object]]:
    flags = f"--nnodes 2 --nproc-per-node 2 --node-rank {node} --master-addr {ADDRESSES[0]} -m"
    return [[*PYTHON, "torch.distributed.run", *flags.split(), *line]]


def as_slurm_tasks(node: int, line: Sequence[object]) -> list[list[object]]:
    """With the variables that srun sets, for one task a device."""
    step = "SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=10.99.0.[1-2]"
    tasks = (f"SLURM_NODEID={node} SLURM_LOCALID={n} SLURM_PROCID={2 * node + n}" for n in (0, 1))
    return [["env", *step.split(), *task.split(), *PYTHON, *line] for task in tasks]


def _ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextlib.contextmanager
def namespaces() -> Iterator[list[str]]:
    names = [f"shardwright-{os.getpid()}-{node}" for node in (0, 1)]
    with contextlib.ExitStack() as stack:
        for name in names:
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip(f"-n {name} address add {address}/24 dev link0")
            _ip(f"-n {name} link set link0 up")
            _ip(f"-n {name} link set lo up")
        yield names


@contextlib.contextmanager
def on_both(
    names: Sequence[str], launcher: Launcher, line: Sequence[object], out: Path
) -> Iterator[list[Command]]:
    environment = {"TRAFFIC_LOG": f"{out}.traffic", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                running(
                    ["ip", "netns", "exec", name, *own], Path(f"{out}.{node}{task}"), **environment
                )
            )
            for node, name in enumerate(names)
            for task, own in enumerate(launcher(node, [*line, "--out", out]))
        ]


def traffic(out: Path) -> tuple[float, float]:
    """Measured MB a step that the first node sends within itself, and to the other."""
    _, first, *_, last = map(json.loads, Path(f"{out}.traffic").read_text().splitlines()[-STEPS:])
    inside, between = ((last[name] - first[name]) / (STEPS - 2) / 1e6 for name in ("lo", "link0"))
    return inside, between


def main() -> int:
    with tempfile.TemporaryDirectory() as name, namespaces() as names:
        folder, is_good = Path(name), True
        (folder / "slow.toml").write_text(CLUSTER.format("100 Mb/s"))
        (folder / "even.toml").write_text(CLUSTER.format("0.8 GB/s"))
        train = ["shardwright", "train", __file__, "--lr", 1e-3, "--steps"]
        slow, even = ([*train, STEPS, "--cluster", folder / f"{n}.toml"] for n in ("slow", "even"))
        with running([*PYTHON, *slow, "--out", folder / "one"], folder / "one.log") as command:
            command.succeed()
        crossing: dict[str, float] = {}
        for label, launcher, line in [
            ("--nnodes", by_flags, slow),
            ("torchrun", by_torchrun, slow),
            ("Slurm tasks", as_slurm_tasks, slow),
            ("--nnodes, planned for an even link", by_flags, even),
        ]:
            out = folder / f"run{len(crossing)}"
            with on_both(names, launcher, line, out) as commands:
                for command in commands:
                    command.succeed()
            pairs = zip(losses(out), losses(folder / "one"), strict=True)
            difference = max(abs(ours / theirs - 1) for ours, theirs in pairs)
            inside, crossing[label] = traffic(out)
            print(
                f"{label}: losses differ from one node's by {difference:.1e}; a node sends "
                f"{inside:.2f} MB a step within itself, and {crossing[label]:.2f} MB to the other"
            )
            is_good &= difference <= TOLERANCE and (line is even or crossing[label] < inside)

        endless = [*train, 10**6, "--devices", 2]
        with on_both(names, by_flags, endless, folder / "cut") as commands:
            commands[0].wait_for(lambda: steps_taken(folder / "cut") > 2)
            _ip(f"-n {names[1]} link set link0 down")
            start_s = time.monotonic()
            for command in commands:
                status, time_s = command.process.wait(10 * LIMIT_S), time.monotonic() - start_s
                print(f"link cut: status {status} after {time_s:.0f} s: {command.error}")
                is_good &= status == 1 and time_s < LIMIT_S and not command.processes()
    return int(not is_good)


if __name__ == "__main__":
    sys.exit(main())
