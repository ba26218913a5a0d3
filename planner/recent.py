"""A least-recently-used cache for objects that are as large as their graphs."""

from collections.abc import Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")

MOST_ITEMS = 64
_LEAST_ITEMS = 8
_MOST_OPS = 16_000  # an op takes about 3 KiB, in its graph and its program together


class Recent(Generic[_Key, _Item]):
    """It keeps as many items as fit in a budget of ops, and never fewer than `least`."""

    def __init__(self, least: int = _LEAST_ITEMS) -> None:
        self.items: dict[_Key, _Item] = {}  # the latest last
        self._least = least

    def use(self, key: _Key, item: _Item, ops: int) -> _Item:
        """Add the item, or mark it as the latest."""
        self.items.pop(key, None)
        self.items[key] = item
        while len(self.items) > max(self._least, min(_MOST_OPS // ops, MOST_ITEMS)):
            del self.items[next(iter(self.items))]
        return item
