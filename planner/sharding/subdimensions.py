"""Sharding propagation: follows the batch, heads, sequence and reshaped dimensions through ops.

A sub-dimension is part of a dimension that a reshape splits off, as heads are of the hidden size.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable

from costmodel.layout import Placement
from planner.graph.dag import Graph, Op, Value
from planner.graph.kinds import ATTENTIONS, BOUNDARY, CHUNKED_LOSS, EMBEDDING, EXPERT, INPUT
from planner.recent import graph_cache
from planner.rules import factors_of
from planner.rules.attention import QUERIES, QUERY_HEADS
from planner.rules.factors import UNEVEN, Factors
from planner.sharding.expert_splits import expert_splits
from planner.sharding.strategies import (
    REPLICATED,
    Option,
    option_at,
    partial_options,
    placements,
    routed_options,
)

# A factor of uneven work is dealt to the devices in so many rounds, each of one stripe a device.
# The busiest then has under 1/64 more than the mean.
STRIPES = 64

Marks = dict[Op, frozenset[Option]]
# An option, and the shards that it makes, by position among the op's operands and then results.
_Split = tuple[frozenset[Option], tuple[tuple[int, Placement], ...]]


@graph_cache(maxsize=65536)
def _split(factors: Factors, option: Option, plain_too: bool) -> _Split:
    held = enumerate(placements(factors, option))
    shards = ((at, x) for at, x in held if x.is_shard and (plain_too or x.outer > 1))
    return frozenset([option]), tuple(shards)


@graph_cache(maxsize=65536)
def _split_at(factors: Factors, position: int, shard: Placement, plain_too: bool) -> _Split | None:
    """The option that gives this shard to the op's tensor at `position`, with all its shards."""
    option = option_at(factors, (*factors.operands, *factors.results)[position], shard)
    return option and _split(factors, option, plain_too)


def spread(graph: Graph, seeds: Iterable[tuple[Op, Option]], *, plain_too: bool = True) -> Marks:
    """Propagates the seeds' shardings both ways, and returns each op's options that match.

    Without `plain_too`, only shards of inner sub-dimensions propagate.
    """
    marks: Marks = defaultdict(frozenset)
    seen: defaultdict[Placement, set[Value]] = defaultdict(set)
    pending = [(op, _split(factors_of(op), option, plain_too)) for op, option in seeds]
    while pending:
        op, (option, shards) = pending.pop()
        known = marks.get(op)
        if known and option <= known:
            continue
        marks[op] = known | option if known else option
        tensors = op.inputs + op.outputs
        for position, shard in shards:
            value, visited = tensors[position], seen[shard]
            if value in visited:
                continue
            visited.add(value)
            if position < len(op.inputs):
                maker = graph.producer[value]
                at = len(maker.inputs) + maker.outputs.index(value)
                if found := _split_at(factors_of(maker), at, shard, plain_too):
                    pending.append((maker, found))
            for user, at in graph.uses[value]:
                is_done = user is op and at == position
                if not is_done and (found := _split_at(factors_of(user), at, shard, plain_too)):
                    pending.append((user, found))
    return marks


@graph_cache(maxsize=16384)
def _cutting(factors: Factors) -> tuple[Option, ...]:
    """The op's options that shard an inner sub-dimension of one of its tensors."""
    options = map(Option, factors.splittable)
    return tuple(option for option in options if _split(factors, option, False)[1])


def _options(op: Op, cuts: Iterable[Option], partial: Iterable[bool]) -> tuple[Option, ...]:
    """The op's options on one axis. `cuts` reached it, and `partial` operands may be Partial."""
    factors, may_be = factors_of(op), tuple(partial)
    # Parameters are stored as DTensors, which have only plain shards.
    splits = {o for o in cuts if op.kind == INPUT or op.target}
    splits.update(map(Option, factors.splittable))
    if (skew := factors.rule.skew) and skew[0] in factors.splittable:
        splits.add(Option(skew[0], STRIPES))
    sums = [o for o in partial_options(factors) if any(may_be[at] for at in o.partial)]
    is_float = not op.outputs or all(x.dtype.is_floating_point for x in op.inputs + op.outputs)
    splits.update(routed_options(factors, splits))
    return REPLICATED, *sorted(splits), *(sums if is_float else ())


def batch_rows(graph: Graph) -> int | None:
    """The batch size: the first dimension of the first input that isn't a scalar."""
    return next((op.output.shape[0] for op in graph.of_kind(INPUT) if op.output.rank), None)


def batch_marks(graph: Graph) -> Marks:
    """Each op's options that split the batch."""
    rows = batch_rows(graph)
    inputs = [op for op in graph.of_kind(INPUT) if op.output.shape[:1] == (rows,)]
    seeds = [(op, Option("d0")) for op in inputs if "d0" in factors_of(op).splittable]
    for op in graph.of_kind(BOUNDARY):  # an input of a module that eager code calls
        for user, at in graph.uses[op.output] if op.output.rank else ():
            if found := _split_at(factors_of(user), at, Placement(0), True):
                seeds += [(user, option) for option in found[0]]
    return spread(graph, seeds)


class Subdimensions:
    """Each op's options on one mesh axis, and which of them split the batch, heads and so on."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        seeds = [(op, option) for op in graph.ops for option in _cutting(factors_of(op))]
        cuts = spread(graph, seeds, plain_too=False)
        self.options: dict[Op, tuple[Option, ...]] = {}
        self._labels: dict[Hashable, tuple[str, ...]] = {}
        may_be_partial: set[Value] = set()
        shared: dict[Hashable, tuple[tuple[Option, ...], bool]] = {}
        is_partial = may_be_partial.__contains__
        for op in graph.ops:
            key = (op.signature, cuts.get(op), *map(is_partial, op.inputs))
            found = shared.get(key)
            if found is None:
                factors = factors_of(op)
                options = _options(op, cuts[op], map(is_partial, op.inputs))
                sums = any(o.partial for o in options) or factors.summed & {*factors.splittable}
                found = shared[key] = options, bool(sums)
            self.options[op] = found[0]
            if found[1]:
                may_be_partial.update(op.outputs)

    @functools.cached_property
    def batch(self) -> Marks:
        return batch_marks(self.graph)

    @functools.cached_property
    def heads(self) -> Marks:
        """Options that split heads: in a matmul of two activations, the other batch dimensions."""
        seeds, weights = [], self.graph.weights
        for op in self.graph.ops:
            if len(op.inputs) > 1 and weights.isdisjoint(op.inputs[:2]) and factors_of(op).flops:
                if (factors := factors_of(op)).rule.routes:  # its second operand is only indices
                    continue
                tensors = (*factors.operands[:2], factors.results[0])
                seeds += [
                    (op, option)
                    for option in self.options[op]
                    if option not in self.batch[op]
                    and all(factors.locate(dims, option.factor) for dims in tensors)
                ]
        return spread(self.graph, seeds)

    @functools.cached_property
    def query_heads(self) -> Marks:
        """Options that split the query heads within a GQA group, replicating its KV head."""
        ops = [op for op in self.graph.ops if op.kind in ATTENTIONS]
        options = Option(QUERY_HEADS), Option(UNEVEN)
        return spread(self.graph, [(op, o) for op in ops for o in options if o in self.options[op]])

    @functools.cached_property
    def sequence(self) -> Marks:
        """Options that split the sequence, traced from the ops before and after attention."""
        graph, seeds = self.graph, []
        for op in graph.ops:
            is_written_out = op.kind == "matmul" and op.output.rank == 4 and self.heads.get(op)
            if op.kind in ATTENTIONS:
                seeds += [(op, option) for option in self.options[op] if option.factor == QUERIES]
            if op.kind in ATTENTIONS or is_written_out:
                maker = graph.producer[op.inputs[0]]
                made = maker, len(maker.inputs) + maker.outputs.index(op.inputs[0])
                for near, at in (made, *graph.uses[op.output]):
                    rows = Placement((near.inputs + near.outputs)[at].rank - 2)
                    if found := _split_at(factors_of(near), at, rows, True):
                        seeds += [(near, option) for option in found[0]]
        return spread(graph, seeds)

    @functools.cached_property
    def residual(self) -> Marks:
        """Options that split the features of the residual stream, traced from the embeddings."""
        seeds = []
        for op in self.graph.of_kind(EMBEDDING):
            found = _split_at(factors_of(op), len(op.inputs), Placement(op.output.rank - 1), True)
            seeds += [(op, option) for option in found[0]] if found else []
        return spread(self.graph, seeds)

    @functools.cached_property
    def experts(self) -> Marks:
        return spread(self.graph, expert_splits(self.graph).items())

    @functools.cached_property
    def _named(self) -> dict[str, Marks]:
        return {
            "batch": self.batch,
            EXPERT: self.experts,
            "head": self.heads,
            "query head": self.query_heads,
            "sequence": self.sequence,
        }

    def meaning(self, op: Op) -> Hashable:
        """A cache key, equal for ops that have the same options with the same labels."""
        weights = map(self.graph.weights.__contains__, op.inputs)
        named = [marks.get(op) for marks in self._named.values()]
        return (op.signature, self.options[op], *named, *weights)

    def splits_weight(self, op: Op, option: Option) -> bool:
        held = placements(factors_of(op), option)
        return any(
            value in self.graph.weights and value.rank > 1 and placement.is_shard
            for value, placement in zip(op.inputs, held, strict=False)
        )

    def labels(self, op: Op, options: tuple[Option, ...], mesh: tuple[int, ...]) -> tuple[str, ...]:
        """What each axis splits, such as `batch` or `column`. Plan files store these words."""
        key = self.meaning(op), options, mesh
        return self._labels.get(key) or self._labels.setdefault(key, self._words(op, options, mesh))

    def _words(self, op: Op, options: tuple[Option, ...], mesh: tuple[int, ...]) -> tuple[str, ...]:
        begins: dict[tuple[str, int], Option] = {}  # for an axis nested in an earlier one
        words = []
        for option, parts in zip(options, mesh, strict=True):
            routed, option = option.routed, option._replace(routed=())
            base = option if option in self.options[op] else begins.get(option[:2], option)
            begins[option.factor, option.outer * parts] = base
            if routed:
                begins[routed[0], routed[1] * parts] = Option(routed[0])
            words.append(self._label(op, base) + f"+{EXPERT}" * bool(routed))
        return tuple(words)

    def _label(self, op: Op, option: Option) -> str:
        if not option.factor:
            return "partial" if option.partial else "whole"
        for word, marks in self._named.items():
            if option in marks[op]:
                return word
        summed = option.factor in factors_of(op).summed
        if self.splits_weight(op, option):
            return "row" if summed and op.kind != CHUNKED_LOSS else "column"
        held = placements(factors_of(op), option)
        return "sum" if summed else f"dim {next(p.dim for p in reversed(held) if p.is_shard)}"
