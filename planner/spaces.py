"""The spaces that are searched: one style or all strategies, over the meshes that suit."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from costmodel.cluster import Cluster
from costmodel.layout import Shape
from costmodel.mesh import Mesh, distinct_meshes, mesh_shapes
from planner.fitting import Fitted
from planner.folding import Folded
from planner.forms import Forms
from planner.graph import Op
from planner.pins import Demands, demands_in, serves_pin
from planner.problem import Statement
from planner.rules import factors_of
from planner.strategies import WHOLE, Option, Strategy, routed_options
from planner.styles import divides_batch, style_options
from planner.subdimensions import spread

# On three axes or more, ops keep all their options only while that gives so few strategies.
_MOST_STRATEGIES = 4000
_MOST_FINE_MESHES = 3

ByAxis = Callable[[Op], Sequence[Sequence[Option]] | None]


class Pinned:
    """The folded graph at each count of micro-batches, under some pins."""

    def __init__(self, forms: Forms, demands: Demands, overlaps: bool) -> None:
        self.forms, self.demands, self._overlaps = forms, demands, overlaps
        self.folded = functools.cache(self._folded)
        self.blocked: Op | None = None  # the last op that had no strategy on a mesh

    def _folded(self, count: int) -> Folded:
        form = self.forms.at(count)
        return Folded(form, demands_in(form.graph, self.demands), self._overlaps)


class Space:
    def __init__(self, pinned: Pinned) -> None:
        self.pinned = pinned
        self.statement = functools.cache(self._statement)

    def tiers(self) -> Iterator[Sequence[Mesh]]:
        """Its meshes. Those of a later tier are needed only if no earlier one has any plan."""
        raise NotImplementedError

    def allows(self, mesh: Mesh, count: int) -> bool:
        return True

    def _by_axis(self, folded: Folded, mesh: Mesh) -> ByAxis:
        raise NotImplementedError

    def _statement(self, mesh: Mesh, count: int) -> Statement | None:
        folded = self.pinned.folded(count)
        setting, demands, by_axis = folded.form.setting, folded.demands, self._by_axis(folded, mesh)
        candidates: list[tuple[Strategy, ...]] = []
        for op, *_ in folded.nodes:
            allowed = None if op in demands else by_axis(op)
            found = setting.candidates(op, mesh, demands, allowed)
            if allowed and not found:  # each axis can have its wish, but not all at once
                found = setting.candidates(op, mesh, demands, [(*o, WHOLE) for o in allowed])
            if not found:
                self.pinned.blocked = op
                return None
            candidates.append(found)
        return Statement(folded, mesh, candidates)


class Style(Space):
    """A hand-written style: one word for each axis."""

    def __init__(
        self, pinned: Pinned, cluster: Cluster, words: tuple[str, ...], shape: Shape | None = None
    ) -> None:
        super().__init__(pinned)
        self._words = words
        shapes = [shape] if shape else mesh_shapes(cluster.devices, len(words))
        self.meshes = [Mesh(cluster, shape) for shape in shapes]

    def tiers(self) -> Iterator[Sequence[Mesh]]:
        yield [mesh for mesh in self.meshes if self.allows(mesh, self.pinned.forms.plain.count)]

    def allows(self, mesh: Mesh, count: int) -> bool:
        return divides_batch(self.pinned.forms.plain.graph, count, self._words, mesh.shape)

    def _by_axis(self, folded: Folded, mesh: Mesh) -> ByAxis:
        parts, axes = folded.form.setting.parts, list(zip(self._words, mesh.shape, strict=True))
        return lambda op: [style_options(parts, op, word, size) for word, size in axes]


class Automatic(Space):
    """Coarse meshes first: what their plans use is what the finer meshes may combine."""

    def __init__(self, pinned: Pinned, cluster: Cluster, shape: Shape | None = None) -> None:
        super().__init__(pinned)
        self._cluster, self._shape = cluster, shape
        self.guides: list[Fitted] = []

    def tiers(self) -> Iterator[Sequence[Mesh]]:
        """Up to two axes, unless pins or the given mesh need more."""
        cluster = self._cluster
        if self._shape:
            yield [Mesh(cluster, self._shape)]
            return
        yield distinct_meshes(cluster, 1) + distinct_meshes(cluster, 2)
        for axes in range(3, cluster.devices.bit_length()):
            yield distinct_meshes(cluster, axes)

    def finer(self, coarse: Shape) -> Sequence[Mesh]:
        """The three-axis meshes that can do most of what this one can."""

        def borders(shape: Shape) -> set[int]:
            return {math.prod(shape[:axis]) for axis in range(len(shape))}

        meshes = [] if self._shape or len(coarse) > 2 else distinct_meshes(self._cluster, 3)
        meshes.sort(key=lambda mesh: len(borders(coarse) - borders(mesh.shape)))
        return meshes[:_MOST_FINE_MESHES]

    def _by_axis(self, folded: Folded, mesh: Mesh) -> ByAxis:
        form, demands, axes = folded.form, folded.demands, len(mesh.shape)
        parts, options = form.setting.parts, form.setting.parts.options
        if axes < 3 or sum(len(options[op]) ** axes for op, *_ in folded.nodes) <= _MOST_STRATEGIES:
            return lambda op: None
        seeds = [
            (op, option)
            for op in demands
            for option in options[op]
            if option.factor and serves_pin(op, option, demands[op])
        ]
        for_pins = spread(form.graph, seeds)
        chosen = [guide.assignment.strategies for guide in self.guides if guide.form is form]

        def by_axis(op: Op) -> list[list[Option]]:
            used = {WHOLE, *for_pins[op], *parts.batch[op], *parts.heads[op]}
            used.update(option for picks in chosen for option in picks[op].options)
            used.update(routed_options(factors_of(op), used))
            return [[option for option in options[op] if option in used]] * axes

        return by_axis
