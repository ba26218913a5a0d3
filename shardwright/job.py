"""`Job`: what the command needs to know about a model to plan, verify and train it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from costmodel.errors import ShardwrightError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Job:
    """A model and how to train it, for `shardwright plan`, `verify` and `train`.

    model: a function that builds the model.
    batch: an example of the global batch: a tensor, a tuple or a mapping.
    data: a function that returns an iterable of global batches. It is called once per epoch.
    optimizer: a function from parameters to an optimizer.
    loss_fn: the loss of a model that returns predictions, called with the output and the target.
    eval_data: a function that returns the global batches on which `train` evaluates.
    """

    model: Callable[[], torch.nn.Module]
    batch: Any
    data: Callable[[], Iterable[Any]] | None = None
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer] | None = None
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None
    eval_data: Callable[[], Iterable[Any]] | None = None

    def __post_init__(self) -> None:
        import torch

        # A module is callable too, but calling it runs it.
        if isinstance(self.model, torch.nn.Module) or not callable(self.model):
            raise _not_a_function("model", self.model, "lambda: Net()")
        for name, example in (
            ("data", "lambda: DataLoader(dataset, batch_size=8)"),
            ("optimizer", "lambda parameters: torch.optim.AdamW(parameters)"),
            ("loss_fn", "torch.nn.functional.cross_entropy"),
            ("eval_data", "lambda: DataLoader(held_out, batch_size=8)"),
        ):
            value = getattr(self, name)
            if value is not None and not callable(value):
                raise _not_a_function(name, value, example)
        if not isinstance(self.batch, torch.Tensor | tuple | list | Mapping):
            raise ShardwrightError(
                "a Job's batch must be an example batch: a tensor, a tuple or a mapping, "
                f"not a {type(self.batch).__name__}."
            )


def _not_a_function(name: str, value: object, example: str) -> ShardwrightError:
    return ShardwrightError(
        f"a Job's {name} must be a function, not a {type(value).__name__}. "
        f"For example: {name}={example}"
    )
