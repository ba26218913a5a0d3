"""Makes any optimizer's step on split parameters mean what it means on one device.

DTensor gets elementwise steps right by itself. But it leaves a norm as each rank's own term, which
`float()` then takes for the whole, and it refuses some in-place ops. Optimizers that may do either
step under a mode that completes every reduction, and runs a refused op on whole tensors.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import optim
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from costmodel.errors import ShardwrightError
from executor import local_steps
from executor.parameters import is_staged, was_replaced
from planner import torch_internals
from planner.graph import map_leaves

_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)
# DTensor may apply global indices to a local part.
_INDEXED_WRITES = (torch.Tensor.__setitem__, torch.Tensor.index_put_)


class _AsOnOneDevice(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.has_diverged = False
        # Copies that stand where one device has a view: by storage, each with its base.
        self._false_views: dict[int, tuple[DTensor, DTensor, tuple[int, int]]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        split: list[DTensor] = []
        map_leaves(split.append, (tuple(args), kwargs), DTensor)
        if not split:
            return func(*args, **(kwargs or {}))
        run = self._on_whole_tensors if func in _INDEXED_WRITES else self._on_parts
        result = run(func, tuple(args), kwargs or {}, split)
        for tensor in split:
            if found := self._false_views.get(_local_storage(tensor)):
                self.has_diverged |= _versions(*found[:2]) != found[2]
        return result

    def _on_parts(
        self, func: Any, args: Any, kwargs: dict[str, Any], split: Sequence[DTensor]
    ) -> Any:
        try:
            result = map_leaves(_completed, func(*args, **kwargs), DTensor)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return self._on_whole_tensors(func, args, kwargs, split)
        map_leaves(functools.partial(self._note_if_copied, split[0]), result, DTensor)
        return result

    def _note_if_copied(self, operand: DTensor, result: DTensor) -> None:
        """DTensor redistributes silently where a view can't keep the split."""
        is_view = torch_internals.base(result) is torch_internals.base(operand)
        if is_view and _local_storage(result) != _local_storage(operand):
            self._note_false_view(result, operand)

    def _note_false_view(self, view: DTensor, base: DTensor) -> None:
        self._false_views[_local_storage(view)] = view, base, _versions(view, base)

    def _on_whole_tensors(
        self, func: Any, args: Any, kwargs: dict[str, Any], split: Sequence[DTensor]
    ) -> Any:
        wholes = {id(tensor): tensor.full_tensor().detach().clone() for tensor in split}
        args, kwargs = map_leaves(lambda tensor: wholes[id(tensor)], (args, kwargs), DTensor)
        result, mesh = func(*args, **kwargs), split[0].device_mesh
        for tensor in split:
            if torch_internals.version(wholes[id(tensor)]):
                tensor.copy_(DTensor.from_local(wholes[id(tensor)], mesh))
        originals = {torch_internals.storage_id(wholes[id(tensor)]): tensor for tensor in split}

        def distributed(whole: torch.Tensor) -> DTensor:
            original = originals.get(torch_internals.storage_id(whole))
            if original is not None and whole is wholes[id(original)]:
                return original
            tensor = DTensor.from_local(whole, mesh)
            if original is not None:
                self._note_false_view(tensor, original)
            return tensor

        return map_leaves(distributed, result, torch.Tensor)


def _local_storage(tensor: DTensor) -> int:
    with torch.no_grad():
        return torch_internals.storage_id(tensor.to_local())


def _versions(view: DTensor, base: DTensor) -> tuple[int, int]:
    return torch_internals.version(view), torch_internals.version(base)


def _completed(tensor: DTensor) -> DTensor:
    # One axis at a time, or DTensor logs advice that the user can't follow.
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            held = tensor.placements
            tensor = tensor.redistribute(placements=[*held[:axis], Replicate(), *held[axis + 1 :]])
    return tensor


def _check_for_stages(optimizer: optim.Optimizer) -> None:
    cause = f"{type(optimizer).__name__} sees only one stage's parameters under this plan"
    if isinstance(optimizer, optim.LBFGS):
        raise ShardwrightError(f"{cause}, and needs them all. Pass stages=1.")
    if not type(optimizer).__module__.startswith("torch.optim"):
        warnings.warn(
            f"{cause}. If it joins figures of several, as a global norm does, pass stages=1.",
            stacklevel=1,
        )


@functools.cache
def watch_optimizers() -> None:
    """From now on, for every optimizer in this process."""
    entered: dict[optim.Optimizer, _AsOnOneDevice] = {}

    def before(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if any(map(was_replaced, parameters)):  # it would find no gradients, and train nothing
            raise ShardwrightError(
                "this optimizer holds the parameters that the model had before parallelize. "
                "Create it afterwards, from parallel.parameters()."
            )
        if type(optimizer) not in _ELEMENTWISE and any(map(is_staged, parameters)):
            _check_for_stages(optimizer)
        if optimizer in entered or not any(isinstance(p, DTensor) for p in parameters):
            return
        if type(optimizer) in _ELEMENTWISE:
            local_steps.before_step(optimizer)
        else:
            entered[optimizer] = _AsOnOneDevice().__enter__()

    def after(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
        if type(optimizer) in _ELEMENTWISE:
            local_steps.after_step(optimizer)
        if mode := entered.pop(optimizer, None):
            mode.__exit__(None, None, None)
            if mode.has_diverged:
                raise ShardwrightError(
                    f"{type(optimizer).__name__} wrote to a view that a split tensor can't have, "
                    "or to the tensor under it, and the other missed the write. Work on the "
                    "tensor in its own shape."
                )

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
