"""The model as the search sees it: abridged and folded, at each count of micro-batches."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from costmodel.cluster import Cluster
from costmodel.communicators import Communicator, communicator_bytes
from costmodel.layout import Shape
from costmodel.mesh import Mesh
from costmodel.pipeline import Pipeline
from planner.graph.dag import Graph, Op
from planner.options import Options
from planner.pipeline.chain import SegmentChain, cut_points
from planner.rewrites.abridging import Abridged, Twin
from planner.rewrites.fusion import with_fusion
from planner.rewrites.micro_batches import SamplesInteract, split_micro_batches
from planner.search.checkpointing import levels
from planner.search.folding import FoldedGraph
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.pins import Demands, demands_in, divide_evenly
from planner.sharding.pricing import price
from planner.sharding.subdimensions import batch_rows

_MOST_MICRO_BATCHES = 64  # that the search tries by itself
_MOST_IN_A_PIPELINE = 512


class UnlikeTwins(Exception):
    """Splitting into micro-batches rewrote a block differently from the one that stands for it."""


class SerialStep(NamedTuple):
    """The step on one device with unlimited memory."""

    time_s: float
    state_bytes: float  # parameters, gradients and optimizer state
    passes_s: float  # the part of `time_s` in forward and backward
    launches_s: float  # kernel launches of one micro-batch, which no sharding shortens
    stored_bytes: float  # parameters and optimizer state
    levels: list[list[float]]  # for each level of checkpointing: recompute's time, and saved bytes

    def recompute_s(self, room_bytes: float) -> float:
        """The least, by any mix of two levels, for the saved tensors to fit or come nearest."""
        room_bytes = max(room_bytes, min(size for _, size in self.levels))
        return min(
            lean_s + (fast_s - lean_s) * min((room_bytes - lean) / max(full - lean, 1), 1)
            for (fast_s, full), (lean_s, lean) in itertools.product(self.levels, repeat=2)
            if lean <= min(room_bytes, full)
        )


class SearchWorkload:
    """Builds each form of the graph when it is first asked for, and keeps it.

    `overlaps` says if collectives overlap with compute. Given `cuts`, pipelines use only those.
    """

    def __init__(
        self,
        abridged: Abridged,
        options: Options,
        demands: Demands,
        overlaps: bool,
        cuts: tuple[int, ...] = (),
    ) -> None:
        self.abridged, self.options = abridged, options
        self.demands, self._overlaps = demands, overlaps
        graph, fixed = abridged.graph, options.recompute
        self.levels = (fixed,) if fixed else levels(graph, abridged.copies(graph))
        self._split = functools.cache(functools.partial(split_micro_batches, abridged.graph))
        self.can_split = functools.cache(self._can_split)
        self._keeps_pins = functools.cache(self._pins_divide)
        self.folded, self.whole = functools.cache(self._folded), functools.cache(self._whole)
        self._by_stages = functools.cache(self._counts)
        self.serial = functools.cache(self._serial)
        self.least_sends_s = functools.cache(self._least_sends_s)
        chain = functools.cache(functools.partial(SegmentChain, abridged))
        self.chain = functools.cache(
            lambda stages: chain(cuts or cut_points(abridged.whole, stages))
        )
        self.base = self.folded(options.micro_batches or 1)  # at the lowest count

    def counts(self, stages: int = 1) -> list[int]:
        return self._by_stages(min(stages, 2))

    def _counts(self, stages: int) -> list[int]:
        """The counts of micro-batches to try: divisors that pins allow, thinned where they crowd.

        A pipeline's may include some that fail `can_split`, which is too slow to ask of them all.
        """
        if self.options.micro_batches:
            return [self.options.micro_batches]
        rows, counts = batch_rows(self.abridged.graph) or 1, [1]
        most = _MOST_IN_A_PIPELINE if stages > 1 else _MOST_MICRO_BATCHES
        for count in range(2, min(rows, most) + 1):
            is_apart = 2 * count >= 3 * counts[-1] or count & (count - 1) == 0
            if rows % count == 0 and is_apart and self._keeps_pins(count):
                counts.append(count)
        return counts if stages > 1 else list(filter(self.can_split, counts))

    def reserved_bytes(self, used: Sequence[Communicator], cluster: Cluster, mesh: Shape) -> int:
        """What NCCL's communicators take off the memory limit. A user's cap counts only tensors."""
        return 0 if self.options.memory else communicator_bytes(used, cluster, mesh)

    def floor_s(self, pipeline: Pipeline, count: int, limit_bytes: int) -> float:
        """A bound without a DP: one device's time and memory split perfectly, with the bubble."""
        serial, devices = self.serial(pipeline.cluster), pipeline.cluster.devices
        spare_bytes = devices * limit_bytes - serial.stored_bytes
        in_flight = pipeline.mean_in_flight(range(pipeline.stages), count)
        passes_s = serial.passes_s + serial.recompute_s(spare_bytes * count / in_flight)
        passes_s = max(passes_s / devices, count * serial.launches_s / pipeline.stages)
        rest_s = (serial.time_s - serial.passes_s) / devices
        sends_s = self.least_sends_s(pipeline, count)
        return passes_s * (1 + pipeline.bubble(count)) + rest_s + sends_s

    def _least_sends_s(self, pipeline: Pipeline, count: int) -> float:
        """Fewer virtual stages than the pipeline's would send less, but have a larger bubble."""
        if pipeline.stages == 1:
            return 0.0
        chain, most = self.chain(pipeline.stages), pipeline.virtual_stages
        passes_s = self.serial(pipeline.cluster).passes_s / pipeline.cluster.devices
        return min(
            chain.least_sends_s(x, count) + passes_s * (x.bubble(count) - pipeline.bubble(count))
            for x in (replace(pipeline, virtual_stages=n) for n in range(min(most, 2), most + 1))
        )

    def _can_split(self, count: int) -> bool:
        """A model that pairs its samples, say, allows some counts and not others."""
        try:
            self._split(count)
        except SamplesInteract:
            return False
        return True

    def _pins_divide(self, count: int) -> bool:
        if not self.demands:
            return True
        return self.can_split(count) and divide_evenly(demands_in(self._split(count), self.demands))

    def _as_run(self, graph: Graph) -> Graph:
        return with_fusion(graph) if self.options.compile else graph

    def _folded(self, count: int) -> FoldedGraph:
        graph = self._as_run(self._split(count))
        analysis = GraphAnalysis(graph, self.options.optimizer, self.options.alltoall)
        copies, demands = self.abridged.copies(graph), demands_in(graph, self.demands)
        return FoldedGraph(analysis, copies, self.levels, demands, self._overlaps)

    def _whole(self, count: int) -> tuple[GraphAnalysis, Mapping[Op, Twin]]:
        """The unabridged graph, and for each of its ops the abridged op that stands for it."""
        abridged, short = self.abridged, self.folded(count).analysis
        if abridged.graph is abridged.whole:
            return short, {op: Twin(op, 0) for op in short.graph.ops}
        graph = self._as_run(split_micro_batches(abridged.whole, count))
        if (twins := abridged.twins(graph, short.graph)) is None:
            raise UnlikeTwins
        return GraphAnalysis(graph, short.optimizer, short.alltoall), twins

    def _serial(self, cluster: Cluster) -> SerialStep:
        analysis, mesh = self.base.analysis, Mesh.of_one(cluster)
        time_s = state_bytes = passes_s = launches = stored_bytes = 0.0
        by_level = np.zeros((len(self.levels), 2))
        for op, copies in self.base.copies.items():
            strategy = analysis.candidates(op, mesh, {})[0]
            cost = price(analysis.cost_keys[op], strategy, mesh, analysis.optimizer)
            time_s += copies * cost.time_s
            state_bytes += copies * (cost.memory.total_bytes - cost.memory.activation_bytes)
            stored_bytes += copies * (cost.memory.parameter_bytes + cost.memory.optimizer_bytes)
            if op.target and analysis.graph.weights.isdisjoint(op.outputs):
                saves = self.base.multiplicity([op]).before_peak_op
                for sums, level in zip(by_level, self.base.levels, strict=True):
                    own = price(level.cost_keys[op], strategy, mesh, analysis.optimizer)
                    is_kept = op not in level.recomputation.dropped
                    sums[0] += copies * own.forward_s * (op in level.recomputation.repeated)
                    sums[1] += saves * own.memory.activation_bytes * is_kept
            if op.target:
                passes_s += copies * (cost.forward_s + cost.backward_s)
            if op.target and not op.on_host:
                kernels = fused.kernels if (fused := analysis.graph.fused.get(op)) else 1
                launches += copies * kernels * (bool(cost.forward_s) + bool(cost.backward_s))
        launches_s, curve = launches * cluster.device.launch_s, by_level.tolist()
        return SerialStep(time_s, state_bytes, passes_s, launches_s, stored_bytes, curve)
