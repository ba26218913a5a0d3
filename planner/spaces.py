"""The spaces that the solver searches: one style or all strategies, over the meshes that suit."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from costmodel.cluster import Cluster
from costmodel.layout import Shape
from costmodel.mesh import Mesh, distinct_meshes, mesh_shapes
from planner.assemble import unshared_reduction_s
from planner.graph import Graph, Op
from planner.pins import Demands, demands_in, serves_pin
from planner.problem import Folded, Statement
from planner.savings import Saving
from planner.setting import Assignment
from planner.solver import Deadline, solve
from planner.strategies import WHOLE, Option, Strategy
from planner.styles import divides_batch, style_options
from planner.subdimensions import spread

# On three axes or more, ops keep all their options only while that gives so few strategies.
_MOST_STRATEGIES = 4000
_MOST_FINE_MESHES = 3
_NOTICEABLE = 1e-6  # a later, more intricate plan must be faster by this share

ByAxis = Callable[[Op], Sequence[Sequence[Option]] | None]


@dataclass(frozen=True)
class Found:
    """The solver's answer on one mesh. Its memory is the solver's sum, not the peak."""

    saving: Saving
    assignment: Assignment
    time_s: float
    memory_bytes: float
    fits: bool
    is_unlimited: bool
    within: Callable[[float], "Found | None"]  # the same problem under another limit

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.fits, self.time_s if self.fits else self.memory_bytes


class Space(Protocol):
    def best(self, saving: Saving, limit_bytes: float) -> Found | None:
        """The fastest within the limit, or else the smallest; None if it has no plan at all."""


class Solving:
    """Solves one mesh at a time under some pins, and notes the least bound that no limit raised."""

    def __init__(self, demands: Demands, deadline: Deadline) -> None:
        self._demands, self._deadline = demands, deadline
        self.lower_bound_s = math.inf
        self.blocked: Op | None = None  # the last op that had no strategy on a mesh
        self.demands = functools.cache(self._demands_in)
        self.folded = functools.cache(self._folded)

    def _demands_in(self, graph: Graph) -> Demands:
        return demands_in(graph, self._demands)

    def _folded(self, saving: Saving) -> Folded:
        return Folded(saving, self.demands(saving.setting.graph))

    def out_of_time(self) -> bool:
        return self._deadline.expired()

    def best(
        self,
        saving: Saving,
        limit_bytes: float,
        problems: Iterable[tuple[Mesh, ByAxis]],
        best: Found | None = None,
    ) -> Found | None:
        for mesh, by_axis in problems:
            if best and best.fits and self.out_of_time():
                self.lower_bound_s = 0.0  # some meshes went unseen
                break
            cutoff_s = best.time_s if best and best.fits else math.inf
            if found := self.solve(saving, mesh, by_axis, limit_bytes, cutoff_s):
                misfit, size = found.rank
                if best is None or (misfit, size * (1 + _NOTICEABLE)) < best.rank:
                    best = found
        return best

    def solve(
        self, saving: Saving, mesh: Mesh, by_axis: ByAxis, limit_bytes: float, cutoff_s: float
    ) -> Found | None:
        setting, folded = saving.setting, self.folded(saving)
        demands = self.demands(setting.graph)
        candidates: list[Sequence[Strategy]] = []
        for op, *_ in folded.nodes:
            allowed = by_axis(op)
            found = setting.candidates(op, mesh, demands, allowed)
            if allowed and not found:  # each axis can have its wish, but not all at once
                found = setting.candidates(op, mesh, demands, [(*o, WHOLE) for o in allowed])
            if not found:
                self.blocked = op
                return None
            candidates.append(found)
        # Many savings are tried under a limit, and only the best few are then solved in full.
        statement, rough = Statement(folded, mesh, candidates), limit_bytes < math.inf
        return self._answer(saving, statement, cutoff_s, limit_bytes, rough)

    def _answer(
        self,
        saving: Saving,
        statement: Statement,
        cutoff_s: float,
        limit_bytes: float,
        rough: bool = False,
    ) -> Found | None:
        problem = statement.problem(limit_bytes)
        solution = solve(problem, cutoff=cutoff_s, deadline=self._deadline, rough=rough)
        if solution is None:
            return None
        if limit_bytes == math.inf:
            self.lower_bound_s = min(self.lower_bound_s, solution.lower_bound)
        assignment = statement.assignment(solution.choices)
        time_s = solution.cost + unshared_reduction_s(saving.setting, assignment)
        # With a finite cutoff, the solver doesn't go on to polish a plan that can't fit.
        within = functools.partial(self._answer, saving, statement, sys.float_info.max)
        usage, fits = solution.usage, solution.fits
        return Found(saving, assignment, time_s, usage, fits, limit_bytes == math.inf, within)

    def repriced(self, found: Found, saving: Saving) -> Found:
        """The same strategies under another saving, for the same graph."""
        chosen = found.assignment.strategies
        candidates = [[chosen[ops[0]]] for ops in self.folded(saving).nodes]
        statement = Statement(self.folded(saving), found.assignment.mesh, candidates)
        bound_s = self.lower_bound_s
        answer = self._answer(saving, statement, math.inf, math.inf)
        self.lower_bound_s = bound_s
        return answer or found


class Style:
    """A hand-written style: one word for each axis."""

    def __init__(
        self, solving: Solving, cluster: Cluster, words: tuple[str, ...], shape: Shape | None = None
    ) -> None:
        self._solving, self._words = solving, words
        shapes = [shape] if shape else mesh_shapes(cluster.devices, len(words))
        self.meshes = [Mesh(cluster, shape) for shape in shapes]

    def best(self, saving: Saving, limit_bytes: float) -> Found | None:
        parts, demands = saving.setting.parts, self._solving.demands(saving.setting.graph)

        def by_axis(mesh: Mesh, op: Op) -> list[tuple[Option, ...]] | None:
            pairs = zip(self._words, mesh.shape, strict=True)
            return None if op in demands else [style_options(parts, op, *pair) for pair in pairs]

        problems = (
            (mesh, functools.partial(by_axis, mesh))
            for mesh in self.meshes
            if divides_batch(parts, self._words, mesh.shape)
        )
        return self._solving.best(saving, limit_bytes, problems)


class Automatic:
    """Coarse meshes first: what their plans use is what the finer meshes may combine."""

    def __init__(self, solving: Solving, cluster: Cluster, shape: Shape | None) -> None:
        self._solving, self._cluster, self._shape = solving, cluster, shape
        self.guides: list[Found] = []

    def best(self, saving: Saving, limit_bytes: float) -> Found | None:
        """On up to two axes, unless pins or the given mesh need more."""
        best, axes = None, 0
        while (axes := axes + 1) <= 2 or (not best and 2**axes <= self._cluster.devices):
            best = self._on(saving, limit_bytes, self._meshes(axes), best)
        if best is None and self._shape:  # it has axes of one device
            best = self._on(saving, limit_bytes, [Mesh(self._cluster, self._shape)], None)
        return best

    def finer(self, coarse: Found, limit_bytes: float) -> Found | None:
        """A faster plan on the three-axis meshes that can do most of what this one's can."""

        def borders(shape: Sequence[int]) -> set[int]:
            return {math.prod(shape[:axis]) for axis in range(len(shape))}

        shape = coarse.assignment.mesh.shape
        meshes = sorted(self._meshes(3), key=lambda mesh: len(borders(shape) - borders(mesh.shape)))
        meshes = [mesh for mesh in meshes if mesh.shape != shape][:_MOST_FINE_MESHES]
        self.guides.append(coarse)
        found = self._on(coarse.saving, limit_bytes, meshes, coarse)
        return None if found is coarse else found

    def _meshes(self, axes: int) -> list[Mesh]:
        if self._shape:
            return [Mesh(self._cluster, self._shape)] * (len(self._shape) == axes)
        return distinct_meshes(self._cluster, axes)

    def _on(
        self, saving: Saving, limit_bytes: float, meshes: Sequence[Mesh], best: Found | None
    ) -> Found | None:
        if not meshes:
            return best
        by_axis = self._promising(saving, len(meshes[0].shape))
        best = self._solving.best(saving, limit_bytes, ((mesh, by_axis) for mesh in meshes), best)
        self.guides += filter(None, [best])
        return best

    def _promising(self, saving: Saving, axes: int) -> ByAxis:
        graph, options = saving.setting.graph, saving.setting.parts.options
        demands, nodes = self._solving.demands(graph), self._solving.folded(saving).nodes
        if axes < 3 or sum(len(options[ops[0]]) ** axes for ops in nodes) <= _MOST_STRATEGIES:
            return lambda op: None
        seeds = [
            (op, option)
            for op in demands
            for option in options[op]
            if option.factor and serves_pin(op, option, demands[op])
        ]
        for_pins, parts = spread(graph, seeds), saving.setting.parts
        chosen = [x.assignment.strategies for x in self.guides if x.saving.setting.graph is graph]

        def by_axis(op: Op) -> list[list[Option]] | None:
            used = {WHOLE, *for_pins[op], *parts.batch[op], *parts.heads[op]}
            used.update(option for picks in chosen for option in picks[op].options)
            return None if op in demands else [[o for o in options[op] if o in used]] * axes

        return by_axis
