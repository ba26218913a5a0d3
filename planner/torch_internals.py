"""Every private torch API that planning uses, so that a new torch release breaks one file."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _python_dispatch, _pytree

flatten = _pytree.tree_flatten
flatten_with_paths = _pytree.tree_flatten_with_path
unflatten = _pytree.tree_unflatten
Overload = torch._ops.OpOverload
DispatchMode = _python_dispatch.TorchDispatchMode
Packet = torch._ops.OpOverloadPacket
untraced = disable_proxy_modes_tracing
unobserved = _python_dispatch._disable_current_modes
real_tensors = unset_fake_temporarily

MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def fake_tensors(like: Sequence[tuple[Sequence[int], torch.dtype, bool]]) -> list[torch.Tensor]:
    """CPU tensors with these shapes, dtypes and `requires_grad`, and no memory."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        return [torch.empty(shape, dtype=dtype, requires_grad=grad) for shape, dtype, grad in like]


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this one for a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: torch.Tensor) -> int:
    """A count that every in-place change raises."""
    return 0 if tensor.is_inference() else tensor._version


def tensor_tables(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The dictionaries in which a module keeps its own tensors."""
    return {"parameter": module._parameters, "buffer": module._buffers, "attribute": vars(module)}


def has_gradient_hooks(holder: nn.Module | torch.Tensor) -> bool:
    if isinstance(holder, nn.Module):
        return bool(holder._backward_hooks or holder._backward_pre_hooks)
    return bool(holder._backward_hooks or holder._post_accumulate_grad_hooks)


@dataclass(frozen=True)
class Schema:
    name: str  # `linear` for aten ops, `library.op` for others
    arguments: tuple[str, ...]
    types: tuple[str, ...]
    defaults: Mapping[str, Any]
    written: tuple[str, ...]
    returns_written: tuple[bool, ...]  # for each result, whether it is a written argument
    positional: tuple[str, ...]  # the arguments that need no keyword
    returns_one_tensor: bool


@functools.cache
def schema(op: Overload) -> Schema:
    def is_written(argument: Any) -> bool:
        return argument.alias_info is not None and argument.alias_info.is_write

    arguments = op._schema.arguments
    return Schema(
        name=op._schema.name.removeprefix("aten::").replace("::", "."),
        arguments=tuple(argument.name for argument in arguments),
        types=tuple(str(argument.type) for argument in arguments),
        defaults={argument.name: argument.default_value for argument in arguments},
        written=tuple(argument.name for argument in arguments if is_written(argument)),
        returns_written=tuple(is_written(result) for result in op._schema.returns),
        positional=tuple(argument.name for argument in arguments if not argument.kwarg_only),
        returns_one_tensor=[str(result.type) for result in op._schema.returns] == ["Tensor"],
    )


def overload_name(op: Overload) -> str:
    return str(op._overloadname)


def as_overload(op: object) -> Overload | None:
    """An overload of a `torch.ops` entry or of a `torch.library.custom_op`."""
    if isinstance(op, Packet):
        return as_overload(getattr(op, op.overloads()[0]))
    op = getattr(op, "_opoverload", op)
    return op if isinstance(op, Overload) else None


@contextlib.contextmanager
def intercept_functions(handler: Callable[..., Any]) -> Iterator[None]:
    """Send `autograd.Function.apply` to `handler(cls, original, args, kwargs)`.

    The hook sits below `Function.apply`, so it also catches an `apply` that was bound earlier.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(cls, super(base, cls).apply, args, kwargs)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        del base.apply


def expression(size: int | torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """A size as a sympy expression, or the plain number that it is."""
    return size if isinstance(size, int) else size.node.expr


def shape_conditions(tensor: torch.Tensor) -> Callable[[], list[Any]]:
    """A function that lists all that a trace has assumed so far about its symbolic sizes."""
    environment: Any = tensor.fake_mode.shape_env  # type: ignore[attr-defined]

    def conditions() -> list[Any]:
        deferred = [
            check.expr
            for checks in environment.deferred_runtime_asserts.values()
            for check in checks
        ]
        return [guard.expr for guard in environment.guards] + deferred

    return conditions
