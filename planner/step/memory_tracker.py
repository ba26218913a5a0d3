"""The memory simulation's allocator: one device's bytes by kind, and their peak."""

import functools
import math
from collections.abc import Callable, Sequence

from costmodel.memory import ALLOWANCE
from planner.plan.timeline import Parts

# Positions among a Memory's parts.
KINDS = 6
PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, GATHERED, TEMPORARIES = range(KINDS)


class MemoryTracker:
    def __init__(self) -> None:
        self.parts, self.total = [0] * KINDS, 0
        self._fullest, self._most = tuple(self.parts), 0

    def allocator(self) -> Callable[[int, int], "Block"]:
        return functools.partial(Block, self)

    def now(self) -> Parts:
        return tuple(self.parts)

    def add(self, kind: int, size: int) -> None:
        self.parts[kind] += size
        self.total += size
        if self.total > self._most:
            self._fullest, self._most = self.now(), self.total

    def briefly(self, size: int) -> None:
        """Counts a temporary that is freed at once."""
        if self.total + size > self._most:
            self.add(TEMPORARIES, size)
            self.add(TEMPORARIES, -size)

    def repeat_since(self, before: Sequence[int], more: int) -> Parts:
        """Change as much again as since `before`, `more` times. Returns what that adds."""
        added = tuple(more * (now - then) for now, then in zip(self.parts, before, strict=True))
        self.parts = [now + size for now, size in zip(self.parts, added, strict=True)]
        self.total = sum(self.parts)
        self._fullest, self._most = self.now(), self.total
        return added

    def fullest(self) -> Parts:
        """The bytes of each kind at the peak since the last call."""
        fullest = self._fullest
        self._fullest, self._most = self.now(), self.total
        return fullest


def with_allowance(parts: Parts) -> Parts:
    return (*parts[:-1], parts[-1] + math.ceil(ALLOWANCE * sum(parts))) if parts else ()


class Block:
    """A simulated allocation. It is freed when its last holder lets go, as a tensor is."""

    __slots__ = ("_kind", "_ledger", "_size")

    def __init__(self, ledger: MemoryTracker, kind: int, size: int) -> None:
        self._ledger, self._kind, self._size = ledger, kind, size
        ledger.add(kind, size)

    def __del__(self) -> None:
        self._ledger.parts[self._kind] -= self._size
        self._ledger.total -= self._size
