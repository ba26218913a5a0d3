"""Records each step of a run: in metrics.jsonl, on standard error, and for TensorBoard."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO

from rich.console import Console
from rich.progress import BarColumn, Progress

from costmodel.units import format_seconds
from planner.plan.plan_file import is_plan_file
from planner.plan.words import percent
from shardwright.commands.messages import say
from shardwright.train.own_files import writing
from shardwright.train.run_folder import PLAN_FILE, TENSORBOARD_FOLDER

PROGRESS_LINES = 20  # where there is no terminal to draw a bar on
_SHOWN: dict[str, Callable[[Any], str]] = {
    "epoch": "epoch {}".format,
    "loss": "loss {:.4f}".format,
    "step_time_s": format_seconds,
    "tokens_per_s": "{:,.0f} tokens/s".format,
    "mfu": lambda share: f"MFU {percent(share)}",
    "time_left_s": lambda time_s: f"{timedelta(seconds=round(time_s))} left",
}
_LINE_START = b'{"step": '


class MetricsWriter:
    """Rank 0's log of the steps."""

    failure: OSError | None = None

    def __init__(self, file: BinaryIO, bar: Progress, board: Any, done: int, steps: int) -> None:
        self._file, self._bar, self._board = file, bar, board
        self._first, self._steps = done + 1, steps
        self._task = bar.add_task("starting", total=steps, completed=done)

    def record(self, line: Mapping[str, Any]) -> None:
        """Logs a step. An error is kept in `failure`, since the other ranks wouldn't see it."""
        step, steps = line["step"], self._steps
        numbers = {name: x if math.isfinite(x) else None for name, x in line.items()}  # as JSON
        try:
            text = (json.dumps(numbers) + "\n").encode()
            while text:
                text = text[self._file.write(text) :]
            for name in line.keys() - {"step"} if self._board else ():
                self._board.add_scalar(name, line[name], step)
        except OSError as error:
            self.failure = error
        shown = f"step {step}/{steps}" + "".join(
            f"  {text(line[name])}" for name, text in _SHOWN.items() if name in line
        )
        self._bar.update(self._task, completed=step, description=shown)
        is_due = step in (self._first, steps) or step % math.ceil(steps / PROGRESS_LINES) == 0
        if "eval_loss" in line:
            say(f"{shown}  evaluation loss {line['eval_loss']:.4f}")
        elif is_due and self._bar.disable:
            say(shown)

    def flush(self) -> None:
        """Syncs the file to the disk, and raises any earlier `failure`."""
        advice = "The checkpoints are as they were. Make room, and run the command again."
        with writing(self._file.name, advice):
            if self.failure:
                raise self.failure
            os.fsync(self._file.fileno())


@contextlib.contextmanager
def recording(file: BinaryIO, done: int, steps: int, tensorboard: bool) -> Iterator[MetricsWriter]:
    """Opens the log to go on after step `done`. Later steps' lines are dropped: they run again."""
    _drop_steps_after(file, done)
    on_terminal = sys.stderr.isatty()
    console = Console(stderr=True, quiet=not on_terminal)
    with contextlib.ExitStack() as stack:
        board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            folder = Path(file.name).with_name(TENSORBOARD_FOLDER)
            board = stack.enter_context(SummaryWriter(folder, purge_step=done + 1, flush_secs=10))
        bar = Progress(
            "{task.description}",
            BarColumn(),
            console=console,
            disable=not on_terminal,
            redirect_stdout=False,
        )
        bar.start()
        try:
            console.show_cursor()  # a killed rank couldn't give the cursor back
            yield MetricsWriter(file, bar, board, done, steps)
        finally:
            with contextlib.suppress(OSError):  # the terminal has hung up
                bar.stop()


def is_ours(path: Path) -> bool:
    """Whether this metrics file is empty or has a line that `train` wrote, among any others.

    A truncated line could be any tool's, so it counts only if it is alone and beside a plan file.
    """
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as lines:
        if _step_of(first := lines.readline()) == math.inf:
            return not first or is_plan_file(path.with_name(PLAN_FILE))
        lines.seek(0)
        return any(_step_of(line) not in (None, math.inf) for line in lines)


def _drop_steps_after(file: BinaryIO, done: int) -> None:
    size, is_past, kept = 0, False, []
    # Closing any other descriptor of this file would give up its lock.
    with open(file.fileno(), "rb", closefd=False) as lines:
        lines.seek(0)
        for line in lines:
            is_dropped = (_step_of(line) or 0) > done
            is_past = is_past or is_dropped or not line.endswith(b"\n")
            if not is_past:
                size += len(line)
            elif not is_dropped:
                kept.append(line.removesuffix(b"\n") + b"\n")
    file.truncate(size)
    file.write(b"".join(kept))


def _step_of(line: bytes) -> float | None:
    """A line's step: None if `train` didn't write it, and infinity if a crash truncated it."""
    try:
        values = json.loads(line)
        return int(values["step"]) if "predicted_step_time_s" in values else None
    except ValueError:
        start = line.rstrip(b"\0")[: len(_LINE_START)]
        return math.inf if _LINE_START.startswith(start) and not line.endswith(b"\n") else None
    except (LookupError, TypeError):
        return None
