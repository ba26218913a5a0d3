"""Makes a model's loops over a `set(...)` of strings run in the same order in every process.

Python salts the hashes of strings, so each rank would otherwise capture a graph of its own.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn


class _PassesForSet(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, set)


class _SortedSet(set[Any], metaclass=_PassesForSet):
    def __iter__(self) -> Iterator[Any]:
        items = list(super().__iter__())
        return iter(sorted(items) if all(isinstance(item, str) for item in items) else items)


@contextlib.contextmanager
def sorted_sets(model: nn.Module) -> Iterator[None]:
    """Shadows the built-in `set`, only in the files of those modules whose methods name it."""
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    own = (base for base in classes if not base.__module__.startswith("torch."))
    methods = (x for base in own if "forward" in vars(base) for x in vars(base).values())
    with contextlib.ExitStack() as stack:
        for method in map(inspect.unwrap, filter(inspect.isfunction, methods)):
            names = method.__code__.co_names if inspect.isfunction(method) else ()
            if "set" in names and "set" not in method.__globals__:
                method.__globals__["set"] = _SortedSet
                stack.callback(method.__globals__.pop, "set")
        yield
