"""A model as a chain of segments, between which a pipeline may be cut, and sums over its spans.

Costs come by op name from the abridged graph, so only this module depends on the model's depth.
"""

import bisect
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from costmodel.pipeline import Pipeline
from planner.graph.dag import Graph, Op
from planner.graph.kinds import RESULTS
from planner.pipeline.placement import anchors, placed_ops
from planner.rewrites.abridging import Abridged

_Key = TypeVar("_Key", bound=Hashable)
_MOST_SEGMENTS = 320
_NEIGHBOURS = 4  # on either side; a cut is left out if one of them sends less than half as much
_WIDEST = 3  # the longest stage, in multiples of the average one
_SHORT = 48  # a chain of so few segments keeps every cut, and allows stages of any length


@functools.lru_cache(maxsize=8)
def _lifetimes(graph: Graph) -> list[tuple[Op, int, int, int]]:
    """Each placed op's outputs, as (op, index, first cut that it crosses, last cut)."""
    position = {op: at for at, op in enumerate(placed_ops(graph))}
    position |= {op: len(position) - 1 for op in graph.ops if op.kind in RESULTS}
    return [
        (op, index, position[op] + 1, max(position.get(use.op, 0) for use in graph.uses[value]))
        for op in placed_ops(graph)
        for index, value in enumerate(op.outputs)
        if graph.uses[value]
    ]


def cut_points(graph: Graph, stages: int) -> tuple[int, ...]:
    """The positions among the placed ops at which a stage may begin.

    Between two ops that take weights, that is where the fewest bytes are live.
    """
    changes = np.zeros(len(placed_ops(graph)) + 1)
    for op, index, first, last in _lifetimes(graph):
        size = op.outputs[index].elements * op.outputs[index].dtype.itemsize * (first <= last)
        changes[first] += size
        changes[last + 1] -= size
    live, pairs = changes.cumsum(), itertools.pairwise(anchors(graph, stages))
    cuts = [a + 1 + int(live[a + 1 : b + 1].argmin()) for a, b in pairs]
    sizes = live[cuts].tolist()
    narrow = [
        cut
        for at, cut in enumerate(cuts)
        if sizes[at] < 2 * min(sizes[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS + 1])
    ]
    cuts = narrow if len(cuts) > _SHORT and len(narrow) >= stages else cuts
    stride = math.ceil(len(cuts) / max(_MOST_SEGMENTS, 4 * stages))
    return tuple(cuts[stride - 1 :: stride])


def cuts_around(graph: Graph, layers: Sequence[str]) -> tuple[int, ...]:
    """The positions among the placed ops at which one of these modules begins or ends."""
    inside = functools.cache(lambda path: [x for x in layers if f"{path}.".startswith(f"{x}.")])
    owners = itertools.pairwise(inside(op.module) for op in placed_ops(graph))
    return tuple(at for at, (before, after) in enumerate(owners, 1) if before != after)


class SegmentChain:
    """The segments between `cuts`. A span is a run of them that one stage may take.

    Arrays over spans are indexed [last segment, segments less one].
    """

    def __init__(self, abridged: Abridged, cuts: tuple[int, ...]) -> None:
        graph = abridged.whole
        self._graph, self._cuts, self.segments = graph, cuts, len(cuts) + 1

        def twin(op: Op) -> str:
            return abridged.stand_ins.get(op.name, (op.name, 0))[0]

        # An op that isn't placed may be needed in several segments, and runs once in a stage.
        needs = {op: 1 << bisect.bisect(cuts, at) for at, op in enumerate(placed_ops(graph))}
        needs |= {op: 1 << len(cuts) for op in graph.ops if op.kind in RESULTS}
        groups: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for op in reversed(graph.ops):
            if (bits := needs.get(op, 0)) == 0:
                for value in op.outputs:
                    for user, _ in graph.uses[value]:
                        bits |= needs[user]
                needs[op] = bits
            groups[bits or 1][twin(op)] += 1
        own = [groups.pop(1 << segment) for segment in range(self.segments)]
        self._names, self._counts = _table([*own, *groups.values()])
        self._shared = [[bits >> at & 1 for at in range(self.segments)] for bits in groups]

        crossing = [Counter[tuple[str, int]]() for _ in range(self.segments + 1)]
        for op, index, first, last in _lifetimes(graph):
            for cut in range(bisect.bisect_left(cuts, first), bisect.bisect(cuts, last)):
                crossing[cut + 1][twin(op), index] += 1
        self.crossing, self._crossings = _table(crossing)
        by_name = {op.name: op for op in abridged.graph.ops}
        values = [by_name[name].outputs[index] for name, index in self.crossing]
        sizes = [x.elements * x.dtype.itemsize * abridged.graph.gets_gradient(x) for x in values]
        self._least_bytes = self.at_cuts(sizes)[1:-1].min()

    def least_sends_s(self, pipeline: Pipeline, count: int) -> float:
        """The least that sends add to a step: each is the smallest message, split perfectly.

        Compute may hide some of each, but not while the pipeline fills and drains.
        """
        size, stages = self._least_bytes / count / pipeline.stage_cluster.devices, pipeline.stages
        virtual, exposed = pipeline.virtual_stages, 1 - pipeline.cluster.device.overlap
        times_s = [pipeline.send_rate(at).time_s(size) for at in range(stages)] * virtual
        turns = exposed * count + (stages - 1) / virtual
        return 2 * sum(times_s[:-1]) * turns / stages if size else 0.0

    def starts(self, stages: int) -> np.ndarray:
        """The first segment of each span; negative where there is no such span."""
        width = self.segments - stages + 1
        if self.segments > _SHORT:
            width = min(width, math.ceil(_WIDEST * self.segments / stages))
        return np.arange(self.segments)[:, None] - np.arange(width)

    def sums(self, figures: Mapping[str, float], starts: np.ndarray) -> np.ndarray:
        """For each span, the sum of its ops' figures."""
        totals = self._counts @ self._column(figures)
        found = _over_spans(totals[: self.segments], starts)
        for total, needed in zip(totals[self.segments :], self._shared, strict=True):
            found += total * (_over_spans(needed, starts) > 0)
        return found

    def tied(self, figures: Mapping[str, float], starts: np.ndarray) -> np.ndarray:
        """The sums over just those ops that another stage has too."""
        found = np.zeros(starts.shape)
        totals = self._counts[self.segments :] @ self._column(figures)
        for total, needed in zip(totals, self._shared, strict=True):
            inside = _over_spans(needed, starts)
            found += total * ((inside > 0) & (inside < sum(needed)))
        return found

    def largest(self, figures: Mapping[str, float], starts: np.ndarray) -> np.ndarray:
        """For each span, the largest of its ops' figures."""
        own = ((self._counts[: self.segments] > 0) * self._column(figures)).max(axis=1)
        return np.maximum.accumulate(own[starts.clip(0)], axis=1)

    def at_cuts(self, sizes: list[int]) -> np.ndarray:
        """Before each segment and after the last, the sum of the `crossing` tensors' sizes."""
        return self._crossings @ np.array(sizes, float)

    def stages_by_name(self, ends: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Each placed op's stage, given the segment at which each stage ends."""
        cuts = [self._cuts[end - 1] for end in ends[:-1]]
        return {
            op.name: (bisect.bisect(cuts, at),) for at, op in enumerate(placed_ops(self._graph))
        }

    def _column(self, figures: Mapping[str, float]) -> np.ndarray:
        return np.array([figures.get(name, 0.0) for name in self._names])


def _table(rows: list[Counter[_Key]]) -> tuple[list[_Key], np.ndarray]:
    columns = {key: at for at, key in enumerate(dict.fromkeys(itertools.chain(*rows)))}
    counts = np.zeros((len(rows), len(columns)))
    for row, counter in zip(counts, rows, strict=True):
        row[[columns[key] for key in counter]] = list(counter.values())
    return list(columns), counts


def _over_spans(figures: np.ndarray | list[int], starts: np.ndarray) -> np.ndarray:
    before = np.concatenate([[0.0], np.cumsum(figures)])
    return before[1:, None] - before[starts.clip(0)]
