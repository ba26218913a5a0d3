"""Tells cheaply that nothing has changed in the Python state that one walk went through."""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

_VALUES = operator.methodcaller("values")


class Watch:
    """Containers are compared by the identities of their items, and all else by a reading."""

    def __init__(self) -> None:
        self.mappings: list[Mapping[Any, Any]] = []
        self._sequences: list[Collection[Any]] = []
        self._readings: list[tuple[Callable[[], Hashable], Hashable]] = []
        self._getters: list[Callable[[], Any]] = []
        self._empty: list[Any] = []
        self._lengths: list[int] = []
        self._items: list[Any] | None = None  # held, so that no new object takes an old one's id

    def add(self, container: Any) -> None:
        (self.mappings if isinstance(container, dict) else self._sequences).append(container)

    def follow(self, getter: Callable[[], Any]) -> Any:
        """The object that `getter` gives, which must stay the same one."""
        self._getters.append(getter)
        return getter()

    def read(self, reader: Callable[[], Hashable]) -> Hashable:
        self._readings.append((reader, reader()))
        return self._readings[-1][1]

    def close(self) -> None:
        """The walk is over. Most containers are a module's empty tables of hooks."""
        self._empty = [x for x in (*self.mappings, *self._sequences) if not len(x)]
        self.mappings = list(filter(len, self.mappings))
        self._sequences = list(filter(len, self._sequences))
        self._lengths, self._items = self._current_lengths(), list(self._current_items())

    def is_unchanged(self) -> bool:
        return (
            self._items is not None
            and not any(map(len, self._empty))
            and self._current_lengths() == self._lengths
            and all(map(operator.is_, self._current_items(), self._items))
            and all(reader() == reading for reader, reading in self._readings)
        )

    def _current_lengths(self) -> list[int]:
        return [*map(len, self.mappings), *map(len, self._sequences)]

    def _current_items(self) -> Iterator[Any]:
        values, followed = map(_VALUES, self.mappings), map(operator.call, self._getters)
        return itertools.chain(*self.mappings, *values, *self._sequences, followed)
