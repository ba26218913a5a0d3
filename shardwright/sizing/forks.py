"""Runs searches on several cores, in forked processes that inherit the captured model."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")
_inherited: list[Callable[[], Any]] = []  # in a worker; a capture can't be pickled


def side_by_side(jobs: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """The jobs' results. Beside a GPU they run in turn, since autograd's threads forbid a fork."""
    cores = os.cpu_count() or 1
    if min(cores, len(jobs)) == 1 or torch.accelerator.is_available():
        return [job() for job in jobs]
    workers = min(len(jobs), 2 * cores)  # so that no core idles while the last job runs
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (jobs,)) as pool:
        return list(pool.map(_run, range(len(jobs))))


def _start(jobs: Sequence[Callable[[], Any]]) -> None:
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
    _inherited[:] = jobs


def _run(index: int) -> Any:
    return _inherited[index]()
