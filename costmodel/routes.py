"""Finds the cheapest sequence of reshards between two layouts, by all-pairs shortest paths.

A reshard's cost is its time in forward plus that of its transpose in backward.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from costmodel.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Rate,
    collective_rate,
    launched,
    times_s,
)
from costmodel.compute import copy_s_per_byte
from costmodel.layout import (
    REPLICATE,
    Axes,
    Layout,
    Placement,
    Shape,
    can_combine,
    is_valid,
    slices,
)
from costmodel.mesh import Mesh
from costmodel.redistribution import BACKWARD, KEEP, LOCAL_KINDS, Reshard, reshard_kind

_REDUCTIONS = (REDUCE_SCATTER, ALL_REDUCE)
_KINDS = ("", *BACKWARD)
_IMPOSSIBLE = len(_KINDS)
_WIDTHS = np.array(
    [1 + (BACKWARD.get(kind) in _REDUCTIONS) for kind in (*_KINDS, "")]
)  # of a gradient
_MOST_MIXED_LAYOUTS = 100
_MOST_ENTRIES = 2**17  # of a temporary array
_VIEW_S = 1e-9  # a view launches nothing, but a path must not take one for no reason


def _rate(mesh: Mesh, kind: str, axes: Axes) -> Rate:
    if kind == KEEP:
        return Rate(_VIEW_S, 0.0)
    if kind in LOCAL_KINDS:
        device = mesh.cluster.device
        return launched(device, Rate(device.kernel_s, copy_s_per_byte(device)))
    return collective_rate(mesh, kind, axes)


@dataclass(frozen=True)
class Payload:
    """What the cost of resharding a tensor depends on. With `backward`, a gradient flows back."""

    shape: Shape
    element_bytes: int
    backward: bool
    widens: bool = False  # its gradient is reduced in float32, at twice the width


class Routes:
    """One tensor's shortest paths among the layouts `ends`, through any that lie between them."""

    def __init__(
        self, payload: Payload, mesh: Mesh, ends: frozenset[Layout], alltoall: bool
    ) -> None:
        self._payload, self.mesh, self.has_backward = payload, mesh, payload.backward
        self._graph = _layout_graph(
            _canonical_shape(payload.shape, mesh.shape, ends), mesh.shape, ends, alltoall
        )
        self._layouts, self._index = self._graph.layouts, self._graph.numbers
        chunks = -(-np.array(payload.shape, int) // self._graph.slices)
        self._bytes = payload.element_bytes * chunks.prod(axis=1, dtype=float)
        self._direct = self._direct_s(backward=False)
        if payload.backward:
            self._direct += self._direct_s(backward=True)
        self._distance = self._direct.copy()
        np.fill_diagonal(self._distance, 0.0)
        for via in range(len(self._layouts)):  # Floyd-Warshall
            detour = self._distance[:, via, None] + self._distance[via]
            np.minimum(self._distance, detour, out=self._distance)
        self._paths: dict[tuple[Layout, Layout], tuple[Reshard, ...]] = {}

    def times_s(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> np.ndarray:
        """A matrix of the best path's time for each pair, or inf where there is none."""
        return self._distance[self._indices(sources)][:, self._indices(targets)]

    def forward_s(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> np.ndarray:
        """The part of `times_s` that forward takes, where there is a path."""
        return self._forward_s[self._indices(sources)][:, self._indices(targets)]

    @functools.cached_property
    def _next_hop(self) -> np.ndarray:
        """For each layout and goal, the next layout on the shortest path."""
        to_goals, size = np.ascontiguousarray(self._distance.T), len(self._layouts)
        rows = max(1, _MOST_ENTRIES // size**2)
        parts = (self._direct[at : at + rows, None] + to_goals for at in range(0, size, rows))
        hops = np.concatenate([part.argmin(axis=2) for part in parts])
        stays = (self._distance == 0) | (self._distance == np.inf)
        return np.where(stays, np.arange(size), hops)

    @functools.cached_property
    def _forward_s(self) -> np.ndarray:
        if not self._payload.backward:
            return np.where(self._distance < np.inf, self._distance, 0.0)
        here, goals = self._next_hop, np.arange(len(self._layouts))
        total_s = np.take_along_axis(self._direct_s(backward=False), here, axis=1)
        total_s[total_s == np.inf] = 0.0
        while (here != goals).any():  # each round doubles the reshards that are summed
            total_s, here = total_s + total_s[here, goals], here[here, goals]
        return total_s

    def beside_longest_s(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> np.ndarray:
        """Each path's time without its longest reshard, as matrices for forward and backward."""
        here, goals = np.broadcast_arrays(*np.ix_(self._indices(sources), self._indices(targets)))
        total_s, longest_s = np.zeros((2, 2, *here.shape))
        while ((after := self._next_hop[here, goals]) != here).any():
            both_s, forward_s = self._distance[here, after], self._forward_s[here, after]
            hop_s = np.array([forward_s, both_s - forward_s])
            longest_s = np.where(both_s > longest_s.sum(axis=0), hop_s, longest_s)
            total_s, here = total_s + hop_s, after
        return np.asarray(total_s - longest_s)

    def gather_latencies_s(
        self, sources: Sequence[Layout], targets: Sequence[Layout], most_bytes: int
    ) -> np.ndarray:
        """The latency that coalescing can save, as matrices for forward and for backward.

        It is 0 unless the path is one all-gather of at most `most_bytes`.
        """
        is_one, rates = self.single_calls(sources, targets, ALL_GATHER)
        is_one &= self.local_bytes(targets) <= most_bytes
        return np.where(is_one, rates[0], 0) * np.array([1, self.has_backward])[:, None, None]

    def single_calls(
        self, sources: Sequence[Layout], targets: Sequence[Layout], *wanted: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which pairs' paths are one collective of these kinds, and those calls' Rates.

        The Rates are indexed [field, direction, source, target].
        """
        pairs = np.ix_(self._indices(sources), self._indices(targets))
        kinds, bits = self._graph.kinds[pairs], self._graph.axes_bits[pairs]
        is_wanted = np.isin(kinds, [_KINDS.index(kind) for kind in wanted])
        rates = [_rate_table(self.mesh, backward)[:, kinds, bits] for backward in (False, True)]
        return is_wanted & (self._next_hop[pairs] == pairs[1]), np.stack(rates, axis=1)

    def local_bytes(self, layouts: Sequence[Layout]) -> np.ndarray:
        return self._bytes[self._indices(layouts)]

    def path(self, source: Layout, target: Layout) -> tuple[Reshard, ...]:
        if (source, target) not in self._paths:
            reshards = []
            here, goal = self._index[source], self._index[target]
            while here != goal:
                next_hop = int(self._next_hop[here, goal])
                reshards.append(self._reshard(here, next_hop))
                here = next_hop
            self._paths[source, target] = tuple(reshards)
        return self._paths[source, target]

    def _indices(self, layouts: Sequence[Layout]) -> list[int]:
        return [self._index[layout] for layout in layouts]

    def _reshard(self, source: int, target: int) -> Reshard:
        before, after = self._layouts[source], self._layouts[target]
        axes = tuple(axis for axis in self.mesh.axes if before[axis] != after[axis])
        kind = reshard_kind(before[axes[0]], after[axes[0]])
        assert kind is not None
        size = int(max(self._bytes[source], self._bytes[target]))

        widens = self._payload.widens and self._payload.backward and BACKWARD[kind] in _REDUCTIONS

        def time_s(of: str, sent: int) -> float:
            return _rate(self.mesh, of, axes).time_s(sent)

        backward_s = time_s(BACKWARD[kind], size * (1 + widens)) if self._payload.backward else None
        return Reshard(kind, axes, after, size, time_s(kind, size), backward_s, widens)

    def _direct_s(self, backward: bool) -> np.ndarray:
        """For each pair of layouts, the time of the one reshard between them or its transpose."""
        sizes, kinds = np.maximum.outer(self._bytes, self._bytes), self._graph.kinds
        if backward and self._payload.widens:
            sizes *= _WIDTHS[kinds]
        return times_s(_rate_table(self.mesh, backward)[:, kinds, self._graph.axes_bits], sizes)


routes = functools.lru_cache(maxsize=2048)(Routes)


class _LayoutGraph(NamedTuple):
    """Layouts, and for each pair the kind of reshard between them and its axes as bits."""

    layouts: tuple[Layout, ...]
    numbers: dict[Layout, int]
    slices: np.ndarray
    kinds: np.ndarray
    axes_bits: np.ndarray


def _canonical_shape(shape: Shape, mesh: Shape, ends: frozenset[Layout]) -> Shape:
    """The smallest shape that allows the same layouts, so that tensors share one graph."""
    periods = _periods(len(shape), mesh, ends)
    return tuple(
        p if size and size % p == 0 else size for size, p in zip(shape, periods, strict=True)
    )


@functools.lru_cache(maxsize=2048)
def _periods(rank: int, mesh: Shape, ends: frozenset[Layout]) -> list[int]:
    """For each dimension, the least size that every Shard of it divides."""
    shards = {pair for layout in ends for pair in zip(layout, mesh, strict=True)}
    return [
        math.lcm(*(held.outer * parts for held, parts in shards if held.dim == dim))
        for dim in range(rank)
    ]


@functools.lru_cache(maxsize=1024)
def _layout_graph(
    shape: Shape, mesh: Shape, ends: frozenset[Layout], alltoall: bool
) -> _LayoutGraph:
    layouts = _intermediate_layouts(shape, mesh, ends)
    held, codes, changes, kinds = _differences(layouts)
    # An all-to-all sends blocks that are cut both ways at once.
    blocks_exist = np.full(kinds.shape, alltoall)
    for old, new in itertools.product(range(len(mesh)), repeat=2):
        combine = np.array(
            [[can_combine(shape, a, mesh[old], b, mesh[new]) for b in held[new]] for a in held[old]]
        )
        blocks_exist &= combine[codes[old][:, None], codes[new]] | ~(changes[old] & changes[new])
    return _LayoutGraph(
        layouts,
        {layout: index for index, layout in enumerate(layouts)},
        np.array([slices(len(shape), layout, mesh) for layout in layouts], int),
        np.where(blocks_exist | (kinds != _KINDS.index(ALL_TO_ALL)), kinds, _IMPOSSIBLE),
        np.sum([changed << axis for axis, changed in enumerate(changes)], axis=0),
    )


def _differences(
    layouts: tuple[Layout, ...],
) -> tuple[list[list[Placement]], list[np.ndarray], np.ndarray, np.ndarray]:
    """Compares layouts pairwise. One reshard makes the same kind of change on all its axes.

    Returns each axis's distinct placements, each layout's index into those, and for each pair of
    layouts the axes that change and the kind of reshard.
    """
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
    kind = reshard_kind(source, target)
    return _IMPOSSIBLE if kind is None else _KINDS.index(kind)


@functools.lru_cache(maxsize=256)
def _rate_table(mesh: Mesh, backward: bool) -> np.ndarray:
    """The fields of a Rate, indexed by the kind of reshard and by its axes as bits."""
    table = np.zeros((len(Rate._fields), _IMPOSSIBLE + 1, 2 ** len(mesh.shape)))
    table[0] = np.inf
    for kind, bits in itertools.product(BACKWARD, range(1, table.shape[2])):
        axes = tuple(axis for axis in mesh.axes if bits >> axis & 1)
        table[:, _KINDS.index(kind), bits] = _rate(mesh, BACKWARD[kind] if backward else kind, axes)
    return table


def _intermediate_layouts(shape: Shape, mesh: Shape, ends: frozenset[Layout]) -> tuple[Layout, ...]:
    """Every mix of the ends' placements or, if those are many, the ends with axes replicated."""
    layouts = set(ends)
    held = [{REPLICATE, *placements} for placements in zip(*layouts, strict=True)]
    if math.prod(map(len, held)) <= _MOST_MIXED_LAYOUTS:
        mixes = itertools.product(*map(sorted, held))
        return tuple(mix for mix in mixes if mix in ends or is_valid(shape, mix, mesh))
    for axis in range(len(mesh)):
        layouts |= {(*layout[:axis], REPLICATE, *layout[axis + 1 :]) for layout in layouts}
    return tuple(sorted(layouts))
