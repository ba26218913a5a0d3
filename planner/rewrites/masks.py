"""Takes dense masks out of attention: by `is_causal=True`, by no mask, or else by a formula.

Under export, libraries always build a dense mask, which rules out flash attention. For each batch,
only the vectors of the mask's formula are computed, on the host, and they tell which kernel fits.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from planner import torch_internals
from planner.graph import kinds
from planner.graph.dag import Graph, Op, Value
from planner.graph.probe import probe
from planner.graph.symbolic import PerShape
from planner.rewrites.attention_matching import Attention, Mask, find_attention
from planner.rewrites.mask_formulas import is_matrix
from planner.rules.kernels.attention_masked import MaskedAttention
from planner.rules.kernels.attention_masks import (
    Density,
    Interval,
    bounds,
    density,
    tile_intervals,
    tile_side,
    visible,
    with_positions,
)

_MOST_ELEMENTS = 2**26
_ANY_INTEGER = 2**40
_MODEL_OPS = ("matmul", "softmax", "tanh", "max", "amax")  # those that a plan's `model_ops` lists


class Form(enum.Enum):
    CAUSAL = enum.auto()
    FULL = enum.auto()
    FORMULA = enum.auto()
    DENSE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Pattern:
    """What one batch's mask allows. Batches of one form share a graph, priced for the first."""

    form: Form
    density: Any = dataclasses.field(default=Density, compare=False)  # call it to get it


class MaskReader:
    """Finds the Pattern of each of a graph's attention masks, for each batch."""

    def __init__(self, graph: Graph) -> None:
        self.masks = tuple(dict.fromkeys(each.mask for each in find_attention(graph)))
        needed = {graph.producer[vector] for mask in self.masks for vector in mask.vectors}
        for op in reversed(graph.ops):
            if op in needed:
                needed.update(graph.producer[value] for value in op.inputs)
        ops = [op for op in graph.ops if op in needed]
        self.inputs = tuple(op.key for op in ops if op.kind == kinds.INPUT)
        self._evaluator = PerShape(functools.partial, _evaluate, ops, self.masks)
        self._last: tuple[object, list[torch.Tensor], tuple[Pattern, ...]] = None, [], ()

    def patterns(self, tensors: Sequence[torch.Tensor | None]) -> tuple[Pattern, ...]:
        """Each mask's pattern for a global batch. None or a meta tensor has unknown contents."""
        given = {i: x.cpu() for i in self.inputs if (x := tensors[i]) is not None and not x.is_meta}
        evaluate = self._evaluator.get()
        if len(given) < len(self.inputs):
            return evaluate(given)
        evaluated, contents, _ = self._last
        if evaluated is not evaluate or not all(map(torch.equal, contents, given.values())):
            self._last = evaluate, [tensor.clone() for tensor in given.values()], evaluate(given)
        return self._last[2]


def _evaluate(
    ops: Sequence[Op], masks: Sequence[Mask], inputs: dict[int, torch.Tensor]
) -> tuple[Pattern, ...]:
    known: dict[Value, torch.Tensor | None] = {}
    with torch_internals.unobserved(), torch.no_grad():
        for op in ops:
            result = None
            if op.kind == kinds.INPUT:
                result = inputs.get(op.key)
            elif op.kind == kinds.CONSTANT:
                result = None if op.key.is_meta else op.key.cpu()
            elif op.target and len(op.outputs) == 1 and not (op.is_random or op.own_backward):
                result = _call(op, [known[value] for value in op.inputs])
            known |= dict.fromkeys(op.outputs, result)
        return tuple(_pattern(mask, [known[x] for x in mask.vectors]) for mask in masks)


def _call(op: Op, tensors: list[torch.Tensor | None]) -> torch.Tensor | None:
    """The op's result, unless an operand is unknown or it would be costly."""
    assert op.target is not None
    result, most = op.output, max((value.elements for value in op.inputs), default=0)
    is_outer = len(tensors) > 1 and result.rank > 2 and is_matrix(result) and result.elements > most
    is_large = not op.is_view and result.elements > _MOST_ELEMENTS
    if is_outer or is_large or any(tensor is None for tensor in tensors):
        return None
    try:
        found = op.target(**op.args_with(tensors))
    except (RuntimeError, IndexError):  # bad input: the step itself will name the op
        return None
    return found if isinstance(found, torch.Tensor) else None


def _pattern(mask: Mask, found: list[Any]) -> Pattern:
    is_known = all(vector is not None for vector in found) and mask.queries * mask.keys > 0
    if mask.formula is None:
        return Pattern(_dense_form(mask, found[0]) if is_known else Form.DENSE)
    vectors = with_positions(found, torch.arange(mask.queries), mask.keys) if is_known else []
    vectors = [x[:1] if (x == x[:1]).all() else x for x in vectors]  # most samples share theirs
    if vectors and mask.suits_sdpa:
        if _bounds(mask, vectors, lambda x: (x.amin(2, True), x.amax(2, True)))[0].all():
            return Pattern(Form.FULL)
        if mask.queries == mask.keys and _is_causal(mask, vectors):
            return Pattern(Form.CAUSAL)
    if mask.suits_formula and (mask.zeroes_empty_rows or (vectors and _all_see(mask, vectors))):
        return Pattern(Form.FORMULA, functools.partial(_density, mask, found))
    return Pattern(Form.DENSE)


def _dense_form(mask: Mask, dense: torch.Tensor) -> Form:
    if dense.all():
        return Form.FULL
    is_square = mask.queries == mask.keys > 1 and dense.shape[-2:] == (mask.keys, mask.keys)
    is_causal = is_square and (dense == dense.new_ones(dense.shape[-2:]).tril()).all()
    return Form.CAUSAL if is_causal else Form.DENSE


def _bounds(mask: Mask, vectors: list[torch.Tensor], of_keys: Any) -> Interval:
    """The formula's bounds for each query, over the keys whose interval `of_keys` gives."""
    return bounds(mask.formula, [of_keys(x) if x.shape[2] > 1 else (x, x) for x in vectors])


def _is_causal(mask: Mask, vectors: list[torch.Tensor]) -> bool:
    def so_far(vector: torch.Tensor) -> Interval:
        return vector.cummin(2).values.mT, vector.cummax(2).values.mT

    def later(vector: torch.Tensor) -> Interval:
        low, high = so_far(vector.flip(2))
        return low.flip(1)[:, 1:], high.flip(1)[:, 1:]

    but_last = [x[:, :-1] if x.shape[1] > 1 else x for x in vectors]
    return _bounds(mask, vectors, so_far)[0].all() and not _bounds(mask, but_last, later)[1].any()


def _all_see(mask: Mask, vectors: list[torch.Tensor]) -> bool:
    """Whether each query sees the first key, the last, or the one at its own position."""
    own = torch.arange(mask.queries).clamp(max=mask.keys - 1)
    keys = torch.stack([own * 0, own, own * 0 + mask.keys - 1], 1)
    tried = [x[:, 0, keys] if x.shape[2] > 1 else x for x in vectors]
    return bool(visible(mask.formula, tried).any(2).all())


def _density(mask: Mask, found: list[torch.Tensor | None]) -> Density:
    def extreme(value: Value, sign: int) -> torch.Tensor:
        return torch.tensor(sign > 0 if value.dtype == torch.bool else sign * _ANY_INTEGER)

    def tiled(sign: int) -> list[torch.Tensor]:
        pairs = zip(found, mask.vectors, strict=True)
        own = [extreme(value, sign) if x is None else x for x, value in pairs]
        vectors = with_positions(own, torch.arange(mask.queries), mask.keys)
        return [tile_intervals(vector, tile_side(mask.keys))[sign > 0] for vector in vectors]

    with torch_internals.unobserved():
        own = density(mask.formula, list(zip(tiled(-1), tiled(1), strict=True)))
    return own._replace(hidden=0.0) if any(x is None for x in found) else own


def simplify_attention(graph: Graph, patterns: dict[Mask, Pattern]) -> Graph:
    """Rewrites attention to take no dense mask, and keys and values that are not repeated.

    A fused op has the name of the last op that it replaces, and the others' names as its key.
    """
    if all(pattern.form is Form.DENSE for pattern in patterns.values()):
        return graph
    densities = {mask: pattern.density() for mask, pattern in patterns.items()}
    replaced = {
        each.last: _rewritten(graph, each, patterns[each.mask].form, densities[each.mask])
        for each in find_attention(graph)
        if patterns[each.mask].form is not Form.DENSE
    }
    return Graph([new for op in graph.ops for new in replaced.get(op, [op])], graph.spans)


def _rewritten(graph: Graph, found: Attention, form: Form, share: Density) -> list[Op]:
    op, casts = found.last, list[Op]()
    key, value = _unrepeated(graph, found.key, casts), _unrepeated(graph, found.value, casts)
    is_broadcast = found.query.rank < 3 or found.query.shape[-3] == 1  # so it has no groups
    if is_broadcast or not (key and value and key.shape[:-1] == value.shape[:-1]):
        key, value, casts = found.key, found.value, []
    is_grouped = key is not found.key
    key = _cast(found.key_cast, key, casts) if found.key_cast else key
    args: dict[str, Any] = {"query": found.query, "key": key, "value": value}
    target: Callable[..., Any]
    if form is Form.FORMULA:
        args |= {"mask": found.mask.formula, "vectors": list(found.mask.vectors)}
        args |= {"sinks": found.sinks, "scale": found.scale, "cap": found.cap}
        kind, target = kinds.MASKED_ATTENTION, MaskedAttention(share)
    else:
        args = {**args, "scale": found.scale} if found.inner else {**op.args, **args}
        args |= {"attn_mask": None, "is_causal": form is Form.CAUSAL}
        args |= {"enable_gqa": True} if is_grouped else {}
        kind, target = kinds.ATTENTION, torch.ops.aten.scaled_dot_product_attention.default
    if kind == op.kind:
        return [*casts, dataclasses.replace(op, args=args)]
    names = tuple(each.name for each in found.inner if each.kind in _MODEL_OPS)
    op = dataclasses.replace(op, kind=kind, target=target, args=args, key=names)
    return [*casts, dataclasses.replace(op, autograd=probe(op)[0])]


def _cast(cast: Op, value: Value, ops: list[Op]) -> Value:
    """Adds a copy of the op `cast` that casts `value` instead, and returns its output."""
    output = dataclasses.replace(cast.output, shape=value.shape)
    ops.append(dataclasses.replace(cast, args={**cast.args, "self": value}, outputs=(output,)))
    return output


def _unrepeated(graph: Graph, heads: Value, ops: list[Op]) -> Value | None:
    """Matches GQA's `repeat_kv`, and returns the keys or values before their heads' repetition."""
    cast = graph.producer[heads]
    if cast.is_inserted and len(graph.uses[heads]) == 1:
        original = _unrepeated(graph, cast.inputs[0], ops)
        return original and _cast(cast, original, ops)
    chain = [heads]
    for allowed in (kinds.RESHAPES, ("expand",), kinds.RESHAPES):
        op = graph.producer[chain[-1]]
        if op.kind not in allowed or op.inputs[0].requires_grad != heads.requires_grad:
            return None
        chain.append(op.inputs[0])
    _, grouped, single, original = chain
    if original.rank != 4 or grouped.rank != 5:
        return None
    batch, count, *rest = original.shape
    group = grouped.shape[2]
    shapes = [(batch, count * group, *rest), (batch, count, group, *rest), (batch, count, 1, *rest)]
    return original if shapes == [heads.shape, grouped.shape, single.shape] else None
