"""The private APIs of DTensor and of torch's optimizers that a step uses, for speed."""

from collections.abc import Callable
from typing import Any

import torch


def local_tensor(distributed: Any) -> torch.Tensor:
    """A DTensor's own tensor. Its public methods take many times as long."""
    local: torch.Tensor = distributed._local_tensor
    return local


def distributed_like(distributed: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor that is laid out as another, from a part of the same shape, strides and dtype."""
    result: torch.Tensor = type(distributed)(local, distributed._spec, requires_grad=False)
    return result


def see_kernel_operands(optimizer: Any, see: Callable[[list[list[Any]]], None] | None) -> None:
    """Have one of torch's optimizers show `see` its lists for each group, once they are filled."""
    vars(optimizer).pop("_init_group", None)
    if see and (fill := getattr(optimizer, "_init_group", None)):

        def fill_and_show(group: Any, *lists: list[Any]) -> Any:
            result = fill(group, *lists)
            see(list(lists))
            return result

        optimizer._init_group = fill_and_show
