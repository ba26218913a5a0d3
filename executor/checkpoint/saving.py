"""Collects a model's and an optimizer's state for a checkpoint, under the model's own names.

Nothing in a checkpoint depends on the plan that wrote it, so any other plan can load it.
"""

import copy
import functools
import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from costmodel.errors import ShardwrightError
from costmodel.layout import REPLICATE, axes_with
from executor.checkpoint import file_format
from executor.checkpoint.writer import Piece, Save
from executor.comm import control, ranks
from executor.comm.checksums import quick_checksum
from executor.step.runner import Runner
from executor.tensors.sharded import ShardedTensor
from executor.tensors.sharding import Sharding, replicated_on
from executor.tensors.shards import CHANGED_DIFFERENTLY, History, Shards
from executor.tensors.stored import Stored
from planner.capture.state.slots import tensor_slots
from planner.torch_internals import flatten

# A dict with this key stands for a tensor that is stored in chunks.
REFERENCE = "shardwright.tensor"
Replica = tuple[int, int]  # a position along the replicated axes, and a stage

_CALL = "save_checkpoint"
_OTHER_TENSORS = (
    "have different sharded tensors to save. Put those of `extra` there on every rank, and give "
    "all the same optimizer."
)
_TABLE = (
    "each have a part of a sparse table in `extra`, and only rank 0's would be saved. Compute it "
    "from the table in model.state_dict(), which acts as the whole."
)


@dataclass(frozen=True)
class TrainingState:
    """The running model and optimizer that a checkpoint is saved from, or loaded into."""

    runner: Runner
    optimizer: Optimizer | None
    saves_frozen: bool = True

    @property
    def model(self) -> nn.Module:
        return self.runner.variants.subject.model

    @functools.cached_property
    def stored(self) -> dict[int, Stored]:
        """The sharded parameters, by the `id` of the tensor that the user holds."""
        return {id(stored.parameter): stored for stored in self.runner.stored.values()}

    def left_out(self) -> list[str]:
        """The names of the frozen parameters, unless those are saved too."""
        named = () if self.saves_frozen else self.model.named_parameters(remove_duplicate=False)
        return [name for name, parameter in named if not parameter.requires_grad]

    def groups(self) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        if not isinstance(self.optimizer, Optimizer):
            raise ShardwrightError(
                f"optimizer is a {type(self.optimizer).__name__}. Pass a torch.optim.Optimizer, or "
                "None for the weights alone."
            )
        groups = [group["params"] for group in self.optimizer.param_groups]
        if any(id(parameter) not in self.stored for group in groups for parameter in group):
            raise ShardwrightError(
                "the optimizer holds a tensor that isn't one of parallel.parameters(), so it has "
                "no name in a checkpoint. Make it a parameter of the model."
            )
        return [[self.stored[id(parameter)].name for parameter in group] for group in groups]


def prepare(folder: Path, training: TrainingState, extra: object) -> Save:
    """Collects the state, and assigns each shard to its least loaded replica. Needs all ranks."""
    tensors, values = collect(training, extra)
    pieces, replicas = {}, functools.cache(_replicas)
    for key, x in tensors.items():
        x = x.resharded(x.sharding.replicated, _CALL) if x.views else x
        own, loads = replicas(x.sharding)
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + x.shape.numel(), writer))
        box = x.sharding.box(x.shape) if writer == own else None
        pieces[key] = Piece(x.local, tuple(x.shape), box)
    encoded = ranks.on_first(lambda: file_format.encode(values, "the state to save"))
    return Save(folder, pieces, encoded or b"")


def _replicas(sharding: Sharding) -> tuple[Replica, list[tuple[int, Replica]]]:
    """This rank's replica of a sharding, and a min-heap of all by elements to write."""
    mesh = sharding.mesh
    axes = axes_with(sharding.layout, REPLICATE, mesh.shape)
    loads = [(0, (at, stage)) for at in range(mesh.size(axes)) for stage in sorted(sharding.stages)]
    return (mesh.index(axes), mesh.stage), loads


def collect(training: TrainingState, extra: object) -> tuple[dict[str, Shards], dict[str, Any]]:
    """Splits the state into tensors to write in chunks, and plain values that refer to them.

    It raises on all ranks for what a checkpoint can't hold, or if their states differ.
    """
    tensors: dict[str, Shards] = {}

    def values() -> dict[str, Any]:
        if not isinstance(extra, Mapping):
            raise ShardwrightError(f"extra is a {type(extra).__name__}. Pass a dict.")
        runner, refer = training.runner, functools.partial(_refer, tensors)
        slots = tensor_slots(training.model).values()
        buffers = {
            name: x.tensor.detach() for x in slots for name in x.names if name in runner.updated
        }
        updated = {"buffers": buffers, "python": runner.variants.updated_state()}
        found = {
            "model": _model_values(training, tensors),
            "left_out": training.left_out(),
            "optimizer": _optimizer_values(training, tensors),
            "updated": walk(updated, "updated", refer),
            "dropout": {"seed": runner.dropout.seed, "steps": runner.dropout.steps},
            "extra": walk(dict(extra), "extra", refer),
        }
        file_format.encode(found["model"], "the model's state dict")
        file_format.encode(found["optimizer"], "the optimizer's state")
        file_format.encode(found["extra"], "extra")
        for name, value in found["updated"]["python"].items():
            file_format.encode(value, f"'{name}', which forward updates,")
        return found

    found = ranks.together(values)
    digests = [x.history.digest for x in tensors.values()]
    changed = CHANGED_DIFFERENTLY.format("a tensor of `extra` or of the optimizer's state")
    facts = {_OTHER_TENSORS: list(tensors), changed: digests, _TABLE: _like_tables(training, found)}
    control.barrier(_CALL, facts)
    return tensors, found


def _like_tables(training: TrainingState, values: Mapping[str, Any]) -> list[int]:
    """Checksums of the plain tensors in `extra` that may be shards of a sparse embedding."""
    shapes = {x.parameter.shape for x in training.stored.values() if x.parameter.shape != x.shape}
    leaves = flatten(values["extra"])[0]
    return [quick_checksum([x]) for x in leaves if torch.is_tensor(x) and x.shape in shapes]


def model_state(model: nn.Module) -> dict[str, Any]:
    """The state dict, plus any parameter that a hook keeps out of it."""
    state = model.state_dict(keep_vars=True)
    held = set(map(id, state.values()))
    return state | {name: p for name, p in model.named_parameters() if id(p) not in held}


def _model_values(training: TrainingState, tensors: dict[str, Shards]) -> dict[str, Any]:
    keys: dict[int, str] = {}  # a tied weight is stored once
    values, replicated = {}, replicated_on(training.runner.mesh)
    left_out = set(training.left_out())
    for name, value in model_state(training.model).items():
        if name in left_out:
            continue
        if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
            key = keys.setdefault(id(value), f"model.{name}")
            if id(value) in training.stored:
                tensors[key] = training.stored[id(value)].shards(value)
            elif isinstance(value, ShardedTensor):
                tensors[key] = value.shards
            else:
                tensors[key] = Shards(value.detach(), replicated, value.shape, History(name))
            value = {REFERENCE: key}
        values[name] = value
    return values


def _optimizer_values(training: TrainingState, tensors: dict[str, Shards]) -> dict[str, Any] | None:
    if training.optimizer is None:
        return None
    groups, by_name = training.groups(), training.runner.stored
    rest = training.optimizer.state_dict()
    state, saved_groups = rest.pop("state"), rest.pop("param_groups")
    names = {
        number: name
        for group, own in zip(saved_groups, groups, strict=True)
        for number, name in zip(group["params"], own, strict=True)
    }

    def refer(stored: Stored, key: str, value: Any) -> Any:
        is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
        if not (stored.is_sparse and is_plain and value.dim()):
            return _refer(tensors, key, value)
        if value.shape == stored.parameter.shape:
            tensors[key] = stored.shards(value)
            return {REFERENCE: key, "is_sparse": value.is_sparse}
        if not stored.sharding.is_replicated:
            raise ShardwrightError(
                f"'{key}' has the shape {list(value.shape)}, and belongs to one rank's part of a "
                "sparse table, so it can't be joined. Use an elementwise optimizer for that table."
            )
        return value

    states = {
        name: walk(state[number], f"optimizer.{name}", functools.partial(refer, by_name[name]))
        for number, name in names.items()
        if number in state
    }
    refer_any = functools.partial(_refer, tensors)
    settings = walk(saved_groups, "optimizer.groups", refer_any)
    others = {key: value for key, value in state.items() if key not in names}
    return {
        "kind": type(training.optimizer).__name__,
        "state": states,
        "groups": [
            {**file_format.plain_part(group), "params": own}
            for group, own in zip(settings, groups, strict=True)
        ],
        **walk({"other_state": others, "rest": rest}, "optimizer", refer_any),
    }


def _refer(tensors: dict[str, Shards], key: str, value: Any) -> Any:
    """Moves a sharded `value` into `tensors`, and returns a reference. Others pass through."""
    if not isinstance(value, DTensor):
        return value
    if not isinstance(value, ShardedTensor):
        raise ShardwrightError(
            f"'{key}' is a DTensor of your own, of which rank 0 has only a part. Store its "
            "full_tensor()."
        )
    while key in tensors:  # {"a.b": x} and {"a": {"b": y}} are different tensors
        key += "'"
    if value.shards.sharding.is_replicated and not value.dim():
        return value.full_tensor().detach()
    tensors[key] = value.shards
    return {REFERENCE: key, "like": value.shards.history.parameter}


def is_reference(value: object) -> bool:
    return isinstance(value, dict) and REFERENCE in value


def walk(value: Any, key: str, change: Callable[[str, Any], Any]) -> Any:
    """Maps `change(dotted key, leaf)` over nested dicts, lists and tuples, into a copy."""
    if isinstance(value, dict) and not is_reference(value):
        changed = copy.copy(value)  # of its own class: a scheduler needs its Counter
        for name, part in value.items():
            changed[name] = walk(part, f"{key}.{name}", change)
        return changed
    if type(value) in (list, tuple):
        return type(value)(walk(part, f"{key}.{at}", change) for at, part in enumerate(value))
    return change(key, value)
