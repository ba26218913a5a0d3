"""Explains a plan: prices each op's runner-up strategies, and finds the sizes that rule others out.

A runner-up changes one op alone. Its neighbours keep their layouts, so it pays for the reshards
to and from them, under the memory options that the plan has for reshards of that kind.
"""

import functools
import itertools
import linecache
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from costmodel.cluster import Cluster
from costmodel.collectives import ALL_GATHER
from costmodel.layout import Layout, slices
from costmodel.mesh import Mesh
from costmodel.pipeline import Pipeline
from costmodel.redistribution import LOCAL_KINDS, Reshard
from costmodel.routes import Routes
from planner.graph.dag import Op, Use, Value
from planner.graph.edges import Edge, carried, operands
from planner.options import MOST_AXES
from planner.plan.program import ACCUMULATED, KEPT, RESHARD_AFTER_FORWARD, Program
from planner.plan.rationale import Candidate, Choice, Obstacle, Rationale
from planner.rewrites.chunked_loss import views_of_features
from planner.rules import factors_of
from planner.sharding.analysis import Assignment, GraphAnalysis
from planner.sharding.pricing import price
from planner.sharding.saved_tensors import EdgeTraits, SavedTensors
from planner.sharding.strategies import Strategy, strategy
from planner.step.adapt import as_stored
from planner.step.peak_holders import peak_holders
from planner.step.recompute import Recomputation

MOST_RUNNER_UPS = 5
_LONGEST_CODE = 200


class _Runs(NamedTuple):
    """How often a reshard runs in a step, and whether its result is freed after forward."""

    forward: int
    backward: int
    is_dropped: bool


class _Boundary(NamedTuple):
    """One of an op's inputs or outputs, with all about it that the op's strategy can't change."""

    layout: Layout  # that the neighbour has
    reshards: tuple[Reshard, ...]  # in the plan
    traits: EdgeTraits
    is_stuck: bool  # a sparse embedding or a weight on the host, which can't be resharded
    frees_original: bool
    runs: tuple[_Runs, _Runs]  # of any other reshard, and of one that makes the tensor larger


class _Boundaries:
    """Extends the plan's memory options to reshards that it doesn't make."""

    def __init__(self, analysis: GraphAnalysis, assignment: Assignment) -> None:
        self._analysis, self._graph, self._assignment = analysis, analysis.graph, assignment
        self.recomputation = Recomputation.of(self._graph, assignment)
        self._saved = analysis.saved_tensors
        if self.recomputation.repeated:
            self._saved = SavedTensors(self._graph, self.recomputation.repeated)
        self._families, self._family_policies = self._graph.weight_families, dict[int, str]()
        self._regathers: set[bool] = set()  # weights if it has True, and activations if False
        for edge, reshards in assignment.paths.items():
            value, policy = carried(edge), assignment.policy(edge)
            if value in self._families:
                self._family_policies[self._families[value]] = policy
            if (
                policy == RESHARD_AFTER_FORWARD
                and not self._is_dropped(edge)
                and _gathers(reshards)
            ):
                self._regathers.add(value in self._families)
        self._at = functools.cache(self._of_edge)

    def of(self, op: Op) -> list[_Boundary | None]:
        """Those of its inputs, and then of its outputs; None for an output that nothing uses."""
        return [*map(self._at, operands(self._graph)[op]), *map(self._of_output, op.outputs)]

    def _of_output(self, value: Value) -> _Boundary | None:
        uses = self._graph.uses[value]
        if len(uses) != 1:
            return self._at(value) if uses else None
        boundary, layout = self._at(uses[0]), self._assignment.ends_of(self._graph, uses[0])[1]
        return _Boundary(layout, self._assignment.paths.get(value, ()) + boundary[1], *boundary[2:])

    def _of_edge(self, edge: Edge) -> _Boundary:
        value, traits = carried(edge), self._analysis.saved_tensors.traits(edge)
        shared = self._assignment.ends_of(self._graph, value)[1]
        frees = traits.frees_original and value not in self.recomputation.dropped
        runs = self._runs(edge, value, grows=False), self._runs(edge, value, grows=True)
        reshards = self._assignment.paths.get(edge, ())
        return _Boundary(shared, reshards, traits, self._analysis.stays_put(value), frees, runs)

    def _runs(self, edge: Edge, value: Value, *, grows: bool) -> _Runs:
        count, policy = self._graph.micro_batches, self._policy(edge, value, grows)
        if policy != RESHARD_AFTER_FORWARD:
            forward = 1 if value in self._families else count
            return _Runs(forward, 1 if policy == ACCUMULATED else count, False)
        repeats = edge in self.recomputation.repeated
        if edge not in self.recomputation.dropped:
            repeats = self._saved.traits(edge).keeps_copy
        return _Runs(count * (1 + repeats), count, True)

    def _policy(self, edge: Edge, value: Value, grows: bool) -> str:
        is_weight, reshards = value in self._families, self._assignment.paths.get(edge)
        if reshards and _gathers(reshards) == grows:
            return self._assignment.policy(edge)
        if is_weight and True not in self._regathers:
            return ACCUMULATED if self._graph.micro_batches > 1 else KEPT
        if grows and is_weight in self._regathers:
            return self._family_policies.get(self._families.get(value, -1), RESHARD_AFTER_FORWARD)
        return RESHARD_AFTER_FORWARD if self._is_dropped(edge) else KEPT

    def _is_dropped(self, edge: Edge) -> bool:
        """Whether the tensor that the edge starts from is."""
        start = carried(edge) if isinstance(edge, Use) else self._graph.producer[edge]
        return start in self.recomputation.dropped


def _gathers(reshards: Sequence[Reshard]) -> bool:
    return any(reshard.kind == ALL_GATHER for reshard in reshards)


def rationale(analysis: GraphAnalysis, program: Program, cluster: Cluster) -> Rationale:
    pipeline = Pipeline(cluster, program.stage_count, program.virtual_stages)
    mesh = Mesh(pipeline.stage_cluster, program.mesh)
    assignment = as_stored(analysis.graph, program, mesh)
    assert assignment is not None
    sources = dict.fromkeys(op.source for op in program.ops if op.source)
    return Rationale(
        tuple(_choices(analysis, program, assignment)),
        tuple(_obstacles(analysis, program, mesh)),
        tuple((source, text) for source in sources if (text := _code(source))),
        peak_holders(analysis, program, assignment, pipeline),
    )


def _code(source: str) -> str:
    file, _, line = source.rpartition(":")
    return linecache.getline(file, int(line)).strip()[:_LONGEST_CODE] if line.isdecimal() else ""


def _choices(analysis: GraphAnalysis, program: Program, assignment: Assignment) -> Iterator[Choice]:
    """One for each set of ops that have the same costs and the same boundaries."""
    ops, mesh = analysis.graph.ops, assignment.mesh
    boundaries, alike = _Boundaries(analysis, assignment), defaultdict[Hashable, list[int]](list)
    recomputation = boundaries.recomputation
    inserted = {*(op for op in ops if op.is_inserted), *views_of_features(analysis.graph)}
    for index, (op, planned) in enumerate(zip(ops, program.ops, strict=True)):
        state = op in recomputation.dropped, op in recomputation.repeated, op in inserted
        cost_key = id(analysis.cost_keys[op])  # equal ones are one object
        key = cost_key, analysis.subdims.options[op], planned.splits, assignment.strategies[op]
        alike[key, state, *boundaries.of(op)].append(index)
    for indices in alike.values():
        op = ops[indices[0]]
        chosen = assignment.strategies[op]
        first, *others = _ranked(analysis, recomputation, mesh, op, chosen, boundaries.of(op))
        yield Choice(tuple(indices), first, tuple(others), _inputs_decide(op), op in inserted)


def _ranked(
    analysis: GraphAnalysis,
    recomputation: Recomputation,
    mesh: Mesh,
    op: Op,
    chosen: Strategy,
    boundaries: Sequence[_Boundary | None],
) -> list[Candidate]:
    """The chosen strategy, then the fastest one for each other way to slice the tensors."""
    values, sides = (*op.inputs, *op.outputs), {at: x for at, x in enumerate(boundaries) if x}
    # A pin can't ask that an operand stay a partial sum, so such strategies aren't offered.
    found = [
        x for x in _rivals(analysis, mesh, op, chosen) if not any(o.partial for o in x.options)
    ]
    routes: dict[int, Routes] = {}

    def own_s(item: Strategy) -> float:
        cost = price(analysis.cost_keys[op], item, mesh, analysis.optimizer)
        return cost.time_s + cost.repeat_s * (op in recomputation.repeated)

    def ends(at: int, layout: Layout) -> tuple[Layout, Layout]:
        return (sides[at].layout, layout) if at < len(op.inputs) else (layout, sides[at].layout)

    def sizes(at: int, layout: Layout) -> list[int]:
        return [values[at].local_bytes(end, mesh.shape) for end in ends(at, layout)]

    def runs(at: int, layout: Layout) -> _Runs:
        return sides[at].runs[operator.lt(*sizes(at, layout))]

    def path(at: int, layout: Layout) -> list[Reshard]:
        (forward, backward, _), reshards = runs(at, layout), routes[at].path(*ends(at, layout))
        return [replace(x, forward_runs=forward, backward_runs=backward) for x in reshards]

    def path_s(at: int, layout: Layout, once_s: float) -> float:
        if once_s == math.inf or (sides[at].is_stuck and once_s):
            return math.inf
        forward, backward, _ = runs(at, layout)
        return once_s * forward if forward == backward else sum(x.time_s for x in path(at, layout))

    times_s = list(map(own_s, found))
    for at, side in sides.items():
        layouts = [_layouts(item)[at] for item in found]
        if (distinct := list(dict.fromkeys(layouts))) not in ([], [side.layout]):
            every = frozenset([side.layout, *distinct])
            routes[at] = analysis.routes(values[at], side.traits, mesh, every)
            pairs = ([side.layout], distinct) if at < len(op.inputs) else (distinct, [side.layout])
            once_s = zip(distinct, routes[at].times_s(*pairs).flat, strict=True)
            moving_s = {layout: path_s(at, layout, time_s) for layout, time_s in once_s}
            times_s = [time_s + moving_s[x] for time_s, x in zip(times_s, layouts, strict=True)]

    def candidate(item: Strategy) -> Candidate:
        cost = price(analysis.cost_keys[op], item, mesh, analysis.optimizer)
        reshards: list[Reshard] = []
        memory_bytes = 0 if op in recomputation.dropped else cost.memory.total_bytes
        for at, side in sides.items():
            if (layout := _layouts(item)[at]) != side.layout:
                reshards += side.reshards if layout == _layouts(chosen)[at] else path(at, layout)
                if side.traits.keeps_copy and not runs(at, layout).is_dropped:
                    before, after = sizes(at, layout)
                    memory_bytes += after - side.frees_original * before
        return Candidate(
            analysis.subdims.labels(op, item.options, mesh.shape),
            item.inputs,
            item.outputs,
            own_s(item),
            sum((reshard.time_s for reshard in reshards), 0.0),
            tuple(reshard.kind for reshard in reshards if reshard.kind not in LOCAL_KINDS),
            memory_bytes,
        )

    def sliced(item: Strategy) -> Hashable:
        pairs = zip(values, _layouts(item), strict=True)
        return tuple(slices(value.rank, layout, mesh.shape) for value, layout in pairs)

    best = {sliced(chosen): chosen}
    for time_s, item in sorted(zip(times_s, found, strict=True), key=lambda pair: pair[0]):
        if len(best) > MOST_RUNNER_UPS or time_s == math.inf:
            break
        best.setdefault(sliced(item), item)
    return [candidate(item) for item in best.values()]


def _rivals(analysis: GraphAnalysis, mesh: Mesh, op: Op, chosen: Strategy) -> Sequence[Strategy]:
    """All strategies; or on a mesh of many axes, those that differ from `chosen` along one."""
    if len(mesh.shape) <= MOST_AXES:
        return analysis.candidates(op, mesh, {})
    every = ((axis, option) for axis in mesh.axes for option in analysis.subdims.options[op])
    changed = ((*chosen.options[:at], x, *chosen.options[at + 1 :]) for at, x in every)
    found = (analysis.candidates(op, mesh, {}, [[x] for x in each]) for each in changed)
    return list(dict.fromkeys(itertools.chain(*found)))


def _layouts(item: Strategy) -> tuple[Layout, ...]:
    return (*item.inputs, *item.outputs)


def _inputs_decide(op: Op) -> bool:
    """Whether its inputs' layouts determine its strategy, so that a pin need name only those."""
    factors = factors_of(op)
    alone = {dim[0] for dims in factors.operands for dim in dims if len(dim) == 1}
    return bool(op.inputs) and alone.issuperset(factors.splittable)


def _obstacles(analysis: GraphAnalysis, program: Program, mesh: Mesh) -> Iterator[Obstacle]:
    blocked: defaultdict[tuple[str, int, int], list[int]] = defaultdict(list)
    shared: dict[Hashable, list[tuple[str, int, int]]] = {}
    for index, (op, planned) in enumerate(zip(analysis.graph.ops, program.ops, strict=True)):
        if planned.is_major:
            meaning = analysis.subdims.meaning(op)
            if meaning not in shared:
                shared[meaning] = list(_indivisible(analysis, op, mesh))
            for key in shared[meaning]:
                blocked[key].append(index)
    return (Obstacle(*key, tuple(indices)) for key, indices in blocked.items())


def _indivisible(analysis: GraphAnalysis, op: Op, mesh: Mesh) -> Iterator[tuple[str, int, int]]:
    """Each (split, size, parts) that doesn't divide, over the plan's axes and a baseline's."""
    cluster = mesh.cluster
    usual = {
        "batch": [cluster.devices],
        "head": [cluster.devices_per_node],
        "row": [],
        "column": [],
    }
    factors, by_word = factors_of(op), defaultdict(list)
    for option in analysis.subdims.options[op]:
        by_word[analysis.subdims.labels(op, (option,), (1,))[0]].append(option)
    for word in (word for word in usual if word in by_word):
        size = max(factors.sizes[option.factor] // option.outer for option in by_word[word])
        for parts in sorted({*mesh.shape, *usual[word]} - {1}):
            # Nobody expects a weight with three columns to be split eight ways.
            expected = usual[word] or size > parts
            if expected and not any(strategy(factors, (o,), (parts,)) for o in by_word[word]):
                yield word, size, parts
