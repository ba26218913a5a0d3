"""The ways to trade time for memory once the strategies are chosen, and what each one costs.

A checkpointing region takes a level (see `checkpointing`). A resharded weight takes a ZeRO stage
(3, 2 or 1), and a resharded activation is either resharded again in backward or kept. Each of
those is a `Member` of a group of alike ones, and its options are numbered from the leanest.

To add an option, give it coefficients in `coefficients.py`, a column in `MemoryOptions._table`,
and its effect on the plan in `StageOptions.apply`.
"""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import networkx as nx
import numpy as np

from costmodel.memory import ALLOWANCE
from planner.graph.dag import Op, Use, Value
from planner.graph.edges import Edge, carried, op_of
from planner.pipeline.stages import StageGraph
from planner.plan.program import ACCUMULATED, KEPT, RESHARD_AFTER_FORWARD
from planner.rewrites.abridging import Twin
from planner.search.checkpointing import regions
from planner.search.coefficients import (
    ACCUMULATE,
    EXPOSED,
    KEEP,
    MOMENTS,
    POLICIES,
    RESHARD,
    RULED_OUT,
    TRANSIENT,
    estimated_bytes,
)
from planner.search.problem import Choices, ShardingProblem


class Member(NamedTuple):
    """What takes one option: a region, a weight with its casts, or a resharded activation."""

    group: Hashable
    identity: Hashable
    options: int


Decisions = dict[Member, int]  # each member's option


class OptionCosts(NamedTuple):
    """Each row is an estimate of (seconds, bytes at each of the MOMENTS) by the additive model."""

    base: np.ndarray  # of the step, when every member takes option 0
    by_node: np.ndarray  # [node, option]: what its region's option adds, for one of its ops
    by_level: np.ndarray  # [folded edge, option]: the same for one edge out of a region
    by_policy: np.ndarray  # [folded edge, option]: what the edge's own option adds


class MemoryOptions:
    """The options for one choice of strategies. Their times are weighted by `multipliers`."""

    def __init__(self, problem: ShardingProblem, choices: Choices, multipliers: np.ndarray) -> None:
        self.problem, self._choices, graph = problem, choices, problem.folded.graph
        self._time = multipliers.copy()
        self._time[[TRANSIENT, *MOMENTS]] = 0
        self._tables = functools.cache(self._table)
        self.region_of = {
            op: (kind, ops[0])
            for kind, group in enumerate(regions(graph))
            for ops in group
            for op in ops
        }
        self.row_of = {edge: row for row, x in enumerate(problem.edges) for edge in x.edges}
        # Weights that share a folded edge are one group.
        related: nx.utils.UnionFind[int] = nx.utils.UnionFind()
        families = [
            [graph.weight_families.get(carried(e), -1) for e in x.edges] for x in problem.edges
        ]
        for own in (own for own in families if own[0] >= 0):
            related.union(*own)
        self.edge_groups = [
            ("activation", row) if own[0] < 0 else ("weight", related[own[0]])
            for row, own in enumerate(families)
        ]

    def costs(self, stage: int | None) -> OptionCosts:
        """For the whole model on the average stage, or else as `stage` of a pipeline would pay."""
        pipeline, count = self.problem.pipeline, self.problem.count
        if stage is None:
            return self._tables(None)
        # Costs are linear in the micro-batches in flight.
        first, last = self._tables(0), self._tables(pipeline.stages - 1)
        most, own, least = (pipeline.in_flight(x, count) for x in (0, stage, pipeline.stages - 1))
        share = (own - least) / (most - least or 1)
        base, *rows = (b + share * (a - b) for a, b in zip(first, last, strict=True))
        return OptionCosts(base, *(pipeline.stages * each for each in rows))

    def _table(self, stage: int | None) -> OptionCosts:
        """Levels are priced with every edge at its leanest, and policies at the fastest level."""
        problem, folded = self.problem, self.problem.folded
        if stage is not None:
            problem = problem.of_stages(range(stage, stage + 1))
        levels = range(len(folded.levels))[::-1]
        totals = [problem.totals(self._choices, problem.count, level) for level in levels]
        nodes = self._estimates(np.stack([x.nodes[: len(folded.nodes)] for x in totals], axis=1))
        edges = self._estimates(np.stack([_with_stand_ins(x.edges) for x in totals], axis=1))
        ops = np.array([sum(number.total for _, number in each) for each in folded.states])
        uses = np.array([each.kinds[0].number.total for each in problem.edges])
        tables = (nodes, ops), (edges[:, :, RESHARD], uses), (edges[:, -1], uses)
        base = nodes[:, 0].sum(axis=0) + edges[:, 0, RESHARD].sum(axis=0)
        return OptionCosts(base, *((x - x[:, :1]) / number[:, None, None] for x, number in tables))

    def _estimates(self, totals: np.ndarray) -> np.ndarray:
        sizes = (1 + ALLOWANCE) * estimated_bytes(totals)
        return np.concatenate([(totals @ self._time)[..., None], sizes], axis=-1)


def _with_stand_ins(edges: np.ndarray) -> np.ndarray:
    """Edges' totals by policy, with the nearest policy in the place of one that is ruled out."""
    found, is_out = edges.copy(), edges[:, :, EXPOSED] >= RULED_OUT / 2
    for policy, other in (RESHARD, KEEP), (KEEP, RESHARD), (ACCUMULATE, KEEP):
        found[is_out[:, policy], policy] = found[is_out[:, policy], other]
    return found


class StageOptions:
    """The members in one stage's graph, whose ops have `twins` in the abridged graph.

    `copies` is for the abridged graph itself. `groups` has the members that cost the same, in the
    graph's order, and `costs` what each option adds for one member, over all of its `copies`.
    """

    def __init__(
        self,
        options: MemoryOptions,
        stage: StageGraph,
        twins: Mapping[Op, Twin],
        copies: Mapping[Op, int],
    ) -> None:
        self.stage, self._twins, graph = stage, twins, stage.graph
        folded, table = (
            options.problem.folded,
            options.costs(stage.number if stage.placement else None),
        )
        self.base, self._levels = table.base, [x.recomputation for x in folded.levels[::-1]]
        self.costs: defaultdict[Member, np.ndarray] = defaultdict(lambda: np.zeros(()))
        self.copies: dict[Member, int] = {}
        self._regions: dict[Op, Member] = {}
        self._edges: dict[Edge, Member] = {}
        self._fixed = options.problem.workload.fixed_policies(options.problem.pipeline.stages)

        def add(member: Member, op: Op, costs: np.ndarray) -> None:
            self.copies.setdefault(member, number := copies.get(op, 1))
            self.costs[member] = self.costs[member] + number * costs[: member.options]

        for op in graph.ops:
            # Each part of a block that is cut has its own level. What several run is always kept.
            is_own = op in twins and len(positions := stage.placement.get(op, (0,))) == 1
            if is_own and (region := options.region_of.get(twins[op].op)):
                identity: Hashable = region, twins[op].copy, positions
                self._regions[op] = Member(region[0], identity, len(self._levels))
                add(self._regions[op], op, table.by_node[folded.node_of[twins[op].op]])
        for edge in stage.assignment.paths:
            if (row := options.row_of.get(self._twin(edge))) is None:
                continue
            value, op = carried(edge), op_of(graph, edge)
            accumulates = value in stage.whole.weights and graph.micro_batches > 1
            identity = stage.whole.weight_families.get(value, value)
            count = len(POLICIES) if accumulates else ACCUMULATE
            self._edges[edge] = Member(options.edge_groups[row], identity, count)
            add(self._edges[edge], op, table.by_policy[row])
            if member := self._regions.get(graph.producer[value]):
                add(member, op, table.by_level[row])
        # A block that a pipeline's cut goes through costs less than a whole one.
        sizes, groups = Counter(self._regions.values()), defaultdict[Hashable, list[Member]](list)
        for member in self.costs:
            groups[member.group, member.options, sizes[member]].append(member)
        self.groups = list(groups.values())

    def apply(self, decisions: Decisions) -> StageGraph:
        """The stage with these options: the ops to recompute, and a policy for each reshard."""
        graph, assignment, twins = self.stage.graph, self.stage.assignment, self._twins
        levels = {op: self._levels[decisions[member]] for op, member in self._regions.items()}
        recomputed = {op for op, level in levels.items() if twins[op].op in level.recomputed}
        policies: dict[Edge, str] = {}
        for edge in assignment.paths:
            value, option = carried(edge), decisions[x] if (x := self._edges.get(edge)) else KEEP
            if self._fixed and x:
                option = min(self._fixed[value in self.stage.whole.weights], x.options - 1)
            level, mesh = levels.get(graph.producer[value]), assignment.mesh.shape
            if value in graph.weights and option > RESHARD:
                policies[edge] = ACCUMULATED if option == ACCUMULATE else KEPT
            elif level and self._twin(value) in level.dropped:
                policies[edge] = RESHARD_AFTER_FORWARD
            elif option == RESHARD:
                before, after = (
                    value.local_bytes(x, mesh) for x in assignment.ends_of(graph, edge)
                )
                policies[edge] = RESHARD_AFTER_FORWARD if after > before else KEPT
        chosen = dataclasses.replace(assignment, recomputed=recomputed, policies=policies)
        return dataclasses.replace(self.stage, assignment=chosen)

    def _twin(self, edge: Edge) -> Use | Value:
        if isinstance(edge, Use):
            return Use(self._twins[edge.op].op, edge.position)
        producer = self.stage.graph.producer[edge]
        return self._twins[producer].op.outputs[producer.outputs.index(edge)]
