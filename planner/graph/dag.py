"""The captured forward pass: a DAG of pure ops (`Op`) over immutable tensors (`Value`)."""

import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch

from costmodel.layout import Layout, Shape, local_elements
from planner import torch_internals
from planner.graph import kinds
from planner.graph.fusion import Fused
from planner.graph.symbolic import PerShape, Symbolic, concrete, tape_of

_ALWAYS_LIVE = frozenset((*kinds.SINKS, kinds.PARAMETER, kinds.INPUT))
_PLAIN = frozenset((int, bool, str, type(None), torch.dtype, Symbolic))
_COMPARABLE = (torch.device, bytes, range)


@dataclass(frozen=True, eq=False)
class Value:
    """One tensor of the graph: its global shape and dtype. Values compare by identity."""

    shape: Shape
    dtype: torch.dtype
    requires_grad: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def widening(self) -> int:
        """2 for a 16-bit float and 1 for float32: the growth of a gradient reduced in float32."""
        return max(1, 4 // self.dtype.itemsize)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def local_bytes(self, layout: Layout, mesh: Shape) -> int:
        """The size of the tensor's largest shard, in this layout on a mesh of this shape."""
        return local_elements(self.shape, layout, mesh) * self.dtype.itemsize


@dataclass(frozen=True)
class Autograd:
    """Which of an op's inputs get gradients, and which inputs and outputs it saves for backward.

    The sets hold positions. `other_saved_bytes` counts what else is saved, such as a dropout mask.
    """

    differentiable: frozenset[int] = frozenset()
    saved_inputs: frozenset[int] = frozenset()
    saved_outputs: frozenset[int] = frozenset()
    other_saved_bytes: int = 0


class Signature:
    """An interned cache key, shared by ops with equal kinds, arguments, shapes and dtypes."""

    def __init__(self, op: "Op") -> None:
        self._args = op.args  # an object is known by its id, so it must stay alive
        names = tuple(name for name, arg in op.args.items() if isinstance(arg, Value))
        self.tensor_names = names if len(names) == len(op.inputs) else None  # unless in lists


_signatures: "weakref.WeakValueDictionary[Hashable, Signature]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Op:
    """One node of the graph: the call `target(**args)`, with a `Value` in `args` for each tensor.

    Sources (parameters, inputs) and sinks (the loss, buffer updates) have no `target`, and their
    `key` says which they are. `module` and `source` are the module path and line that made the
    call.
    """

    name: str
    kind: str
    target: Callable[..., Any] | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    outputs: tuple[Value, ...] = ()
    key: Any = None  # a parameter's or buffer's name, an input's position, a constant's tensor
    module: str = ""
    source: str = ""
    grad_enabled: bool = True
    is_view: bool = False
    is_random: bool = False
    own_backward: bool = False  # written by the user, so perhaps not linear in the gradient
    is_inserted: bool = False  # not the model's own: for mixed precision or micro-batches
    on_host: bool = False
    uploaded_as: torch.dtype | None = None  # for an offloaded parameter: its copy on the device
    sums_in_half: bool = False  # a master weight or its cast, under reduce_dtype="bf16"
    is_eager: bool = False  # the model's own Python runs it, on every rank
    autograd: Autograd = Autograd()

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(leaves(self.args, Value))

    @functools.cached_property
    def signature(self) -> Signature:
        place = self.on_host, self.uploaded_as
        flags = self.grad_enabled, self.is_view, place, self.is_eager, self.sums_in_half
        key = self.kind, self.target, _freeze(self.args), _freeze(self.outputs), flags
        if found := _signatures.get(key):
            return found
        tape = tape_of(key)
        table: MutableMapping[Hashable, Signature] = tape.interned if tape else _signatures
        return table.get(key) or table.setdefault(key, Signature(self))

    @property
    def summed_dtype(self) -> torch.dtype:
        """That in which a parameter's gradient is summed over its replicas."""
        return torch.bfloat16 if self.sums_in_half else self.output.dtype

    def twin(self, inputs: tuple[Value, ...], **fields: Any) -> "Op":
        """A copy of this op on other `inputs` of the same shapes, with new output Values.

        It is much faster than constructing an Op. `fields` may change only what the signature
        doesn't cover, such as the name.
        """
        if (names := self.signature.tensor_names) is None:
            args = self.args_with(inputs)
        else:
            args = {**self.args}
            for at, name in enumerate(names):
                args[name] = inputs[at]
        outputs = tuple([Value(x.shape, x.dtype, x.requires_grad) for x in self.outputs])
        twin, state = object.__new__(Op), {**vars(self), **fields}
        state["args"], state["inputs"], state["outputs"] = args, inputs, outputs
        object.__setattr__(twin, "__dict__", state)
        return twin

    def args_with(self, operands: Iterable[Any]) -> dict[str, Any]:
        """The op's keyword arguments, with `operands` in the places of its inputs."""
        return with_leaves(self.args, Value, operands)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_for_micro_batches(self) -> bool:
        """Whether the micro-batch rewrite added this op."""
        return self.name.startswith(kinds.FOR_MICRO_BATCHES)

    def arg(self, name: str, default: Any = None) -> Any:
        """The named argument. If it wasn't passed: the ATen schema's default, or `default`."""
        if name in self.args:
            return self.args[name]
        overload = getattr(self.target, "overload", self.target)
        if isinstance(overload, torch_internals.Overload):
            return torch_internals.schema(overload).defaults.get(name, default)
        return default

    def __str__(self) -> str:
        return describe(self.kind, self.module, self.source, self.name)


def describe(kind: str, module: str, source: str, name: str = "") -> str:
    """Names an op in an error message, with its module and source line."""
    where = f"in module '{module}'" if module else "in the model's top module"
    return f"{kind}{f' ({name})' if name else ''} {where}{f', at {source}' if source else ''}"


def map_leaves(function: Callable[[Any], Any], tree: Any, of: type | tuple[type, ...]) -> Any:
    """Applies `function` to each object of type `of` in nested lists, tuples and dicts."""
    if isinstance(tree, of):
        return function(tree)
    if type(tree) in _PLAIN:
        return tree
    if isinstance(tree, dict):
        return {key: map_leaves(function, item, of) for key, item in tree.items()}
    if isinstance(tree, list) or type(tree) is tuple:
        items = [map_leaves(function, item, of) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def leaves(tree: Any, of: type) -> list[Any]:
    """The objects of type `of` in nested lists, tuples and dicts, in order."""
    if isinstance(tree, of):
        return [tree]
    found: list[Any] = []
    if isinstance(tree, (dict, list)) or type(tree) is tuple:
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, of):
                found.append(item)
            elif type(item) not in _PLAIN:
                found += leaves(item, of)
    return found


def with_leaves(tree: Any, of: type, replacements: Iterable[Any]) -> Any:
    """A copy of a nested container whose objects of type `of` are `replacements`, in order."""
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), tree, of)


def result_tensors(result: Any) -> list[torch.Tensor]:
    """Flattens what a kernel returns into a list of tensors, in the order of `Op.outputs`."""
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in result_tensors(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def _freeze(tree: Any) -> Hashable:
    kind: Any = type(tree)
    if kind is Value:
        return tree.shape, tree.dtype, tree.requires_grad
    if kind in _PLAIN:
        return kind, tree
    if isinstance(tree, dict):
        return (*tree, *map(_freeze, tree.values()))
    if isinstance(tree, (list, tuple)):
        return (kind, *map(_freeze, tree))
    if isinstance(tree, (float, complex, np.generic)):
        return kind, repr(tree)  # 0.0 equals -0.0, and NaN differs from itself
    # A user's object may equal one that behaves otherwise, and its hash may fail.
    return (kind, tree) if isinstance(tree, _COMPARABLE) else id(tree)


class Use(NamedTuple):
    """One consumer of a tensor: input number `position` of `op`."""

    op: Op
    position: int


@dataclass(frozen=True)
class Span:
    """The ops and tensors of one call of a pinned module, or of a function wrapped by `shard`.

    `strategy` is the one given to `shard`, or None where the `pins` option gives it.
    """

    name: str
    strategy: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    op_names: frozenset[str]


def live_ops(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Dead code elimination: keeps the sinks, the ops they need, and all parameters and inputs."""
    needed: set[Value] = set()
    live = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs) or op.kind in _ALWAYS_LIVE:
            needed.update(op.inputs)
            live.append(op)
    return tuple(reversed(live))


class Graph:
    """A forward pass: its live ops in execution order, with each tensor's producer and uses.

    A training step runs it `micro_batches` times. Backward is not in it: autograd derives that.
    """

    def __init__(
        self, ops: Sequence[Op], spans: Sequence[Span] = (), micro_batches: int = 1
    ) -> None:
        self.spans, self.micro_batches = tuple(spans), micro_batches
        # In a compiled graph: the ops that may be compiled together, and those that share kernels.
        self.segments: Mapping[Op, int] = {}
        self.fused: Mapping[Op, Fused] = {}
        self.producer = {value: op for op in ops for value in op.outputs}
        self.ops = live_ops(ops)

        uses: dict[Value, list[Use]] = {}
        for op in self.ops:
            for position, value in enumerate(op.inputs):
                uses[value].append(tuple.__new__(Use, (op, position)))  # twice as fast as Use()
            for value in op.outputs:
                uses[value] = []
        self.uses = uses

        self._with_gradient: set[Value] = set()
        self._with_backward: set[Op] = set()
        for op in reversed(self.ops):
            is_root = op.kind == kinds.LOSS or (
                op.kind in (kinds.SEND, kinds.SEED) and op.autograd.differentiable
            )
            if is_root or not self._with_gradient.isdisjoint(op.outputs):
                self._with_backward.add(op)
                for position in op.autograd.differentiable:
                    self._with_gradient.add(op.inputs[position])

    @functools.cached_property
    def dag(self) -> "nx.DiGraph[Op]":
        dag: nx.DiGraph[Op] = nx.DiGraph()
        dag.add_nodes_from(self.ops)
        dag.add_edges_from((self.producer[x], op) for op in self.ops for x in op.inputs)
        return dag

    @functools.cached_property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(op.output.shape for op in self.of_kind(kinds.INPUT))

    def concrete(self) -> "Graph":
        """A copy in which each symbolic size is its value for the current batch."""
        return Graph(*concrete((self.ops, self.spans)), self.micro_batches)

    def of_kind(self, kind: str) -> list[Op]:
        return list(self._by_kind.get(kind, ()))

    @functools.cached_property
    def _by_kind(self) -> dict[str, list[Op]]:
        found: dict[str, list[Op]] = {}
        for op in self.ops:
            found.setdefault(op.kind, []).append(op)
        return found

    @functools.cached_property
    def is_partly_eager(self) -> bool:
        return any(op.is_eager for op in self.ops)

    def gets_gradient(self, value: Value) -> bool:
        return value in self._with_gradient

    def runs_backward(self, op: Op) -> bool:
        return op in self._with_backward

    def returns_gradient(self, use: Use) -> bool:
        return use.position in use.op.autograd.differentiable and use.op in self._with_backward

    def downstream_of(self, kind: str) -> set[Op]:
        """All ops of this kind, and every op that depends on one of them."""
        found, reached = set[Op](), set[Value]()
        for op in self.ops:
            if op.kind == kind or not reached.isdisjoint(op.inputs):
                found.add(op)
                reached.update(op.outputs)
        return found

    @functools.cached_property
    def weights(self) -> frozenset[Value]:
        """The parameters, and the tensors computed from them without the batch, such as casts."""
        weights, batched = set[Value](), set[Value]()
        for op in self.ops:
            if not batched.isdisjoint(op.inputs) or op.kind in (
                kinds.INPUT,
                kinds.ROWS,
                kinds.RECEIVE,
            ):
                batched.update(op.outputs)
            elif op.kind == kinds.PARAMETER or not weights.isdisjoint(op.inputs):
                weights.update(op.outputs)
        return frozenset(weights)

    @functools.cached_property
    def weight_families(self) -> dict[Value, int]:
        """Numbers `weights`, so that a parameter and all derived from it share a number."""
        families: dict[Value, int] = {}
        weights, count = self.weights, 0
        for first in self.ops:
            if first.kind == kinds.PARAMETER and first.outputs[0] not in families:
                pending = list(first.outputs)
                while pending:
                    if (value := pending.pop()) in weights and value not in families:
                        families[value], op = count, self.producer[value]
                        pending += op.inputs + op.outputs
                        for user, _ in self.uses[value]:
                            pending += user.outputs
                count += 1
        return families

    def is_narrowed_weight(self, value: Value) -> bool:
        """Whether this is mixed precision's 16-bit copy of a float32 master weight."""
        op = self.producer[value]
        return op.is_inserted and value.dtype.itemsize == 2 and value in self.weights

    def has_sparse_gradient(self, op: Op) -> bool:
        """Whether `op` is an embedding weight whose gradients are all from sparse lookups."""
        if op.kind != kinds.PARAMETER:
            return False
        uses = [use for use in self.uses[op.output] if self.returns_gradient(use)]
        return bool(uses) and all(
            use.position == 0 and use.op.arg("sparse") is True for use in uses
        )

    @property
    def fingerprint(self) -> str:
        """A SHA-256 of the ops at the current sizes, to check that ranks and plan files agree."""
        return self._fingerprint.get()

    @functools.cached_property
    def _fingerprint(self) -> PerShape[str]:
        ops = self.ops
        return PerShape(lambda _: _digest(ops), self.input_shapes)


def _digest(ops: Sequence[Op]) -> str:
    # Plan files hold it, so the text stays the repr of a list of (name, producers, call).
    calls: dict[Signature, str] = {}
    names: dict[Value, str] = {}
    lines = []
    for op in ops:
        name = repr(op.name)
        for value in op.outputs:
            names[value] = name
        call = calls.get(op.signature) or calls.setdefault(op.signature, repr(_printable(op)))
        lines.append(f"({name}, [{', '.join(map(names.__getitem__, op.inputs))}], {call})")
    return hashlib.sha256(f"[{', '.join(lines)}]".encode()).hexdigest()


def _printable(op: Op) -> object:
    args = torch_internals.flatten(dict(op.args))[0]
    if op.kind == kinds.LOOP and (body := getattr(op.target, "body", ())):
        args = [_digest(body)]
    return op.outputs, [arg for arg in args if isinstance(arg, int | float | str)]
