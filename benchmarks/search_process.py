"""Runs one fresh Python process, and measures its time and memory."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_SAMPLE_S = 0.2
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class ProcessFailed(Exception):
    pass


@dataclass(frozen=True)
class Measured:
    wall_s: float
    cpu_s: float
    peak_bytes: int
    output: str
    messages: tuple[tuple[float, str], ...]  # each line of standard error, after its time


def measure(arguments: Sequence[str]) -> Measured:
    """Call it from a process without torch: a child's peak starts at its parent's size."""
    shared_bytes, ended = [0], threading.Event()

    def watch(pid: int) -> None:
        while not ended.wait(_SAMPLE_S):
            shared_bytes.append(_family_bytes(pid))

    with tempfile.TemporaryFile("w+") as output:
        started = time.monotonic()
        command = [sys.executable, *arguments]
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True) as child:
            assert child.stderr is not None
            threading.Thread(target=watch, args=(child.pid,), daemon=True).start()
            messages = tuple((time.monotonic() - started, line.rstrip()) for line in child.stderr)
            _, status, usage = os.wait4(child.pid, 0)
            wall_s, child.returncode = time.monotonic() - started, os.waitstatus_to_exitcode(status)
            ended.set()
        if child.returncode:
            last = " ".join(line for _, line in messages[-2:])
            raise ProcessFailed(f"exit status {child.returncode}: {last}")
        output.seek(0)
        peak_bytes = max(usage.ru_maxrss * _RSS_UNIT_BYTES, *shared_bytes)
        return Measured(
            wall_s, usage.ru_utime + usage.ru_stime, peak_bytes, output.read(), messages
        )


def _family_bytes(pid: int) -> int:
    """What a process and its children hold together, on Linux. The system's peak is one's alone."""
    with contextlib.suppress(OSError, IndexError):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        if children := [child for path in lists for child in path.read_text().split()]:
            texts = (Path(f"/proc/{each}/smaps_rollup").read_text() for each in (pid, *children))
            return sum(1024 * int(text.partition("\nPss:")[2].split()[0]) for text in texts)
    return 0
