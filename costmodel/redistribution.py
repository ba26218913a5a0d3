"""The cheapest path of steps from one layout to another, forward and backward together."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Collective,
    collective_rate,
)
from costmodel.compute import copy_s_per_byte
from costmodel.layout import (
    PARTIAL,
    REPLICATE,
    Axes,
    Layout,
    Placement,
    Shape,
    can_combine,
    is_valid,
    local_elements,
)
from costmodel.mesh import Mesh

SLICE = "slice"  # Replicate to Shard
PAD = "pad"  # its transpose: the slice among zeros
KEEP = "keep"  # Replicate to Partial: coordinate 0 keeps the tensor, the others hold zeros
LOCAL_KINDS = (SLICE, PAD, KEEP)

# Backward is the transpose of forward.
BACKWARD = {
    ALL_GATHER: REDUCE_SCATTER,
    REDUCE_SCATTER: ALL_GATHER,
    ALL_REDUCE: ALL_REDUCE,
    ALL_TO_ALL: ALL_TO_ALL,
    SLICE: PAD,
    KEEP: KEEP,
}
_SUMS = (REDUCE_SCATTER, ALL_REDUCE)
_KINDS = ("", *BACKWARD)
_IMPOSSIBLE = len(_KINDS)
_MOST_MIXED_LAYOUTS = 100
_VIEW_S = 1e-9  # a view launches nothing, but a path must not take one for no reason


@dataclass(frozen=True)
class Step:
    """One change of layout along `axes`. `backward_s` is None where no gradient comes back.

    The times are those of one run. A step that `widens` sums its 16-bit gradient in float32.
    """

    kind: str
    axes: Axes
    layout: Layout
    bytes: int
    forward_s: float
    backward_s: float | None
    widens: bool = False
    forward_runs: int = 1  # in a training step, with micro-batches and any repeat for backward
    backward_runs: int = 1

    @property
    def time_s(self) -> float:
        return self.forward_runs * self.forward_s + self.backward_runs * (self.backward_s or 0.0)

    def collectives(self) -> list[Collective]:
        if self.kind in LOCAL_KINDS:
            return []
        calls = [Collective(self.kind, self.axes, self.bytes, self.forward_s, False)]
        calls *= self.forward_runs
        if self.backward_s is not None:
            kind, size = BACKWARD[self.kind], self.bytes * (1 + self.widens)
            calls += [Collective(kind, self.axes, size, self.backward_s, True)] * self.backward_runs
        return calls


def step_kind(source: Placement, target: Placement) -> str | None:
    """The step between two different placements of one axis, if there is a single one."""
    if source.is_shard:
        return None if target == PARTIAL else ALL_TO_ALL if target.is_shard else ALL_GATHER
    if source == PARTIAL:
        return REDUCE_SCATTER if target.is_shard else ALL_REDUCE
    return SLICE if target.is_shard else KEEP


def _rate(mesh: Mesh, kind: str, axes: Axes) -> tuple[float, float]:
    if kind == KEEP:
        return _VIEW_S, 0.0
    if kind in LOCAL_KINDS:
        return mesh.cluster.device.launch_s, copy_s_per_byte(mesh.cluster.device)
    return collective_rate(mesh, kind, axes)


@dataclass(frozen=True)
class Cargo:
    """A tensor, as far as the price of moving it goes."""

    shape: Shape
    element_bytes: int
    backward: bool
    widens: bool = False  # its gradient is summed at twice the width


class Routes:
    """Shortest paths among some layouts of one tensor, and the layouts between them."""

    def __init__(self, cargo: Cargo, mesh: Mesh, ends: frozenset[Layout], alltoall: bool) -> None:
        self._cargo, self._mesh = cargo, mesh
        self._layouts = _waypoints(cargo.shape, mesh.shape, ends)
        self._index = {layout: index for index, layout in enumerate(self._layouts)}
        self._bytes = cargo.element_bytes * np.array(
            [local_elements(cargo.shape, layout, mesh.shape) for layout in self._layouts], float
        )
        self._direct, self._direct_forward_s = self._single_steps(alltoall)
        self._distance = self._direct.copy()
        np.fill_diagonal(self._distance, 0.0)
        for via in range(len(self._layouts)):  # Floyd-Warshall
            detour = self._distance[:, via, None] + self._distance[via]
            np.minimum(self._distance, detour, out=self._distance)
        self._paths: dict[tuple[Layout, Layout], tuple[Step, ...]] = {}

    def times_s(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> np.ndarray:
        return self._distance[np.ix_(self._indices(sources), self._indices(targets))]

    def forward_s(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> np.ndarray:
        """The part of `times_s` that forward takes, where there is a path."""
        return self._forward_s[np.ix_(self._indices(sources), self._indices(targets))]

    @functools.cached_property
    def _following(self) -> np.ndarray:
        """For each layout and goal, the next layout on the way."""
        hops = np.stack([(row[:, None] + self._distance).argmin(axis=0) for row in self._direct])
        stays = (self._distance == 0) | (self._distance == np.inf)
        return np.where(stays, np.arange(len(hops)), hops)

    @functools.cached_property
    def _forward_s(self) -> np.ndarray:
        here, goals = np.indices(self._distance.shape)
        total_s = np.zeros(here.shape)
        while (moving := here != goals).any():
            following = self._following[here, goals]
            total_s += np.where(moving, self._direct_forward_s[here, following], 0.0)
            here = following
        return total_s

    def local_bytes(self, layouts: Sequence[Layout]) -> np.ndarray:
        return self._bytes[self._indices(layouts)]

    def path(self, source: Layout, target: Layout) -> tuple[Step, ...]:
        if (source, target) not in self._paths:
            steps = []
            here, goal = self._index[source], self._index[target]
            while here != goal:
                following = int(self._following[here, goal])
                steps.append(self._step(here, following))
                here = following
            self._paths[source, target] = tuple(steps)
        return self._paths[source, target]

    def _indices(self, layouts: Sequence[Layout]) -> list[int]:
        return [self._index[layout] for layout in layouts]

    def _step(self, source: int, target: int) -> Step:
        before, after = self._layouts[source], self._layouts[target]
        axes = tuple(axis for axis in self._mesh.axes if before[axis] != after[axis])
        kind = step_kind(before[axes[0]], after[axes[0]])
        assert kind is not None
        size = int(max(self._bytes[source], self._bytes[target]))

        widens = self._cargo.widens and self._cargo.backward and BACKWARD[kind] in _SUMS

        def time_s(of: str, sent: int) -> float:
            latency_s, s_per_byte = _rate(self._mesh, of, axes)
            return latency_s + sent * s_per_byte

        backward_s = time_s(BACKWARD[kind], size * (1 + widens)) if self._cargo.backward else None
        return Step(kind, axes, after, size, time_s(kind, size), backward_s, widens)

    def _single_steps(self, alltoall: bool) -> tuple[np.ndarray, np.ndarray]:
        """The time of each single step, forward and backward together, and forward alone."""
        kind, axes_bits = _step_kinds(self._cargo.shape, self._mesh.shape, self._layouts, alltoall)
        sizes = np.maximum.outer(self._bytes, self._bytes)
        both, forward = (
            _rate_table(self._mesh, backward, self._cargo.widens)[:, kind, axes_bits]
            for backward in (self._cargo.backward, False)
        )
        return both[0] + both[1] * sizes, forward[0] + forward[1] * sizes


routes = functools.lru_cache(maxsize=2048)(Routes)


def _step_kinds(
    shape: Shape, mesh: Shape, layouts: tuple[Layout, ...], alltoall: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of layouts, the code of the step between them, and its axes as bits."""
    held, codes, changes, kind = _differences(layouts)
    # An all-to-all sends blocks that are cut both ways at once.
    blocks_exist = np.full(kind.shape, alltoall)
    for old, new in itertools.product(range(len(mesh)), repeat=2):
        combine = np.array(
            [[can_combine(shape, a, mesh[old], b, mesh[new]) for b in held[new]] for a in held[old]]
        )
        blocks_exist &= combine[codes[old][:, None], codes[new]] | ~(changes[old] & changes[new])
    kind = np.where(blocks_exist | (kind != _KINDS.index(ALL_TO_ALL)), kind, _IMPOSSIBLE)
    return kind, np.sum([changed << axis for axis, changed in enumerate(changes)], axis=0)


@functools.lru_cache(maxsize=512)
def _differences(
    layouts: tuple[Layout, ...],
) -> tuple[list[list[Placement]], list[np.ndarray], np.ndarray, np.ndarray]:
    """A single step makes the same kind of change on every axis that it changes."""
    by_axis = list(zip(*layouts, strict=True))
    held = [sorted(set(placements)) for placements in by_axis]
    codes = [np.array(list(map(h.index, x))) for h, x in zip(held, by_axis, strict=True)]
    kinds = np.stack(
        [
            np.array([[_kind_code(a, b) for b in h] for a in h], np.int8)[code[:, None], code]
            for h, code in zip(held, codes, strict=True)
        ]
    )
    kind = kinds.max(axis=0)
    is_single = ((kinds == 0) | (kinds == kind)).all(axis=0)
    return held, codes, kinds != 0, np.where(is_single, kind, _IMPOSSIBLE)


def _kind_code(source: Placement, target: Placement) -> int:
    if source == target:
        return 0
    kind = step_kind(source, target)
    return _IMPOSSIBLE if kind is None else _KINDS.index(kind)


@functools.lru_cache(maxsize=256)
def _rate_table(mesh: Mesh, backward: bool, widens: bool) -> np.ndarray:
    """Latency and seconds per byte, by kind code and by set of axes as bits."""
    table = np.zeros((2, _IMPOSSIBLE + 1, 2 ** len(mesh.shape)))
    table[0] = np.inf
    for kind, bits in itertools.product(BACKWARD, range(1, table.shape[2])):
        axes = tuple(axis for axis in mesh.axes if bits >> axis & 1)
        rates = [_rate(mesh, kind, axes)]
        if backward:
            latency_s, s_per_byte = _rate(mesh, BACKWARD[kind], axes)
            rates.append((latency_s, s_per_byte * (1 + (widens and BACKWARD[kind] in _SUMS))))
        table[:, _KINDS.index(kind), bits] = np.sum(rates, axis=0)
    return table


@functools.lru_cache(maxsize=2048)
def _waypoints(shape: Shape, mesh: Shape, ends: frozenset[Layout]) -> tuple[Layout, ...]:
    """Every mix of the ends' placements; where those are many, the ends with axes replicated."""
    layouts = set(ends)
    held = [{REPLICATE, *placements} for placements in zip(*layouts, strict=True)]
    if math.prod(map(len, held)) <= _MOST_MIXED_LAYOUTS:
        mixes = itertools.product(*map(sorted, held))
        return tuple(mix for mix in mixes if mix in ends or is_valid(shape, mix, mesh))
    for axis in range(len(mesh)):
        layouts |= {(*layout[:axis], REPLICATE, *layout[axis + 1 :]) for layout in layouts}
    return tuple(sorted(layouts))
