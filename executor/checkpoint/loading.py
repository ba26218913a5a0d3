"""Loads a checkpoint under any plan. Nothing changes until all ranks have verified their chunks."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from costmodel.errors import ShardwrightError
from costmodel.layout import Shape
from executor.checkpoint import file_format
from executor.checkpoint.file_format import Checkpoint, Chunked
from executor.checkpoint.saving import REFERENCE, TrainingState, is_reference, model_state, walk
from executor.comm import ranks
from executor.comm.boxes import whole_box
from executor.init.checkpoint_keys import listed
from executor.init.weight_files import LazyTensor
from executor.tensors.sharded import ShardedTensor
from executor.tensors.sharding import replicated_on
from executor.tensors.shards import History, Shards
from executor.tensors.stored import Stored
from planner.capture.state.slots import assign

# Settings that aren't loaded, since the optimizer's implementation depends on the hardware at hand.
OWN_SETTINGS = ("fused", "foreach", "capturable", "param_names")

_HOST = torch.device("cpu")

Fetch = Callable[[Chunked, Stored | None, Mapping[str, Any]], Any]


def load(folder: Path, training: TrainingState) -> dict[str, Any]:
    """Loads the model and optimizer in place, and returns `extra`. Call it on every rank."""

    def check() -> Checkpoint:
        checkpoint = file_format.read(folder)
        shapes = {identity: tuple(stored.shape) for identity, stored in training.stored.items()}
        check_model(checkpoint, training.model, shapes)
        for _, entry, stored in _model_tensors(checkpoint, training):
            _check(entry, stored, {})
        _others(checkpoint, training, _check)
        return checkpoint

    checkpoint = ranks.together(check)
    return ranks.together(lambda: _load_checked(checkpoint, training))


def check_model(checkpoint: Checkpoint, model: nn.Module, shapes: Mapping[int, Shape]) -> None:
    """Refuses a checkpoint of another model. `shapes` has global shapes, by tensor `id`."""
    updated = checkpoint.values["updated"]["buffers"]  # forward may have made or resized them
    apart = {*updated, *checkpoint.values["left_out"]}
    state, saved = (
        {name: value for name, value in each.items() if name not in apart}
        for each in (model_state(model), checkpoint.values["model"])
    )
    problems = []
    if missing := [name for name in state if name not in saved]:
        problems.append(f"it has no {listed(missing)}")
    modules = dict(model.named_modules(remove_duplicate=False))
    homeless = [name for name in updated if name.rpartition(".")[0] not in modules]
    if unused := [name for name in saved if name not in state] + homeless:
        problems.append(f"the model has no place for its {listed(unused)}")
    tied: dict[int, str] = {}
    for name, value in state.items():
        if is_reference(saved.get(name)) and isinstance(value, torch.Tensor):
            had = checkpoint.tensors[saved[name][REFERENCE]].shape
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
    checkpoint: Checkpoint, training: TrainingState
) -> Iterator[tuple[str, Chunked, Stored | None]]:
    seen = set()
    for name, value in model_state(training.model).items():
        if name not in checkpoint.values["updated"]["buffers"] and id(value) not in seen:
            seen.add(id(value))
            if is_reference(saved := checkpoint.values["model"].get(name)):
                yield name, checkpoint.tensors[saved[REFERENCE]], training.stored.get(id(value))


def _others(checkpoint: Checkpoint, training: TrainingState, fetch: Fetch) -> dict[str, Any]:
    """The optimizer's state, the state that forward updates, and `extra`, read with `fetch`."""

    def follow(owner: str | None, _: str, value: Any) -> Any:
        if not is_reference(value):
            return value
        entry = checkpoint.tensors[value[REFERENCE]]
        like = training.runner.stored.get(owner or value["like"])
        is_like = like and like.shape == entry.shape and (owner or not like.is_sparse)
        return fetch(entry, like if is_like else None, value)

    def fetched(value: Any, owner: str | None = None) -> Any:
        return walk(value, "", functools.partial(follow, owner))

    found = {key: fetched(checkpoint.values[key]) for key in ("updated", "extra")}
    if (optimizer := training.optimizer) is None:
        return found
    settings, saved = fetched(_saved_groups(checkpoint, training)), checkpoint.values["optimizer"]
    groups, count = [], 0
    for own, group in zip(optimizer.param_groups, settings, strict=True):
        numbers = list(range(count, count := count + len(own["params"])))
        kept = {key: own[key] for key in OWN_SETTINGS if key in own}
        groups.append({**own, **group, **kept, "params": numbers})
    state = fetched(saved["other_state"]) | {
        number: fetched(saved["state"][name], name)
        for number, name in enumerate(name for group in training.groups() for name in group)
        if name in saved["state"]  # one that never had a gradient may have none
    }
    return found | {"optimizer": {**fetched(saved["rest"]), "state": state, "param_groups": groups}}


def _saved_groups(checkpoint: Checkpoint, training: TrainingState) -> list[dict[str, Any]]:
    """For each of the optimizer's groups, the saved one with the same parameters."""
    groups, saved = training.groups(), checkpoint.values["optimizer"]
    has = f"the checkpoint {checkpoint.folder} has"
    fix = "Build the optimizer as it was, or pass None to load the weights alone."
    if saved is None:
        raise ShardwrightError(f"{has} no optimizer's state. Pass None to load the weights alone.")
    if saved["kind"] != (kind := type(training.optimizer).__name__):
        raise ShardwrightError(f"{has} the state of {saved['kind']}, not of {kind}. {fix}")
    found, odd = _counterparts(groups, saved["groups"])
    if odd:
        raise ShardwrightError(f"{has} other parameter groups: they differ in {listed(odd)}. {fix}")
    return found


def _counterparts(
    groups: Sequence[list[str]], saved: Sequence[dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Matches the optimizer's groups to saved ones. Returns those, or the misplaced names.

    Saved groups with equal settings may have been merged into one.
    """

    def settings(group: Mapping[str, Any]) -> dict[str, str]:
        return {key: repr(x) for key, x in group.items() if key not in ("params", *OWN_SETTINGS)}

    found = []
    for position, names in enumerate(map(set, groups)):
        matches = [x for x in saved if not names.isdisjoint(x["params"])]
        alike = [x for x in matches if settings(x) == settings(matches[0])]
        if odd := names ^ {name for x in alike for name in x["params"]}:
            return [], sorted(odd)
        found.append(alike[0] if alike else saved[position] if len(saved) == len(groups) else {})
    return found, []


def _check(entry: Chunked, like: Stored | None, _: Mapping[str, Any]) -> None:
    entry.check(like.sharding.box(entry.shape) if like else whole_box(entry.shape))


def _read(
    training: TrainingState, entry: Chunked, like: Stored | None, reference: Mapping[str, Any]
) -> Any:
    if like is None:
        mesh = training.runner.mesh
        whole = entry.read(whole_box(entry.shape), entry.dtype, mesh.device)
        history = History(reference.get("like", entry.key))
        return ShardedTensor(Shards(whole, replicated_on(mesh), whole.shape, history))
    device = _HOST if like.sharding.on_host else like.sharding.mesh.device
    local = entry.read(like.sharding.box(entry.shape), entry.dtype, device)
    return like.like_parameter(local.to_sparse(1) if reference.get("is_sparse") else local)


@torch.no_grad()
def _load_checked(checkpoint: Checkpoint, training: TrainingState) -> dict[str, Any]:
    runner, values = training.runner, checkpoint.values
    runner.variants.restore_state(values["updated"]["python"])  # first, as it may still refuse
    state, buffers = model_state(training.model), set(map(id, training.model.buffers()))
    others = {name: value for name, value in values["model"].items() if not is_reference(value)}
    for name, entry, stored in _model_tensors(checkpoint, training):
        if stored:
            stored.write(entry.read(stored.sharding.box(entry.shape), entry.dtype, _HOST))
        elif id(state[name]) in buffers:
            entry.fill(state[name], whole_box(entry.shape))
        else:
            others[name] = entry.read(whole_box(entry.shape), entry.dtype, _HOST)
    if others:  # modules' extra state, and what their hooks add
        training.model.load_state_dict(others, strict=False)
    if training.optimizer is not None:
        training.optimizer.state.clear()  # or a device would hold both states for a moment
    found = _others(checkpoint, training, functools.partial(_read, training))
    if training.optimizer is not None:
        _restore_optimizer(checkpoint, training, found["optimizer"])
    for name, value in found["updated"]["buffers"].items():
        _restore_buffer(training.model, name, value.to(runner.mesh.device))
    runner.updated |= found["updated"]["buffers"].keys()
    runner.dropout.restore(values["dropout"]["seed"], values["dropout"]["steps"])
    return found["extra"]


def _restore_optimizer(
    checkpoint: Checkpoint, training: TrainingState, saved: dict[str, Any]
) -> None:
    """Loads the optimizer's state, and undoes torch's cast of it to each parameter's dtype."""
    assert training.optimizer is not None
    training.optimizer.load_state_dict(saved)
    dtypes = {x.name: entry.dtype for _, entry, x in _model_tensors(checkpoint, training) if x}
    for number, name in enumerate(name for group in training.groups() for name in group):
        state = training.optimizer.state.get(training.runner.stored[name].parameter, {})
        for key, value in saved["state"].get(number, {}).items():
            has_own_dtype = torch.is_tensor(value) and value.dtype != dtypes.get(name)
            if has_own_dtype and torch.is_tensor(state.get(key)) and key != "step":
                state[key] = value.to(state[key].device)


def _restore_buffer(model: nn.Module, name: str, value: torch.Tensor) -> None:
    """Sets a buffer, in place if its shape and dtype allow, since other code may hold it."""
    path, _, key = name.rpartition(".")
    held = getattr(model.get_submodule(path), key, None)
    if isinstance(held, torch.Tensor) and (held.shape, held.dtype) == (value.shape, value.dtype):
        held.copy_(value)
    else:
        assign(model, name, value)


def model_entries(checkpoint: Checkpoint) -> dict[str, LazyTensor | torch.Tensor]:
    """The checkpoint's model state dict, as lazy tensors. A tied weight's names share one."""
    return {
        name: checkpoint.tensors[value[REFERENCE]] if is_reference(value) else value
        for name, value in checkpoint.values["model"].items()
        if is_reference(value) or isinstance(value, torch.Tensor)
    }
