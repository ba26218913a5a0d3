"""Saves and loads a model's and an optimizer's state, under the model's own names.

Nothing in a checkpoint tells of the plan that wrote it, so any other plan can load it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from costmodel.errors import ShardwrightError
from costmodel.layout import Shape
from executor import checkpoint_files, checkpoint_stages, ranks
from executor.checkpoint_files import Checkpoint, Chunked, Piece
from executor.checkpoint_keys import listed
from executor.grid import Grid
from executor.parameter_groups import OWN_SETTINGS, counterparts
from executor.parameters import Stored
from executor.weight_files import whole_box

# A dict with this key stands for a tensor that is stored in chunks.
_REFERENCE = "shardwright.tensor"
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Live:
    """What a checkpoint is taken from, or loaded into."""

    model: nn.Module
    stored: Mapping[str, Stored]
    optimizer: Optimizer | None

    @functools.cached_property
    def names(self) -> dict[int, str]:
        return {id(stored.parameter): name for name, stored in self.stored.items()}

    def groups(self) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        if not isinstance(self.optimizer, Optimizer):
            raise ShardwrightError(
                f"optimizer is a {type(self.optimizer).__name__}. Pass a torch.optim.Optimizer, or "
                "None for the weights alone."
            )
        groups = [group["params"] for group in self.optimizer.param_groups]
        if any(id(parameter) not in self.names for group in groups for parameter in group):
            raise ShardwrightError(
                "the optimizer holds a tensor that isn't one of parallel.parameters(), so it has "
                "no name in a checkpoint. Make it a parameter of the model."
            )
        return [[self.names[id(parameter)] for parameter in group] for group in groups]


def save(folder: Path, live: Live, grid: Grid, dropout: Mapping[str, int], extra: object) -> None:
    """Call it on every rank."""

    def checked() -> dict[str, Any]:
        if not isinstance(extra, Mapping):
            raise ShardwrightError(f"extra is a {type(extra).__name__}. Pass a dict.")
        _walk(dict(extra), "extra", _refuse_split)
        checkpoint_files.encode(dict(extra), "extra")
        return {"dropout": dict(dropout), "extra": dict(extra)}

    given = ranks.together(checked)
    pieces, values = collect(live)
    if grid.stages > 1:
        values["optimizer"] = checkpoint_stages.join(pieces, values["optimizer"], live.stored, grid)
    checkpoint_files.write(folder, pieces, values | given)


def collect(live: Live) -> tuple[dict[str, Piece], dict[str, Any]]:
    """This rank's pieces of tensors, and all else. It refuses what a checkpoint can't hold."""
    pieces: dict[str, Piece] = {}

    def values() -> dict[str, Any]:
        model = _model_values(live, pieces)
        optimizer = None if live.optimizer is None else _optimizer_values(live, pieces)
        checkpoint_files.encode(model, "the model's state dict")
        checkpoint_files.encode(optimizer, "the optimizer's state")
        return {"model": model, "optimizer": optimizer}

    return pieces, ranks.together(values)


def _state(model: nn.Module) -> dict[str, Any]:
    """The state dict, and any parameter that a hook keeps out of it."""
    state = model.state_dict(keep_vars=True)
    held = set(map(id, state.values()))
    return state | {name: p for name, p in model.named_parameters() if id(p) not in held}


def _model_values(live: Live, pieces: dict[str, Piece]) -> dict[str, Any]:
    keys: dict[int, str] = {}  # a tied weight is stored once
    values = {}
    for name, value in _state(live.model).items():
        if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
            key = keys.setdefault(id(value), f"model.{name}")
            if not value.is_meta:  # or else it is another stage's
                stored = live.stored[live.names[id(value)]] if id(value) in live.names else None
                pieces[key] = _piece(stored, value) if stored else _whole_piece(value)
            value = {_REFERENCE: key}
        values[name] = value
    return values


def _optimizer_values(live: Live, pieces: dict[str, Piece]) -> dict[str, Any]:
    groups = live.groups()
    assert live.optimizer is not None
    rest = live.optimizer.state_dict()
    state, saved_groups = rest.pop("state"), rest.pop("param_groups")
    names = {
        number: name
        for group, own in zip(saved_groups, groups, strict=True)
        for number, name in zip(group["params"], own, strict=True)
    }

    def refer(stored: Stored, key: str, value: Any) -> Any:
        parameter = stored.parameter
        if not isinstance(value, torch.Tensor):
            return value
        if isinstance(value, DTensor):
            if value.shape == stored.shape and isinstance(parameter, DTensor):
                pieces[key] = _piece(stored, value.redistribute(placements=parameter.placements))
            else:
                pieces[key] = _whole_piece(value)
        elif isinstance(parameter, DTensor) or not value.dim():
            return value
        elif value.shape == parameter.shape:
            pieces[key] = _piece(stored, value)
        elif parameter.shape == stored.shape:
            return value
        else:
            raise ShardwrightError(
                f"'{key}' has the shape {list(value.shape)}, and belongs to one rank's part of a "
                "sparse table, so it can't be joined. Use an elementwise optimizer for that table."
            )
        return {_REFERENCE: key, "is_sparse": value.is_sparse}

    by_name = {
        name: _walk(state[number], f"optimizer.{name}", functools.partial(refer, live.stored[name]))
        for number, name in names.items()
        if number in state and live.stored[name].is_here
    }
    shared = {
        "groups": [
            {**checkpoint_files.plain_part(group), "params": own}
            for group, own in zip(saved_groups, groups, strict=True)
        ],
        "other_state": {key: value for key, value in state.items() if key not in names},
        "rest": rest,
    }
    _walk(shared, "optimizer", _refuse_split)
    return {"kind": type(live.optimizer).__name__, "state": by_name, **shared}


def _piece(stored: Stored, tensor: torch.Tensor) -> Piece:
    return Piece(stored.local(tensor), stored.shape, stored.box)


def _whole_piece(tensor: torch.Tensor) -> Piece:
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return Piece(tensor.detach(), tuple(tensor.shape), whole_box(tensor.shape))


def _refuse_split(key: str, value: object) -> None:
    if isinstance(value, DTensor):
        raise ShardwrightError(
            f"'{key}' is a DTensor, of which rank 0 has only a part. Store its full_tensor()."
        )


def _is_reference(value: object) -> bool:
    return isinstance(value, dict) and _REFERENCE in value


def _walk(value: Any, key: str, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, dict) and not _is_reference(value):
        return {name: _walk(part, f"{key}.{name}", change) for name, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_walk(part, f"{key}.{at}", change) for at, part in enumerate(value))
    return change(key, value)


def load(folder: Path, live: Live) -> tuple[dict[str, int], dict[str, Any]]:
    """Dropout's state, and the extra. Nothing changes unless all ranks find their parts whole."""

    def check() -> Checkpoint:
        checkpoint = checkpoint_files.read(folder)
        shapes = {id(stored.parameter): stored.shape for stored in live.stored.values()}
        check_model(checkpoint, live.model, shapes)
        for _, entry, stored in _model_tensors(checkpoint, live):
            entry.check(stored.box if stored else whole_box(entry.shape))
        if live.optimizer is not None:
            _saved_groups(checkpoint, live)
            _optimizer_state(checkpoint, live, _check_state)
        return checkpoint

    checkpoint = ranks.together(check)
    ranks.together(lambda: _load_checked(checkpoint, live))
    return checkpoint.values["dropout"], checkpoint.values["extra"]


def check_model(checkpoint: Checkpoint, model: nn.Module, shapes: Mapping[int, Shape]) -> None:
    """Refuse another model. `shapes` has, by id, those of tensors that are only a part."""
    state, saved = _state(model), checkpoint.values["model"]
    problems = []
    if missing := [name for name in state if name not in saved]:
        problems.append(f"it has no {listed(missing)}")
    if unused := [name for name in saved if name not in state]:
        problems.append(f"the model has no place for its {listed(unused)}")
    tied: dict[int, str] = {}
    for name, value in state.items():
        if _is_reference(saved.get(name)) and isinstance(value, torch.Tensor):
            had = checkpoint.tensors[saved[name][_REFERENCE]].shape
            if had != (shape := shapes.get(id(value), tuple(value.shape))):
                problems.append(f"its '{name}' is {list(had)}, and the model's is {list(shape)}")
            if saved[first := tied.setdefault(id(value), name)] != saved[name]:
                problems.append(f"its '{first}' and '{name}' are two tensors, which the model ties")
    if problems:
        raise ShardwrightError(
            f"the checkpoint {checkpoint.folder} is of another model: {'; '.join(problems[:2])}. "
            "Build the model as it was."
        )


def _model_tensors(
    checkpoint: Checkpoint, live: Live
) -> Iterator[tuple[str, Chunked, Stored | None]]:
    seen = set()
    for name, value in _state(live.model).items():
        saved = checkpoint.values["model"][name]
        if _is_reference(saved) and id(value) not in seen and not value.is_meta:
            seen.add(id(value))
            stored = live.stored[live.names[id(value)]] if id(value) in live.names else None
            yield name, checkpoint.tensors[saved[_REFERENCE]], stored


def _saved_groups(checkpoint: Checkpoint, live: Live) -> list[dict[str, Any]]:
    """For each of the optimizer's groups, the saved one with the same parameters."""
    groups, saved = live.groups(), checkpoint.values["optimizer"]
    has = f"the checkpoint {checkpoint.folder} has"
    fix = "Build the optimizer as it was, or pass None to load the weights alone."
    if saved is None:
        raise ShardwrightError(f"{has} no optimizer's state. Pass None to load the weights alone.")
    if saved["kind"] != (kind := type(live.optimizer).__name__):
        raise ShardwrightError(f"{has} the state of {saved['kind']}, not of {kind}. {fix}")
    here = {name for name, stored in live.stored.items() if stored.is_here}
    found, odd = counterparts(groups, saved["groups"], here)
    if odd:
        raise ShardwrightError(f"{has} other parameter groups: they differ in {listed(odd)}. {fix}")
    return found


def _optimizer_state(
    checkpoint: Checkpoint, live: Live, fetch: Callable[[Chunked, Stored, bool], Any]
) -> dict[int, Any]:
    """By each parameter's number. One that never had a gradient may have none."""

    def follow(stored: Stored, _: str, value: Any) -> Any:
        if not _is_reference(value):
            return value
        return fetch(checkpoint.tensors[value[_REFERENCE]], stored, value["is_sparse"])

    saved = checkpoint.values["optimizer"]["state"]
    return {
        number: _walk(saved[name], "", functools.partial(follow, live.stored[name]))
        for number, name in enumerate(name for group in live.groups() for name in group)
        if name in saved and live.stored[name].is_here
    }


def _check_state(entry: Chunked, stored: Stored, _: bool) -> None:
    entry.check(stored.box if entry.shape == stored.shape else whole_box(entry.shape))


def _read_state(entry: Chunked, stored: Stored, is_sparse: bool) -> torch.Tensor:
    if entry.shape != stored.shape:
        whole = entry.read(whole_box(entry.shape), entry.dtype, stored.grid.device)
        return DTensor.from_local(whole, stored.grid.device_mesh)
    local = entry.read(stored.box, entry.dtype, stored.grid.device)
    return stored.like_parameter(local.to_sparse(1) if is_sparse else local)


@torch.no_grad()
def _load_checked(checkpoint: Checkpoint, live: Live) -> None:
    saved, state = checkpoint.values["model"], _state(live.model)
    buffers = set(map(id, live.model.buffers()))
    others = {name: value for name, value in saved.items() if not _is_reference(value)}
    for name, entry, stored in _model_tensors(checkpoint, live):
        if stored:
            entry.fill(stored.local(stored.parameter), stored.box)
        elif id(state[name]) in buffers:
            entry.fill(state[name], whole_box(entry.shape))
        else:
            others[name] = entry.read(whole_box(entry.shape), entry.dtype, _HOST)
    if others:  # modules' extra state, and what their hooks add
        live.model.load_state_dict(others, strict=False)
    if (optimizer := live.optimizer) is None:
        return
    groups, count = [], 0
    for own, group in zip(optimizer.param_groups, _saved_groups(checkpoint, live), strict=True):
        numbers = list(range(count, count := count + len(own["params"])))
        kept = {key: own[key] for key in OWN_SETTINGS if key in own}
        groups.append({**own, **group, **kept, "params": numbers})
    optimizer.state.clear()  # or a device would hold both states for a moment
    saved = checkpoint.values["optimizer"]
    state = saved["other_state"] | _optimizer_state(checkpoint, live, _read_state)
    optimizer.load_state_dict({**saved["rest"], "state": state, "param_groups": groups})


def whole_state_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    """The model's, on the host. The names of a tied weight share one tensor."""

    @functools.cache
    def whole(key: str) -> torch.Tensor:
        entry = checkpoint.tensors[key]
        return entry.read(whole_box(entry.shape), entry.dtype, _HOST)

    return {
        name: whole(value[_REFERENCE]) if _is_reference(value) else value
        for name, value in checkpoint.values["model"].items()
    }
