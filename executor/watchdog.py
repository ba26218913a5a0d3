"""Ends a job in which some rank makes no progress, and finds out which."""

import contextlib
import json
import secrets
import socket
import sys
import threading
import time
import traceback
from typing import Any, Self

import torch.distributed as dist

from executor import ranks
from executor.launch import abandon
from executor.outcomes import where

_TICK_S = 0.25
_ANSWER_S = 5.0  # for the ranks to say where they are
_WAITING_IN = ("distributed_c10d.py", "executor/ranks.py")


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
        self._hosts, names = zip(
            *ranks.tell_all([socket.gethostname(), secrets.token_hex(8)]), strict=True
        )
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
                if self._is_over.wait(4 * _TICK_S):
                    return
            store.set("alarm", "")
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
