"""Ends a job in which some rank makes no progress or has died unnoticed, and finds out which."""

import contextlib
import json
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from executor import ranks
from executor.launch import abandon
from executor.outcomes import where

_TICK_S = 0.25
_ANSWER_S = 5.0  # for the ranks to say where they are
_TIME_IS_UP = "time is up"
_WAITING_IN = ("distributed_c10d.py", "executor/ranks.py", "executor/control.py")


def _born(pid: int) -> str | None:
    """When a living process started, which tells it from one of that number in a container."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]


class Watchdog:
    """Enter it on every rank, and call `reach` on all at the same points."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._count, self._doing = 0, "starting"
        self._watched = threading.get_ident()
        self._is_over, self._has_expired = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._time, self._listen)
        ]

    def reach(self, doing: str) -> None:
        self._count, self._doing = self._count + 1, doing

    def __enter__(self) -> Self:
        self._rank, self._size = ranks.rank(), ranks.size()
        own = [socket.gethostname(), secrets.token_hex(8), os.getpid(), _born(os.getpid())]
        self._hosts, names, pids, births = zip(*ranks.tell_all(own), strict=True)
        self._neighbours = {
            rank: pid
            for rank, pid in enumerate(pids)
            if self._hosts[rank] == own[0] and births[rank] and births[rank] == _born(pid)
        }
        # A connection of its own, since the main thread may be waiting on the usual one.
        self._store = dist.PrefixStore(names[0], ranks.store().clone())  # type: ignore[attr-defined]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        for thread in self._threads:
            thread.join(_ANSWER_S)

    def _time(self) -> None:
        """It counts ticks, so that time in which the whole job is suspended doesn't count."""
        seen, idle_s = -1, 0.0
        while idle_s < self._timeout_s:
            if self._is_over.wait(_TICK_S):
                return
            seen, idle_s = self._count, idle_s + _TICK_S if seen == self._count else 0.0
        self._has_expired.set()
        if not self._is_over.wait(2 * _ANSWER_S):
            abandon(self._verdict(f"{self._name(0)} or its node doesn't answer."))

    def _listen(self) -> None:
        store, keys = self._store, [str(rank) for rank in range(self._size)]
        with contextlib.suppress(dist.DistError):  # the store has gone, and `_time` will say so
            while not (self._has_expired.is_set() or store.check(["alarm"])):
                dead = [rank for rank, pid in self._neighbours.items() if not _born(pid)]
                # A death is best told by the launcher, or by the error that it causes here.
                if self._is_over.wait(_ANSWER_S if dead else 4 * _TICK_S):
                    return
                if dead:
                    store.set("alarm", f"{self._name(dead[0])} has died.")
            if (alarm := store.compare_set("alarm", "", _TIME_IS_UP).decode()) != _TIME_IS_UP:
                abandon(alarm)
            store.set(keys[self._rank], json.dumps(self._report()))
            deadline = time.monotonic() + _ANSWER_S
            while not store.check(keys) and time.monotonic() < deadline:
                time.sleep(_TICK_S)
            reports = [json.loads(store.get(key)) if store.check([key]) else None for key in keys]
            time.sleep(2 * _TICK_S)  # for the others to read them, if the store is in this process
            abandon(self._verdict(self._blame(reports)))

    def _report(self) -> dict[str, Any]:
        stack = traceback.extract_stack(sys._current_frames()[self._watched])
        is_waiting = stack[-1].filename.endswith(_WAITING_IN) or ".wait(" in (stack[-1].line or "")
        return {"lead": [self._count, is_waiting], "doing": self._doing, "place": where(stack)}

    def _blame(self, reports: list[Any]) -> str:
        if silent := [rank for rank, report in enumerate(reports) if report is None]:
            return f"{self._name(*silent)} doesn't answer."
        last = min(report["lead"] for report in reports)
        behind = [rank for rank, report in enumerate(reports) if report["lead"] == last]
        who = "every rank" if len(behind) == self._size > 1 else self._name(*behind)
        return f"{who} is stuck {reports[behind[0]]['doing']},\n{reports[behind[0]]['place']}"

    def _name(self, first: int, *others: int) -> str:
        more = f" (like {len(others)} more)" if others else ""
        return f"rank {first} on {self._hosts[first]}{more}"

    def _verdict(self, blame: str) -> str:
        return (
            f"no progress for {self._timeout_s:g} s: {blame}\nIf it is only slow, raise --timeout."
        )
