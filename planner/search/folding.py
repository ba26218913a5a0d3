"""Folds a graph: ops in the same place of repeated blocks become one node, with one strategy."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from costmodel.mesh import Mesh
from planner.graph.blocks import repeated_blocks
from planner.graph.dag import Op, Value
from planner.graph.edges import Edge, carried, op_of
from planner.graph.kinds import PARAMETER
from planner.graph.order import prefetch_units, running_order
from planner.search.checkpointing import Checkpointing, Level
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.footprint import footprint
from planner.sharding.pins import Demands
from planner.sharding.pricing import CostKey
from planner.sharding.saved_tensors import EdgeTraits
from planner.sharding.strategies import Strategy
from planner.step.prefetch import can_prefetch

Consumer = tuple[int, int]  # a node, and a position among its inputs


class OpState(NamedTuple):
    """An op under one level of activation checkpointing."""

    cost_key: CostKey
    is_dropped: bool  # its results are freed after forward
    is_repeated: bool  # it runs again in backward


class EdgeState(NamedTuple):
    """An edge under one level of activation checkpointing."""

    traits: EdgeTraits
    is_dropped: bool
    is_first: bool  # it starts from the tensor that an op made, not from a view or a reshard


class Multiplicity(NamedTuple):
    """How many of the model's ops or edges a folded one stands for."""

    total: int
    overlapped: int  # whose collectives, if they are a weight's, can overlap with compute
    before_peak_op: int  # whose saved tensors are still live in the peak op's backward
    before_largest_unit: int  # and in the largest prefetch unit's
    reducing: int  # whose gradient's reduce-scatter is in flight in the largest unit
    regathering: int  # whose all-gather for backward is


@dataclass
class FoldedTensor:
    """The tensors that go from one output of a node to the same consumers."""

    producer: int
    output: int
    consumers: tuple[Consumer, ...]
    values: list[Value] = field(default_factory=list)
    # By consumer (None for the edge to the consumers' shared layout), and by state at each level.
    edges: defaultdict[tuple[Consumer | None, tuple[EdgeState, ...]], list[Edge]] = field(
        default_factory=lambda: defaultdict(list)
    )


class FoldedGraph:
    """An abridged graph at one count of micro-batches, grouped into nodes and folded tensors.

    Each op stands for `copies` of the model's. It also finds the two moments of backward at which
    memory is likely to peak: the `peak_op`, which needs the most on top of what forward saved
    (usually the loss), and the prefetch unit with the most weights and gradients in flight.
    """

    def __init__(
        self,
        analysis: GraphAnalysis,
        copies: Mapping[Op, int],
        levels: Sequence[Level],
        demands: Demands,
        overlaps: bool,
    ) -> None:
        self.analysis, self.graph, self.copies = analysis, (graph := analysis.graph), copies
        self.count, self.demands, self._overlaps = graph.micro_batches, demands, overlaps
        self.levels = [Checkpointing(analysis, level) for level in levels]  # the fastest first
        self.nodes = self._nodes()
        self.node_of = {op: node for node, ops in enumerate(self.nodes) for op in ops}
        self._order, self._units = running_order(graph), prefetch_units(graph)
        self.peak_op = self._peak_op()
        last = self._order.index(self.peak_op) if self.peak_op else len(self._order)
        self._after_peak_op = set(self._order[last + 1 :])
        self.learned = graph.downstream_of(PARAMETER)  # these run on one micro-batch at a time
        self._largest_unit, self._largest_repeats = self._find_largest_unit()
        self._peak_multiples: dict[frozenset[str], float] = {}
        self.states = list(map(self._op_states, self.nodes))
        self.tensors = self._tensors()

    def multiplicity(self, members: Iterable[Op | Edge]) -> Multiplicity:
        return Multiplicity(*map(sum, zip(*map(self._multiplicity, members), strict=True)))

    def most_coalesced(self, edges: list[Edge]) -> int:
        """The most weights that could share an all-gather with these edges; 0 without prefetch."""
        if carried(edges[0]) not in self.graph.weights or not self.multiplicity(edges).overlapped:
            return 0
        units = (self._units.get(op_of(self.graph, edge), 0) for edge in edges)
        return max(1, *(self._weights_used[unit] for unit in units))

    def stays_put(self, value: Value) -> bool:
        """Also true of a master weight that is only cast. Its 16-bit copy is cheaper to reshard."""
        (user, _), *others = self.graph.uses[value]
        is_cast = not others and bool(user.outputs) and self.graph.is_narrowed_weight(user.output)
        is_free = self.demands.keys().isdisjoint([user, self.graph.producer[value]])
        is_master = self.graph.producer[value].kind == PARAMETER
        return (is_master and is_cast and is_free) or self.analysis.stays_put(value)

    def peak_op_bytes(self, strategy: Strategy, mesh: Mesh) -> float:
        """What the peak op's backward allocates: a multiple of its gradients' size.

        The multiple is measured once for each set of split factors, since footprints are slow.
        """
        assert self.peak_op is not None
        op, split = self.peak_op, frozenset(option.factor for option in strategy.options) - {""}
        size = sum(
            op.inputs[at].local_bytes(strategy.inputs[at], mesh.shape)
            for at in op.autograd.differentiable
        )
        if split not in self._peak_multiples:
            found = footprint(self.analysis.cost_keys[op], strategy, mesh)
            self._peak_multiples[split] = 4 * found.backward_bytes // max(size, 1) / 4
        return size * self._peak_multiples[split]

    def _nodes(self) -> list[list[Op]]:
        places = {
            op: (kind, position)
            for kind, group in enumerate(repeated_blocks(self.graph))
            for ops in group.values()
            for position, op in enumerate(ops)
        }
        subdims, groups = self.analysis.subdims, defaultdict[Hashable, list[Op]](list)
        for op in self.graph.ops:
            marks = frozenset(subdims.batch[op]), frozenset(subdims.heads[op])
            groups[places.get(op, op), subdims.options[op], marks, self.demands.get(op)].append(op)
        return list(groups.values())

    @functools.cached_property
    def _weights_used(self) -> Counter[int]:
        weights = self.graph.weights
        users = (op for op in self._order if weights.isdisjoint(op.outputs))
        return Counter(self._units[op] for op in users for x in op.inputs if x in weights)

    def _multiplicity(self, member: Op | Edge) -> Multiplicity:
        op = member if isinstance(member, Op) else op_of(self.graph, member)
        copies, unit = self.copies[op], self._units.get(op, 0)
        overlaps = self._overlaps and unit > 0 and not op.on_host
        if overlaps and not isinstance(member, Op):
            overlaps = can_prefetch(self.graph, {}, member)
        after = unit - self._largest_unit  # of a repeated unit, the last copy counts
        return Multiplicity(
            copies,
            copies * overlaps,
            copies * (op not in self._after_peak_op),
            copies * (after <= 0) - (after == 0),
            overlaps and after in (0, 1),
            overlaps and after == (0 if self._largest_repeats else -1),
        )

    def _find_largest_unit(self) -> tuple[int, bool]:
        """Its number, and whether it stands for several."""
        sizes, repeated = Counter[int](), set()
        for op, unit in self._units.items():
            if op.kind == PARAMETER and unit:
                sizes[unit] += op.output.elements
                repeated |= {unit} if self.copies[op] > 1 else set()
        largest = max(
            reversed(sizes),
            key=lambda at: 2 * (sizes[at] + sizes[at + 1]) + sizes[at - (at not in repeated)],
            default=0,
        )
        return largest, largest in repeated

    def _peak_op(self) -> Op | None:
        graph, saved = self.graph, self.levels[0].saved_tensors.charged_outputs

        def size(values: Iterable[Value]) -> int:
            return sum(x.elements * x.dtype.itemsize for x in values if x not in graph.weights)

        ops = [op for op in self._order if op.target and not op.is_view and graph.runs_backward(op)]
        held = itertools.accumulate(
            self.copies[op] * size(itertools.compress(op.outputs, saved(op))) for op in ops
        )
        needs = {op: before + 2 * size(op.inputs) for op, before in zip(ops, held, strict=True)}
        return max(reversed(ops), key=needs.__getitem__, default=None)

    def _op_states(self, ops: list[Op]) -> list[tuple[tuple[OpState, ...], Multiplicity]]:
        """Groups a node's ops by their state at each level. The first block's may differ."""
        alike: defaultdict[tuple[OpState, ...], list[Op]] = defaultdict(list)
        for op in ops:
            pairs = ((level.cost_keys[op], level.recomputation) for level in self.levels)
            alike[tuple(OpState(key, op in x.dropped, op in x.repeated) for key, x in pairs)] += [
                op
            ]
        return [(states, self.multiplicity(members)) for states, members in alike.items()]

    def _tensors(self) -> list[FoldedTensor]:
        graph, found = self.graph, dict[Hashable, FoldedTensor]()
        for value, uses in graph.uses.items():
            if uses:
                op, consumers = graph.producer[value], [(self.node_of[x], at) for x, at in uses]
                key = self.node_of[op], op.outputs.index(value), tuple(consumers)
                kind = value in graph.weights, self.stays_put(value)
                tensor = found.setdefault((key, kind), FoldedTensor(*key))
                tensor.values.append(value)
                if len(uses) > 1:
                    tensor.edges[None, self._edge_states(value)].append(value)
                for consumer, use in zip(consumers, uses, strict=True):
                    tensor.edges[consumer, self._edge_states(use)].append(use)
        return list(found.values())

    def _edge_states(self, edge: Edge) -> tuple[EdgeState, ...]:
        graph, value = self.graph, carried(edge)
        is_shared = edge is not value and len(graph.uses[value]) > 1
        is_first = not graph.producer[value].is_view and not is_shared
        return tuple(
            EdgeState(x.saved_tensors.traits(edge), value in x.recomputation.dropped, is_first)
            for x in self.levels
        )
