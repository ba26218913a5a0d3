"""Decides where each of a model's tensors gets its first values, and gives a rank its parts."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from costmodel.errors import ShardwrightError
from costmodel.layout import Layout, Shape
from executor.checkpoint_keys import Matched, Translate, listed, match
from executor.collectives import local_part
from executor.constructors import Twin, names_in_constructor, twin_of
from executor.grid import Grid
from executor.initialisers import RESETS, Initialisers, paths_above
from executor.weight_files import Box, read_entries, whole_box
from planner import torch_internals
from planner.capture.slots import tensor_slots
from planner.kinds import PARAMETER

# Writes that leave no trace on a meta tensor: through `.data`, and those that torch skips there.
_TRACELESS = frozenset({"data", "trunc_normal_", "orthogonal_", "dirac_", "sparse_"})
# Moving a model to the meta device wipes out the trace of all the others too.
_INITS = frozenset(name for name in vars(nn.init) if name.endswith("_") and name[0] != "_")


@dataclass(frozen=True)
class Part:
    """What a rank keeps of a tensor."""

    layout: Layout
    dtype: torch.dtype
    device: torch.device


class Startup:
    """Refuses what it can before any value is made. The model is left as it was."""

    def __init__(self, model: nn.Module, weights: object, translate: Translate) -> None:
        self._model, self._slots = model, tensor_slots(model)
        self.matched = Matched({}, [])
        if weights is not None:
            self.matched = match(model, self._slots, translate(model, read_entries(weights)))
        self._unset = {
            name: slot
            for name, slot in self._slots.items()
            if slot.tensor.is_meta and name not in self.matched.entries
        }
        self._twins: dict[str, Twin | None] = {}
        self._constructed: dict[str, str] = {}  # a tensor, and the module to build again for it
        if self._unset:
            self._initialisers = Initialisers(model, self._slots, self._unset)
            self._any_written = any(torch_internals.version(p) for p in model.parameters())
            self._constructed = self._constructors(filter(self._is_constructed, self._unset))

    @property
    def fingerprint(self) -> str:
        """Equal on ranks that get each tensor from the same kind of source."""
        stored = {
            name: [(entry.key, entry.dtype) for entry in entries]
            for name, entries in self.matched.entries.items()
        }
        return hashlib.sha256(repr((stored, list(self._unset))).encode()).hexdigest()

    def gives(self, name: str) -> bool:
        """Whether the tensor gets other values than the model's own."""
        return name in self._unset or name in self.matched.entries

    def local_values(
        self, parts: Mapping[str, Part], grid: Grid, seed: int
    ) -> dict[str, torch.Tensor]:
        """This rank's part of each tensor that it gives, of those in `parts`."""
        values: dict[str, torch.Tensor] = {}
        done: set[str] = set()

        # Other stages' tensors are drawn too: what a constructor draws depends on its company.
        def keep(name: str, tensor: torch.Tensor) -> None:
            done.add(name)
            if part := parts.get(name):
                values[name] = local_part(tensor.detach(), part.layout, grid).to(
                    part.device, part.dtype, copy=True, memory_format=torch.contiguous_format
                )

        if self._unset:  # first, since it takes whole tensors for a moment
            self._initialise(seed, keep, done)
        for name, (entry, *_) in self.matched.entries.items():
            if part := parts.get(name):
                box = box_of(tuple(self._slots[name].tensor.shape), part.layout, grid)
                self.matched.check_copies(name, box)
                values[name] = entry.read(box, part.dtype, part.device)
        return values

    def _initialise(
        self, seed: int, keep: Callable[[str, torch.Tensor], None], done: Container[str]
    ) -> None:
        self._initialisers.run(self._unset.keys() - self._constructed.keys(), seed, keep)
        by_module = defaultdict(list)
        for name, path in self._constructors(n for n in self._unset if n not in done).items():
            by_module[path].append(name)
        for path, names in by_module.items():
            twin = self._twins[path]
            assert twin is not None
            twin.run(names, seed, keep)
        if left := [name for name in self._unset if name not in done]:
            raise self._refusal(left)

    def _is_constructed(self, name: str) -> bool:
        """Whether the initialisers alone wouldn't give what building the model gives."""
        return not self._initialisers.calls([name]) or self._overruled_in(name) is not None

    def _overruled_in(self, name: str) -> str | None:
        """The path of a module at or above which a constructor also sets this tensor."""
        calls, slot = self._initialisers.calls([name]), self._slots[name]
        if any(call.from_transformers for call in calls):  # they run last, and leave nothing out
            return None
        paths, key = paths_above(name), name.rpartition(".")[2]
        version, expected = torch_internals.version(slot.tensor), self._initialisers.writes[name]
        if slot.kind != PARAMETER:
            by_torch = all(type(call.module).__module__.startswith("torch.") for call in calls)
            return paths[-1] if calls and by_torch and version > expected else None
        # A copy has no writes either, so it takes more to suspect that it was put there.
        unwritten = version == 0 and 0 < expected < math.inf
        unwritten = unwritten and all(call.path == paths[-1] for call in calls)
        for path in paths:
            module = self._model.get_submodule(path)
            if _has_own_reset(module):
                if any(call.path == path for call in calls):
                    break
                continue
            names = names_in_constructor(type(module))  # type: ignore[arg-type]
            traceless = _TRACELESS if self._any_written else _TRACELESS | _INITS
            writes = names & traceless and names & {key, "parameters", "named_parameters"}
            replaces = "from_pretrained" in names or {"Parameter", key} <= names
            if writes or (unwritten and replaces and path != paths[-1]):
                return path
        owner = self._model.get_submodule(paths[-1])
        if unwritten and self._any_written and not _has_own_reset(owner):
            siblings = map(torch_internals.version, owner.parameters(recurse=False))
            if any(siblings) or not slot.tensor.requires_grad:
                return paths[max(len(paths) - 2, 0)]
        return paths[-1] if calls and version > expected else None

    def _constructors(self, names: Iterable[str]) -> dict[str, str]:
        found = {name: self._constructor(name) for name in names}
        if lacking := [name for name, path in found.items() if path is None]:
            raise self._refusal(lacking)
        return {name: path for name, path in found.items() if path is not None}

    def _constructor(self, name: str) -> str | None:
        """The outermost that can run again, since it has the last word."""
        for path in paths_above(name):
            if path not in self._twins:
                self._twins[path] = twin_of(self._model, path, self._slots)
            if (twin := self._twins[path]) and name in twin.tensors:
                return path
            if path == self._overruled_in(name):
                break
        return None

    def _refusal(self, names: list[str]) -> ShardwrightError:
        name = names[0]
        owner = type(self._model.get_submodule(name.rpartition(".")[0])).__name__
        others = f" The same goes for {listed(names[1:])}." if names[1:] else ""
        other_way = (
            "pass weights="
            if self._slots[name].kind == PARAMETER
            else 'create it with device="cpu"'
        )
        if (path := self._overruled_in(name)) is None or not self._initialisers.calls([name]):
            cause = "no initialiser sets all of it"
            fix = f"Set it in a reset_parameters method of {owner}"
        else:
            kind = type(self._model.get_submodule(path)).__name__
            where = "other code" if kind == owner else f"the constructor of {kind}"
            cause = f"{where} seems to set it too, which left no values there"
            fix = "Move that code to a reset_parameters method of the module that runs it"
        return ShardwrightError(
            f"'{name}' is on the meta device, and {cause}. {fix}, or {other_way}.{others}"
        )


def _has_own_reset(module: nn.Module) -> bool:
    methods = (getattr(module, name, None) for name in RESETS)
    return any(method and not method.__module__.startswith("torch.") for method in methods)


def box_of(shape: Shape, layout: Layout, grid: Grid) -> Box:
    """Storage is split by plain shards, so a rank's part is one range in each dimension."""
    whole = torch.empty(shape, device="meta")
    if not whole.numel():
        return whole_box(shape)
    part = local_part(whole, layout, grid)
    assert torch_internals.storage_id(part) == torch_internals.storage_id(whole)
    offset = int(part.storage_offset())
    sides = []
    for stride, size in zip(whole.stride(), part.shape, strict=True):
        start, offset = divmod(offset, stride)
        sides.append(slice(start, start + size))
    return tuple(sides)
