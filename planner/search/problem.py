"""Writes the choice of sharding strategies on one mesh as arrays for the solver."""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from costmodel.layout import Layout, can_split
from costmodel.memory import OPTIMIZERS
from costmodel.mesh import Mesh
from costmodel.pipeline import Pipeline
from planner import solver
from planner.graph.edges import Edge
from planner.rules import factors_of
from planner.search.coefficients import (
    EXPOSED,
    OPTIMIZER_STEP,
    PEAK_OP,
    POLICIES,
    RESHARD_MEASURES,
    TOTALS,
    EdgeKind,
    OpKind,
    StepTerms,
    less_gains,
    op_coefficients,
    op_measures,
    reshard_coefficients,
    reshard_measures,
)
from planner.search.folding import FoldedTensor
from planner.search.workload import SearchWorkload
from planner.sharding.analysis import Assignment
from planner.sharding.async_tp import can_overlap, overlap_gains_s
from planner.sharding.paths import paths
from planner.sharding.strategies import Strategy
from planner.sharding.subdimensions import batch_rows

Choices = tuple[int, ...]  # a strategy for each node, then a layout for each shared tensor

_LIVE_OPS = 8  # whose outputs are taken to be live at once


class FoldedEdge(NamedTuple):
    """The graph's edges that join two nodes and cost the same."""

    first: int
    second: int
    edges: list[Edge]
    kinds: tuple[EdgeKind, ...]  # at each level of checkpointing
    measures: np.ndarray
    forbidden: np.ndarray  # inf for the pairs of choices that can't be, and otherwise 0


class StepTotals(NamedTuple):
    """The additive model's totals for one choice of strategies."""

    nodes: np.ndarray  # [node, total]
    edges: np.ndarray  # [folded edge, policy, total]

    def summed(self, multipliers: np.ndarray) -> np.ndarray:
        """Over the graph, where each edge takes its cheapest policy at these multipliers."""
        policies = (self.edges @ multipliers).argmin(axis=1)
        totals: np.ndarray = self.edges[np.arange(len(policies)), policies].sum(axis=0)
        return totals + self.nodes.sum(axis=0)


class ShardingProblem:
    """The cost of each node's `candidates` on `mesh`, and of the reshards between them.

    A tensor with several consumers gets a node of its own, which chooses their shared layout.
    Methods take a `level` of checkpointing for all blocks, and a `count` of micro-batches. A count
    above the graph's own gives lower bounds (see `coefficients`).
    """

    def __init__(
        self,
        workload: SearchWorkload,
        count: int,
        pipeline: Pipeline,
        mesh: Mesh,
        candidates: Sequence[tuple[Strategy, ...]],
    ) -> None:
        self.workload, self.count, self.pipeline, self.mesh = workload, count, pipeline, mesh
        self.folded, self.edges = workload.folded(count), list[FoldedEdge]()
        self._candidates, self._sizes = candidates, list(map(len, candidates))
        self._layouts = list(map(self._connect, self.folded.tensors))
        self._starts = np.cumsum([0, *self._sizes])
        self._op_rows = functools.cache(self._op_rows_at)
        numbers: dict[tuple[EdgeKind, ...], int] = {}
        self._kind_of = [numbers.setdefault(edge.kinds, len(numbers)) for edge in self.edges]
        self._kinds, self._chosen = list(numbers), functools.lru_cache(maxsize=8)(self._measures_of)
        self._invalid = functools.cache(self._invalid_at)
        self._count_for(range(pipeline.stages))

    def under(self, pipeline: Pipeline) -> "ShardingProblem":
        """The same for a pipeline that differs only in its virtual stages."""
        if pipeline == self.pipeline:
            return self
        other = copy.copy(self)
        other.pipeline = pipeline
        other._count_for(self._stages)
        return other

    def of_stages(self, stages: range) -> "ShardingProblem":
        """The same, as if all stages had as many micro-batches in flight as these."""
        other = copy.copy(self)
        other._count_for(stages)
        return other

    def _count_for(self, stages: range) -> None:
        self._stages = stages
        self._terms = functools.cache(self._step_terms)
        self._nodes = functools.lru_cache(maxsize=6)(self._node_totals)
        self.totals = functools.lru_cache(maxsize=64)(self._totals)

    def arrays(self, count: int, level: int, multipliers: np.ndarray) -> solver.Problem:
        """The solver's problem of minimising `totals @ multipliers`, with no limit."""
        costs = self._by_node(self._nodes(count, level) @ multipliers + self._invalid(count))
        weighted, edges = self._edge_coefficients(count, level) @ multipliers, []
        for edge, kind in zip(self.edges, self._kind_of, strict=True):
            cheapest = np.minimum.reduce(weighted[kind] @ edge.measures)
            table = edge.forbidden + cheapest.reshape(edge.forbidden.shape)
            edges.append(solver.CostEdge(edge.first, edge.second, table))
        return solver.Problem(costs, self._by_node(np.zeros(self._starts[-1])), edges, math.inf)

    def least_state_bytes(self) -> float:
        """In the optimizer's step, with every parameter sharded as far as it can be."""
        sizes = self._nodes(self.count, 0)[:, OPTIMIZER_STEP]
        return float(np.minimum.reduceat(sizes, self._starts[:-1]).sum())

    def assignment(self, choices: Choices) -> Assignment:
        """The solver's answer as strategies and reshards of the abridged graph."""
        assignment = Assignment(self.mesh)
        for ops, found, choice in zip(self.folded.nodes, self._candidates, choices, strict=False):
            assignment.strategies |= dict.fromkeys(ops, found[choice])
        for tensor, (ends, shared) in zip(self.folded.tensors, self._layouts, strict=True):
            assignment.ends |= dict.fromkeys(tensor.values, ends)
            if shared is not None:
                assignment.shared |= dict.fromkeys(tensor.values, sorted(ends)[choices[shared]])
        assignment.paths = paths(self.folded.analysis, assignment)
        return assignment

    def _totals(self, choices: Choices, count: int, level: int) -> StepTotals:
        coefficients = self._edge_coefficients(count, level)[self._kind_of]
        edges = (self._chosen(choices)[:, None, None] @ coefficients)[:, :, 0]
        return StepTotals(self._nodes(count, level)[self._starts[:-1] + choices], edges)

    def _measures_of(self, choices: Choices) -> np.ndarray:
        """A row for each edge."""
        rows = [
            measures[:, choices[first] * forbidden.shape[1] + choices[second]]
            for first, second, _, _, measures, forbidden in self.edges
        ]
        return np.reshape(rows, (-1, RESHARD_MEASURES))

    def _edge_coefficients(self, count: int, level: int) -> np.ndarray:
        """Indexed [kind of edge, policy, measure, total]."""
        terms = self._terms(count, level)
        found = [reshard_coefficients(kinds[level], terms) for kinds in self._kinds]
        return np.reshape(found, (-1, len(POLICIES), RESHARD_MEASURES, TOTALS))

    def _by_node(self, flat: np.ndarray) -> list[np.ndarray]:
        return [flat[start:end] for start, end in itertools.pairwise(self._starts.tolist())]

    def _step_terms(self, count: int, level: int) -> StepTerms:
        folded, overlap, pipeline = self.folded, self.mesh.cluster.device.overlap, self.pipeline
        regions = sum(folded.copies[next(iter(ops))] for ops in folded.levels[level].regions)
        live_share = min(1, _LIVE_OPS / sum(folded.copies.values()))
        # An interleaved pipeline's terms hold for any count of virtual stages up to its own.
        shares = regions, live_share, pipeline.stages, pipeline.mean_in_flight(self._stages, count)
        fixed = self.workload.fixed_policies(pipeline.stages)
        return StepTerms(count, self.count, overlap, *shares, pipeline.virtual_stages, fixed)

    def _node_totals(self, count: int, level: int) -> np.ndarray:
        """The totals of every candidate of every node, one a row."""
        folded, mesh, terms = self.folded, self.mesh, self._terms(count, level)
        optimizer, totals = folded.analysis.optimizer, np.zeros((self._starts[-1], TOTALS))
        temporaries = OPTIMIZERS[optimizer].temporaries_of_all(mesh.cluster.device.kind)
        for kind, (rows, measures) in self._op_rows(level).items():
            totals[rows] += measures @ op_coefficients(kind, terms, temporaries)
        if folded.peak_op:
            node = folded.node_of[folded.peak_op]
            sizes = np.array([folded.peak_op_bytes(x, mesh) for x in self._candidates[node]])
            self._by_node(totals)[node][:, PEAK_OP] += sizes * self.count / count / terms.stages
        totals[: self._sizes[0], EXPOSED] += self.workload.floors.sends_s(self.pipeline, count)
        return totals

    def _op_rows_at(self, level: int) -> dict[OpKind, tuple[np.ndarray, np.ndarray]]:
        """For each kind of op, the candidates that have some, and the sums of their measures."""
        folded, optimizer = self.folded, self.folded.analysis.optimizer
        parts: defaultdict[OpKind, dict[int, np.ndarray]] = defaultdict(dict)
        for node, (ops, alike) in enumerate(zip(folded.nodes, folded.states, strict=True)):
            is_weight = not folded.graph.weights.isdisjoint(ops[0].outputs)
            for states, number in alike:
                own = parts[OpKind.of(state := states[level], number, is_weight)]
                measures = op_measures(state.cost_key, self._candidates[node], self.mesh, optimizer)
                own[node] = own[node] + measures if node in own else measures
        rows = self._by_node(np.arange(self._starts[-1]))
        return {
            kind: (np.concatenate([rows[node] for node in own]), np.concatenate([*own.values()]))
            for kind, own in parts.items()
        }

    def _invalid_at(self, count: int) -> np.ndarray:
        """inf for the strategies that split the batch into more parts than a micro-batch has."""
        folded, invalid = self.folded, np.zeros(self._starts[-1])
        if count == self.count:
            return invalid
        rows = batch_rows(folded.graph) or 1
        nodes = zip(folded.nodes, self._candidates, self._by_node(invalid), strict=False)
        for (op, *_), found, flags in nodes:
            sizes, batch = factors_of(op).sizes, folded.analysis.subdims.batch[op]
            names = [x.factor for x in batch if sizes[x.factor] == rows // self.count]
            if names and op in folded.learned:
                flags[_too_fine(found, min(names), self.mesh, rows // count)] = np.inf
        return invalid

    def _connect(self, tensor: FoldedTensor) -> tuple[frozenset[Layout], int | None]:
        """Adds a tensor's edges. Returns its possible layouts, and its own node if it has one."""
        folded, value, start, shared = self.folded, tensor.values[0], tensor.producer, None
        made = _layouts(self._candidates[start], tensor.output, True)
        wanted = {x: _layouts(self._candidates[x[0]], x[1], False) for x in tensor.consumers}
        ends = frozenset(made).union(*wanted.values())
        layouts, is_weight = tuple(sorted(ends)), value in folded.graph.weights
        if len(tensor.consumers) > 1:
            shared = len(self._sizes)
            self._sizes.append(len(layouts))
        for (end, states), edges in tensor.edges.items() if len(ends) > 1 else ():
            first, sources = (start, made) if end is None or shared is None else (shared, layouts)
            second, targets = (end[0], wanted[end]) if end else (len(self._sizes) - 1, layouts)
            routes = folded.analysis.routes(value, states[0].traits, self.mesh, ends)
            coalesced, number = folded.most_coalesced(edges), folded.multiplicity(edges)
            measures, times_s = reshard_measures(routes, sources, targets, coalesced)
            op = folded.graph.producer[value]
            if first == start and can_overlap(folded.graph, op, self.mesh):
                gains_s = overlap_gains_s(op, self._candidates[start], routes, targets)
                measures = less_gains(measures, gains_s)
            is_forbidden = times_s > 0 if folded.stays_put(value) else times_s == np.inf
            kinds = tuple(EdgeKind(is_weight, value.widening, state, number) for state in states)
            forbidden = np.where(is_forbidden, np.inf, 0.0)
            self.edges.append(FoldedEdge(first, second, edges, kinds, measures, forbidden))
        return ends, shared


@functools.lru_cache(maxsize=16384)
def _layouts(found: tuple[Strategy, ...], position: int, is_output: bool) -> tuple[Layout, ...]:
    return tuple((each.outputs if is_output else each.inputs)[position] for each in found)


@functools.lru_cache(maxsize=16384)
def _too_fine(found: tuple[Strategy, ...], factor: str, mesh: Mesh, rows: int) -> np.ndarray:
    return np.array([not can_split(rows, 1, mesh.size(x.axes_splitting([factor]))) for x in found])
