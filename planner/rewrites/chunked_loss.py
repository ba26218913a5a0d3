"""Pattern-matches an output projection whose logits only feed a cross-entropy, and fuses the two.

Between them may lie casts, constant scales, one soft cap, and views that leave the classes alone.
The views move before the projection, and keep their names. A mean becomes a sum over a divisor,
which ordinary ops count from the targets. Anything else stays unfused.

The fused op's name tells its projection and its chunks' size, so a plan's names are enough to fuse
a later capture alike.
"""

import dataclasses
import functools
import random
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from costmodel.cluster import Cluster
from planner.graph import kinds
from planner.graph.dag import Graph, Op, Value
from planner.graph.probe import probe
from planner.options import RANDOM, Options, matches
from planner.rewrites.no_match import NoMatch
from planner.rules import factors_of
from planner.rules.chunked_loss import ChunkedLoss
from planner.rules.losses import CLASS_LOSSES, MEAN, NONE, SUM
from planner.sharding.loss_pricing import chunk_rows

aten = torch.ops.aten

_PROJECTIONS = ("linear", "matmul", "mm")
_COPIES = ("to", "clone", "alias")
_SWAPS = ("transpose", "permute", "mT", "swapaxes", "swapdims", "movedim", "moveaxis")
_VIEWS = (*kinds.RESHAPES, *_SWAPS, "slice", "narrow", "contiguous")
_NAME = re.compile(r"(.*):chunks_of_(\d+)_([^:]*#\d+)$")
_LEAST_WIDENING = 4  # narrower logits are no larger than the activations of an MLP


def _require(condition: object) -> None:
    if not condition:
        raise NoMatch


def with_chunked_losses(graph: Graph, names: Iterable[str]) -> Graph:
    """Fuses the losses that a plan with these op names has fused, where this graph allows it."""
    parts = (_NAME.match(name) for name in names if ":chunks_of_" in name)
    return chunk_losses(graph, {f"{x[1]}:{x[3]}": int(x[2]) for x in parts if x})


def chunk_losses(graph: Graph, rows: Mapping[str, int]) -> Graph:
    """`rows` has the tokens in a chunk, by the name of each projection to fuse."""
    heads = [x for x in _heads(graph) if x.projection.name in rows] if rows else []
    if not heads:
        return graph
    fused = {head.loss: head.fused(rows[head.projection.name]) for head in heads}
    ops = [new for op in graph.ops for new in fused.get(op, [op])]
    return Graph(ops, graph.spans)


def fusable(graph: Graph) -> Collection[str]:
    """The names of the projections that can be fused."""
    return {head.projection.name for head in _heads(graph)}


def views_of_features(graph: Graph) -> Iterator[Op]:
    """The views just before each fused loss. To a pin, their names may mean views of the logits."""
    for op in graph.of_kind(kinds.CHUNKED_LOSS):
        while (op := graph.producer[op.inputs[0]]).kind in _VIEWS:
            yield op


def worth_chunking(graph: Graph, cluster: Cluster, options: Options) -> dict[str, int]:
    """The `rows` of `chunk_losses`, for the unpinned losses whose logits outgrow a chunk."""
    draws, found = random.Random(f"chunks {options.seed or 0}"), {}
    memory_bytes = options.memory_bytes or cluster.device.memory_bytes
    for head in _heads(graph) if not options.conventions or options.conventions.chunks_loss else ():
        tokens = head.loss.inputs[1].elements
        if options.mode == RANDOM:
            rows = max(1, tokens // draws.choice([2, 5, 9])) * draws.randrange(2)
        elif head.classes < _LEAST_WIDENING * head.projection.inputs[0].shape[-1]:
            rows = 0
        else:
            rows = chunk_rows(head.fused(tokens)[-1], cluster.device, memory_bytes)
            # A loss for each token pays a fourth matmul, so it must save more.
            least = rows * (4 if head.loss.arg("reduction") == NONE else 1)
            rows *= tokens > least * cluster.devices
        if rows and not _is_pinned(graph, options, head.ops):
            found[head.projection.name] = rows
    return found


def _is_pinned(graph: Graph, options: Options, ops: Collection[Op]) -> bool:
    keys = [pin.key for pin in options.parsed_pins if ":" in pin.key]
    in_span = any(op.name in span.op_names for span in graph.spans for op in ops)
    return in_span or any(matches(op.name, key) for key in keys for op in ops)


def _heads(graph: Graph) -> Iterator["_Head"]:
    for op in graph.ops:
        if op.kind in CLASS_LOSSES:
            try:
                yield _Head(graph, op)
            except NoMatch:
                continue


class _Head:
    """Matches the ops from a projection to this loss, or raises `NoMatch`."""

    def __init__(self, graph: Graph, loss: Op) -> None:
        scores, target = loss.inputs[:2]
        _require(len(loss.inputs) == 2 and not target.dtype.is_floating_point)
        _require(scores.rank == target.rank + 1 > 1 and scores.elements)
        self.loss, self.ops = loss, [loss]
        while self.ops[0].kind not in _PROJECTIONS:
            _require(self.ops[0] is loss or len(self.ops[0].inputs) == 1)
            value = self.ops[0].inputs[0]
            _require(len(graph.uses[value]) == 1 and value.requires_grad == scores.requires_grad)
            # Unscaled gradients would underflow in float16.
            _require(value.dtype.is_floating_point and value.dtype != torch.float16)
            self.ops.insert(0, graph.producer[value])
        self.projection, *between, _ = self.ops
        _require(all(x.grad_enabled == loss.grad_enabled and not x.own_backward for x in self.ops))
        # The fused op would skip a rounding to 16 bits.
        halves = [x.output.dtype == torch.bfloat16 for x in self.ops]
        _require(halves[0] or not any(halves))
        features, weight, *bias = self.projection.inputs
        self.classes = self.projection.output.shape[-1]
        _require(weight.rank == 2 and weight in graph.weights and features.rank > 1)
        _require(self.classes > 1 and all(x.shape == (self.classes,) for x in bias))

        self._views: list[tuple[Op, int]] = []  # each with its result's dimension of the classes
        self._dim, self._scale = features.rank - 1, 1.0
        self._cap: float | None = None
        self._is_normalised = False
        for op in between:
            self._follow(op)
        _require(self._dim == 1 and self._is_normalised == (loss.kind != "cross_entropy_loss"))

    def _follow(self, op: Op) -> None:
        if op.kind in _VIEWS:
            factors = factors_of(op)
            own = factors.operands[0][self._dim]
            _require(own and own in factors.results[0] and set(own) <= set(factors.splittable))
            self._dim = factors.results[0].index(own)
            self._views.append((op, self._dim))
        elif op.kind not in _COPIES:
            _require(not self._is_normalised)
            if op.kind in ("log_softmax", "_log_softmax"):
                _require(op.arg("dim") % op.output.rank == self._dim)
                self._is_normalised = True
            elif op.kind == "tanh":
                _require(self._cap is None)
                self._cap = 1.0
            else:
                self._multiply(op)

    def _multiply(self, op: Op) -> None:
        by = op.arg("other")
        _require(op.kind in ("mul", "div") and op.arg("rounding_mode") is None)
        _require(type(by) in (int, float) and by)
        by = by if op.kind == "mul" else 1 / by
        if self._cap is None:
            self._scale *= by
        else:
            self._cap *= by

    def fused(self, rows: int) -> list[Op]:
        """The ops that take the loss's place. The last is the fused one."""
        loss, projection, ops = self.loss, self.projection, list[Op]()
        (features, weight, *bias), target = projection.inputs, loss.inputs[1]
        width = features.shape[-1]
        for view, dim in self._views:
            shape = (*view.output.shape[:dim], width, *view.output.shape[dim + 1 :])
            call, args = view.target, {**view.args, "self": features}
            if view.kind in kinds.RESHAPES:
                call, args = aten.reshape.default, {"self": features, "shape": list(shape)}
            elif view.kind in ("slice", "narrow") and shape == features.shape:
                continue  # it may name the classes' count
            like = (Value(shape, features.dtype),)
            features = _append(ops, dataclasses.replace(view, target=call, args=args, outputs=like))

        dtypes = [projection.output.dtype, loss.output.dtype, torch.float32]
        wide, reduction = functools.reduce(torch.promote_types, dtypes), loss.arg("reduction")
        kernel = ChunkedLoss(
            rows,
            self.classes,
            self._dim,
            projection.kind != "linear",
            self._scale,
            self._cap,
            loss.arg("ignore_index"),
            loss.arg("label_smoothing", 0.0),
            loss.output.dtype,
            wide,
        )
        args = {
            "input": features,
            "weight": weight,
            "bias": next(iter(bias), None),
            "target": target,
            "divisor": self._count(ops, wide) if reduction == MEAN else None,
            "reduction": NONE if reduction == NONE else SUM,
        }
        module, _, own = projection.name.rpartition(":")
        fused = dataclasses.replace(
            loss,
            name=f"{module}:chunks_of_{rows}_{own}",
            kind=kinds.CHUNKED_LOSS,
            target=kernel,
            args=args,
            module=projection.module,
        )
        return [*ops, dataclasses.replace(fused, autograd=probe(fused)[0])]

    def _count(self, ops: list[Op], dtype: torch.dtype) -> Value:
        """Adds the ops that count the targets that aren't ignored."""
        loss, (module, _, own) = self.loss, self.loss.name.rpartition(":")

        def add(kind: str, target: Callable[..., Any], like: Value, /, **args: Any) -> Value:
            op = Op(f"{module}:{kind}_for_{own}", kind, target, args, (like,))
            return _append(ops, dataclasses.replace(op, module=loss.module, source=loss.source))

        target = loss.inputs[1]
        if target.dtype != torch.int64:  # as bytes, -100 would equal class 156
            wide = Value(target.shape, torch.int64)
            target = add("to", aten.to.dtype, wide, self=target, dtype=wide.dtype)
        flags = Value(target.shape, torch.bool)
        flags = add("ne", aten.ne.Scalar, flags, self=target, other=loss.arg("ignore_index"))
        return add("sum", aten.sum.default, Value((), dtype), self=flags, dtype=dtype)


def _append(ops: list[Op], op: Op) -> Value:
    autograd, (requires_grad,) = probe(op)
    output = dataclasses.replace(op.output, requires_grad=requires_grad)
    ops.append(dataclasses.replace(op, outputs=(output,), autograd=autograd))
    return output
