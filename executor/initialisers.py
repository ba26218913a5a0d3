"""Runs a model's own initialisers for one module's tensors at a time.

A rehearsal on the meta device shows which initialisers use which tensors. Then each group of
tensors in turn is made real while all others stay on the meta device, and its initialisers run.
"""

import contextlib
import functools
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from networkx.utils import UnionFind
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from costmodel.errors import ShardwrightError, first_line
from executor.seeded import seeded
from planner import torch_internals
from planner.capture.slots import Slot
from planner.capture.updates import Backup

RESETS = ("reset_parameters", "_reset_parameters")
APPLIED = "_init_weights"  # takes a module, and is called with each one below its owner
METHODS = (*RESETS, APPLIED, "init_weights")


@dataclass
class Call:
    """One initialiser, for the module at `path`."""

    path: str
    module: nn.Module
    method: str
    run: Callable[[], object]
    from_transformers: bool = False
    uses: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return f"{self.method} of '{self.path or type(self.module).__name__}'"


def is_from_transformers(module: nn.Module) -> bool:
    return hasattr(module, APPLIED) and hasattr(module, "base_model_prefix")


def paths_above(name: str) -> list[str]:
    """The paths of the modules that hold a tensor, outermost first."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    return _same_kind(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), tensor)


def is_set(tensor: object, like: torch.Tensor) -> bool:
    """Whether it is real, of the right shape, and without the NaN that marks unset memory."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.shape != like.shape:
        return False
    if not tensor.numel() or not can_be_nan(tensor):
        return True
    return not (tensor.real if tensor.is_complex() else tensor).amax().isnan()


def can_be_nan(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1


class Initialisers:
    """The initialisers that bear on the `wanted` tensors. The model is left as it was."""

    def __init__(self, model: nn.Module, slots: Mapping[str, Slot], wanted: Collection[str]):
        self._model, self._slots = model, slots
        self._stand_ins = {name: stand_in(slot.tensor) for name, slot in slots.items()}
        self._below: dict[str, list[str]] = defaultdict(list)
        for slot in slots.values():
            for path in {path for name in slot.names for path in paths_above(name)}:
                self._below[path].append(slot.name)
        self._targets = {
            f"{path}.{name}".removeprefix(".")
            for path, module in model.named_modules()
            for name in getattr(module, "all_tied_weights_keys", ())
        }
        self._groups = UnionFind(slots)
        for own in _by_module(slots).values():
            self._groups.union(*own)
        relevant = {path for path, names in self._below.items() if any(n in wanted for n in names)}
        self._calls = [call for call in _calls(model, "", set()) if call.path in relevant]
        # How often the initialisers write each tensor in place; infinite where that is unknown.
        self.writes: dict[str, float] = defaultdict(float)
        with self._emptied(), seeded(0):
            for call in self._calls:
                self._rehearse(call)
        self._calls_of: dict[str, list[int]] = defaultdict(list)
        for index, call in enumerate(self._calls):
            for name in call.uses:
                self._calls_of[name].append(index)

    def calls(self, names: Iterable[str]) -> list[Call]:
        indices = {index for name in names for index in self._calls_of[name]}
        return [self._calls[index] for index in sorted(indices)]

    def run(
        self, wanted: Collection[str], seed: int, keep: Callable[[str, torch.Tensor], None]
    ) -> None:
        """Pass each tensor that the initialisers set in full to `keep`."""
        groups: dict[str, list[str]] = defaultdict(list)
        for name in self._slots:
            groups[self._groups[name]].append(name)
        with self._emptied():
            for group in groups.values():
                if names := [name for name in group if name in wanted]:
                    self._run_group(group, names, seed, keep)

    def _run_group(
        self,
        group: list[str],
        names: list[str],
        seed: int,
        keep: Callable[[str, torch.Tensor], None],
    ) -> None:
        calls = self.calls(group)
        # transformers' own are written for unset memory, which saves drawing every weight twice.
        own = [call for call in calls if call.from_transformers]
        for attempt in (own, calls) if 0 < len(own) < len(calls) else (calls,):
            values = self._attempt(group, names, attempt, seed)
            if len(values) == len(names) or attempt is calls:
                break
            values.clear()
        while values:
            keep(*values.popitem())

    def _attempt(
        self, group: list[str], names: list[str], calls: list[Call], seed: int
    ) -> dict[str, torch.Tensor]:
        values = self._values(group, calls, seed, filler=0)
        values = {n: values[n] for n in names if is_set(values[n], self._slots[n].tensor)}
        if plain := [name for name, value in values.items() if not can_be_nan(value)]:
            again = self._values(group, calls, seed, filler=1)
            for name in plain:
                if not torch.equal(values[name], again[name]):
                    del values[name]
        return values

    def _values(
        self, group: list[str], calls: list[Call], seed: int, filler: int
    ) -> dict[str, torch.Tensor]:
        held = {name: _unset(self._slots[name].tensor, filler) for name in group}
        for call in calls:
            for name in group:
                if not (given := self._slots[name].tensor).is_meta:  # others may derive from it
                    held[name] = _same_kind(given.detach().to("cpu", copy=True), given)
                self._slots[name].put(held[name])
            try:
                with seeded(seed, group[0], call.path, call.method), self._untied(call):
                    call.run()
            except Exception as error:
                raise ShardwrightError(
                    f"{call} failed while setting '{group[0]}': {first_line(error)}\nOnly one "
                    "module's tensors are real at a time. Pass weights=, or use real weights."
                ) from error
            for name in {*group, *call.uses}:
                if name in held:
                    held[name] = _current(self._slots[name], held[name])
                self._slots[name].put(self._stand_ins[name])
        return held

    def _rehearse(self, call: Call) -> None:
        below = {name: self._stand_ins[name] for name in self._below[call.path]}
        before = {name: torch_internals.version(tensor) for name, tensor in below.items()}
        flow = _Flow(below, self._groups)
        try:
            with self._untied(call) as spares, flow:
                call.run()
        except Exception:  # it needs values, so all that it can reach must be real together
            self._groups.union(*below)
            call.uses.update(below)
            self.writes |= dict.fromkeys(below, math.inf)
        else:
            call.uses.update(flow.used)
            for name, spare in spares.items() if call.method == APPLIED else ():
                self.writes[name] += torch_internals.version(spare)
        for name, tensor in below.items():
            self.writes[name] += torch_internals.version(tensor) - before[name]
            if (replacement := _current(self._slots[name], tensor)) is not tensor:
                flow.join([tensor, replacement])
                call.uses.add(name)
                self.writes[name] = math.inf
                self._slots[name].put(tensor)

    @contextlib.contextmanager
    def _emptied(self) -> Iterator[None]:
        backup = Backup(self._model)
        try:
            for name, slot in self._slots.items():
                slot.put(self._stand_ins[name])
            with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
                yield
        finally:
            backup.restore()

    @contextlib.contextmanager
    def _untied(self, call: Call) -> Iterator[dict[str, torch.Tensor]]:
        """A tied weight is set by its source's module, and not again by the others that hold it.
        transformers ties after it initialises, so there it isn't set through them either."""
        tables = set(map(id, torch_internals.tensor_tables(call.module).values()))
        spares: dict[str, torch.Tensor] = {}
        undo = []
        for name in self._below[call.path]:
            slot = self._slots[name]
            by_name = zip(slot.names, slot.places, strict=True)
            source = next((p for n, p in by_name if n not in self._targets), slot.places[0])[0]
            for table, key in slot.places if id(source) not in tables else ():
                if id(table) in tables or (call.from_transformers and table is not source):
                    undo.append((table, key, table[key]))
                    table[key] = spares.setdefault(name, stand_in(slot.tensor))
        try:
            yield spares
        finally:
            for table, key, tensor in reversed(undo):
                table[key] = tensor


class _Flow(TorchFunctionMode):
    """Notes the tensors that are used, and joins those whose values may depend on each other."""

    _temporaries = itertools.count()

    def __init__(self, tensors: Mapping[str, torch.Tensor], groups: Any) -> None:
        super().__init__()
        self.used: set[str] = set()
        self._groups = groups
        self._labels = WeakIdKeyDictionary({tensor: name for name, tensor in tensors.items()})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.join(torch_internals.flatten((args, kwargs, result))[0])
        return result

    def join(self, values: Iterable[object]) -> None:
        tensors = (value for value in values if isinstance(value, torch.Tensor))
        labels = [self._labels.setdefault(tensor, next(self._temporaries)) for tensor in tensors]
        self.used.update(label for label in labels if isinstance(label, str))
        self._groups.union(*labels)


def _calls(module: nn.Module, path: str, seen: set[nn.Module]) -> Iterator[Call]:
    """In the order of construction: children first, so that a parent has the last word."""
    seen.add(module)
    for child_path, child in _children(module, path):
        if child not in seen:
            yield from _calls(child, child_path, seen)
    library = is_from_transformers(module)
    for name in (*RESETS, APPLIED) if library else METHODS:
        method = getattr(module, name, None)
        if not inspect.isroutine(method):
            continue
        if name == APPLIED and _takes(method, module):
            for part_path, part in _applied_to(module, path, library):
                yield Call(part_path, part, name, functools.partial(method, part), library)
        elif _takes(method):
            yield Call(path, module, name, method)


def _applied_to(module: nn.Module, path: str, library: bool) -> Iterator[tuple[str, nn.Module]]:
    for child_path, child in _children(module, path):
        if not (library and is_from_transformers(child)):  # which has its own
            yield from _applied_to(child, child_path, library)
    yield path, module


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    return ((f"{path}.{key}" if path else key, child) for key, child in module.named_children())


def _takes(method: Callable[..., object], *arguments: object) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    return True


def _by_module(slots: Mapping[str, Slot]) -> dict[str, list[str]]:
    own = defaultdict(list)
    for name in slots:
        own[name.rpartition(".")[0]].append(name)
    return own


def _current(slot: Slot, former: torch.Tensor) -> Any:
    """What an initialiser has assigned in the tensor's place, or else the tensor."""
    held = (table.get(key) for table, key in slot.places)
    return next((value for value in held if value is not former), former)


def _unset(like: torch.Tensor, filler: int) -> torch.Tensor:
    value = math.nan if can_be_nan(like) else filler
    return _same_kind(torch.full(like.shape, value, dtype=like.dtype, device="cpu"), like)


def _same_kind(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor
