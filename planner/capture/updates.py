"""What forward does to the model's Python state, so that it can be undone and done again."""

import copy
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from planner.capture.frozen import CONTAINERS, INERT


class Update(NamedTuple):
    """Something that forward does to the model's Python state, for each step to do again."""

    name: str
    container: Any
    key: Hashable  # `...` where the whole contents are replaced
    value: Any

    def apply(self) -> None:
        if self.key is ...:
            _refill(self.container, self.value)
        else:
            self.container[self.key] = self.value


class Backup:
    """The model's attributes, and theirs, as they are now: to see and undo what forward does."""

    def __init__(self, model: nn.Module) -> None:
        found: dict[int, tuple[str, Any, Any]] = {}
        for path, module in model.named_modules():
            prefix = f"{path}." if path else ""
            found[id(vars(module))] = prefix, vars(module), dict(vars(module))
            for key, value in vars(module).items():
                inert = isinstance(value, (*INERT, torch.Tensor))
                held = (
                    value
                    if inert or isinstance(value, CONTAINERS)
                    else getattr(value, "__dict__", None)
                )
                if isinstance(held, CONTAINERS) and id(held) not in found:
                    found[id(held)] = f"{prefix}{key}.", held, copy.copy(held)
        self._saved = list(found.values())

    def updates(self) -> Iterator[Update]:
        """What has changed since."""
        for prefix, container, before in self._saved:
            if isinstance(container, dict) and before.keys() <= container.keys():
                for key, value in container.items():
                    if key not in before or before[key] is not value:
                        yield Update(f"{prefix}{key}", container, key, value)
            elif _identities(container) != _identities(before):
                yield Update(prefix[:-1], container, ..., copy.copy(container))

    def restore(self) -> None:
        for _, container, contents in self._saved:
            _refill(container, contents)


def _identities(container: Any) -> object:
    return (set if isinstance(container, set) else list)(map(id, container))


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
