"""Lets torch's elementwise optimizers work on each rank's own parts, without DTensor's dispatch.

Their state stays DTensors. Only the lists of tensors that they hand to their kernels change.
"""

from typing import Any

import torch
from torch import optim
from torch.distributed.tensor import DTensor

from executor.grid import is_our_mesh
from executor.torch_internals import distributed_like, local_tensor, see_kernel_operands


def before_step(optimizer: optim.Optimizer) -> None:
    if not optimizer.defaults.get("differentiable") and not torch.compiler.is_compiling():
        see_kernel_operands(optimizer, _make_local)


def after_step(optimizer: optim.Optimizer) -> None:
    see_kernel_operands(optimizer, None)
    if type(optimizer) is optim.SGD:  # it files its state again, under the tensors in those lists
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if isinstance(parameter, DTensor):
                filed = optimizer.state.pop(local_tensor(parameter), {})
                for name, local in filed.items():
                    state = distributed_like(parameter, local)
                    optimizer.state[parameter][name] = state


def _make_local(lists: list[list[Any]]) -> None:
    """The first list has the parameters, and the others their gradients and states."""
    columns = [column for column in lists if column]
    for parameter, *others in zip(*columns, strict=True):
        split = [other for other in others if isinstance(other, DTensor)]
        if isinstance(parameter, DTensor):
            is_alike = all(other.placements == parameter.placements for other in split)
            if not (is_alike and is_our_mesh(parameter.device_mesh)):
                return
    for column in columns:
        column[:] = [local_tensor(x) if isinstance(x, DTensor) else x for x in column]
