"""The Python state that a capture freezes, so that a change in it can be noticed."""

import enum
import functools
import logging
import random
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from planner import torch_internals
from planner.capture.watch import Watch

Snapshot = dict[str, Hashable]

_DEPTH = 4
_EXACT = frozenset({bool, int, str, bytes, type(None), torch.dtype, torch.device})
INERT = (nn.Module, nn.Parameter, types.ModuleType, logging.Logger, type)
CONTAINERS = (list, dict, set)


def model_snapshot(model: nn.Module, watch: Watch | None = None) -> Snapshot:
    """Every module's own attributes but its tensors, which each step reads afresh."""
    snapshot: Snapshot = {}
    watch = watch or Watch()
    digest = _Digester(watch, closures=False)
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        watch.mappings.append(vars(module))
        for key, value in vars(module).items():
            if key in torch_internals.MODULE_TABLES:
                watch.mappings.append(value)
            else:
                is_tensor = isinstance(value, torch.Tensor)
                snapshot[prefix + key] = torch.Tensor if is_tensor else digest(value, _DEPTH)
    watch.close()
    return snapshot


def outside_snapshot(variables: Iterable[tuple[Mapping[str, Any], str]], watch: Watch) -> Snapshot:
    """Variables outside the model: globals and class attributes that forward names."""
    digest = _Digester(watch, closures=True)
    snapshot = {
        f"{key} (#{index})": digest(watch.follow(functools.partial(table.get, key)), _DEPTH)
        for index, (table, key) in enumerate(variables)
    }
    watch.close()
    return snapshot


def changed(before: Snapshot, after: Snapshot) -> list[str]:
    return [name for name in before | after if before.get(name, ...) != after.get(name, ...)]


class _Digester:
    """It leaves in the watch everything that could make a digest differ."""

    def __init__(self, watch: Watch, closures: bool) -> None:
        self._watch, self._closures = watch, closures
        self._seen: dict[int, Hashable] = {}

    def __call__(self, value: Any, depth: int) -> Hashable:
        if type(value) in _EXACT or isinstance(value, enum.Enum):
            return value
        if isinstance(value, float | complex | np.generic):
            return repr(value)  # NaN differs from itself
        if isinstance(value, CONTAINERS) and not value:
            self._watch.add(value)
            return ()
        if id(value) not in self._seen:
            self._seen[id(value)] = None
            self._seen[id(value)] = self._of_object(value, depth)
        return self._seen[id(value)]

    def _of_object(self, value: Any, depth: int) -> Hashable:
        read = self._watch.read
        if isinstance(value, nn.Parameter) or torch_internals.is_fake(value):
            return torch.Tensor
        if isinstance(value, torch.Tensor):
            return id(value), read(lambda: torch_internals.version(value))
        if isinstance(value, set | frozenset):
            self._watch.add(value)
            return frozenset(value)
        if isinstance(value, np.ndarray):
            return read(lambda: hash(value.tobytes()))
        if _generator_state(value) is not None:
            return "random state", read(lambda: _generator_state(value))
        if depth == 0:
            return None
        return tuple((key, self(part, depth - 1)) for key, part in self._parts(value))

    def _parts(self, value: Any) -> Iterator[tuple[Hashable, Any]]:
        watch = self._watch
        if isinstance(value, dict | list | tuple):
            watch.add(value)
            yield from value.items() if isinstance(value, dict) else enumerate(value)
        elif isinstance(value, functools.partial):
            yield from enumerate((value.func, value.args, value.keywords))
        elif isinstance(value, types.FunctionType | types.MethodType):
            yield watch.follow(lambda: value.__code__), None
            for cell in (getattr(value, "__closure__", None) or ()) if self._closures else ():
                yield None, watch.follow(functools.partial(_cell_contents, cell))
        elif not isinstance(value, INERT):
            table = watch.follow(lambda: getattr(value, "__dict__", None))
            if table is not None:
                watch.mappings.append(table)
                yield from table.items()


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _generator_state(value: Any) -> Hashable:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return hash(value.getstate())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _numpy_state(value)
    return None


def _numpy_state(generator: Any) -> Hashable:
    _, key, *rest = generator.get_state()
    return hash(key.tobytes()), *rest


def global_random_state() -> Snapshot:
    return {"Python's random": hash(random.getstate()), "numpy.random": _numpy_state(np.random)}
