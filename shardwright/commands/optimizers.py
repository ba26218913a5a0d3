"""Builds the optimizer that `train` uses, and tells which kind the memory estimate must count."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from executor.init.parameters import are_alike
from executor.launch.failures import user_code
from shardwright.job import Job

# For a Job without an optimizer. The learning rates are low enough for pretrained weights.
DEFAULTS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-4),
    "sgd": functools.partial(torch.optim.SGD, lr=1e-2),
    "momentum": functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=1e-5),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=1e-4),
}
# Multi-tensor kernels. For the other kinds they would take a temporary copy of all parameters.
FASTER = {"adamw": {"fused": True}, "sgd": {"foreach": True}, "momentum": {"foreach": True}}


def build_optimizer(
    job: Job, parameters: Iterable[torch.nn.Parameter], kind: str, groups: Sequence[Any] = ()
) -> torch.optim.Optimizer:
    """The Job's optimizer, or else the default of that `kind`, with any `groups`."""
    held = list(parameters)
    faster = FASTER.get(kind, {}) if are_alike(held) else {}
    with user_code("building the optimizer"):
        optimizer = (
            job.optimizer(held) if job.optimizer else DEFAULTS[kind](groups or held, **faster)
        )
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ShardwrightError(
            f"the Job's optimizer function returned a {type(optimizer).__name__}. "
            "It must return a torch.optim.Optimizer."
        )
    return optimizer


def is_fused(job: Job, model: torch.nn.Module, has_offload: bool = False) -> bool:
    """Whether training's AdamW will be the fused one, told before the model is distributed."""
    if job.optimizer:
        groups = build_optimizer(job, model.parameters(), "adamw").param_groups
        return all(group.get("fused") for group in groups)
    return not has_offload and not any(map(torch.is_complex, model.parameters()))


def optimizer_kind(job: Job, model: torch.nn.Module) -> str:
    """Maps the Job's optimizer to the `optimizer` option that keeps as much state per weight.

    It takes one step on a dummy parameter, and counts the state tensors of that parameter's shape.
    """
    parameters = list(model.parameters())
    optimizer = build_optimizer(job, parameters, "adamw")
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not held <= set(map(id, parameters)):
        raise ShardwrightError(
            "the Job's optimizer holds tensors that it wasn't given, so the model wouldn't train. "
            "Build it from its argument: optimizer=lambda parameters: SGD(parameters, lr=0.1)"
        )
    stand_in = torch.nn.Parameter(torch.ones(2, 2))
    stand_in.grad = torch.ones(2, 2)
    settings = max(
        optimizer.param_groups, key=lambda group: sum(p.numel() for p in group["params"])
    )
    make: Callable[..., torch.optim.Optimizer] = type(optimizer)
    try:
        trial = make([{**settings, "params": [stand_in]}])
        trial.step()
    except Exception:  # it needs a closure, sparse gradients or arguments of its own
        return "adamw"
    copies = sum(
        isinstance(value, torch.Tensor) and value.shape == stand_in.shape
        for value in trial.state[stand_in].values()
    )
    name = type(optimizer).__name__
    if copies > 2:
        warnings.warn(
            f"{name} keeps {copies} tensors for each weight, but the memory estimate counts 2.",
            stacklevel=2,
        )
    if copies == 1:
        return name.lower() if name.lower() in ("rmsprop", "adagrad") else "momentum"
    return "adamw" if copies else "sgd"
