"""Lower bounds that need no DP: one device's time and memory, split perfectly over all devices."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from costmodel.cluster import Cluster
from costmodel.mesh import Mesh
from costmodel.pipeline import Pipeline
from planner.pipeline.chain import SegmentChain
from planner.plan.program import whole_name
from planner.search.folding import FoldedGraph
from planner.sharding.pricing import price


class SerialStep(NamedTuple):
    """The step on one device with unlimited memory."""

    time_s: float
    state_bytes: float  # parameters, gradients and optimizer state
    stored_bytes: float  # those without the gradients
    passes_s: float  # the part of `time_s` in forward and backward
    launches_s: float  # kernel launches of one micro-batch, which no sharding shortens
    levels: list[list[float]]  # for each level of checkpointing: recompute's time, and saved bytes
    forward_s: dict[str, float]  # by op
    backward_s: dict[str, float]

    @staticmethod
    def of(folded: FoldedGraph, cluster: Cluster) -> "SerialStep":
        analysis, graph, mesh = folded.analysis, folded.graph, Mesh.of_one(cluster)
        time_s = state_bytes = stored_bytes = passes_s = launches = 0.0
        by_level = np.zeros((len(folded.levels), 2))
        forward_s, backward_s = defaultdict[str, float](float), defaultdict[str, float](float)
        for op, copies in folded.copies.items():
            strategy = analysis.candidates(op, mesh, {})[0]
            cost = price(analysis.cost_keys[op], strategy, mesh, analysis.optimizer)
            time_s += copies * cost.time_s
            state_bytes += copies * (cost.memory.total_bytes - cost.memory.activation_bytes)
            stored_bytes += copies * (cost.memory.parameter_bytes + cost.memory.optimizer_bytes)
            if not op.target:
                continue
            passes_s += copies * (cost.forward_s + cost.backward_s)
            forward_s[whole_name(op.name)] += cost.forward_s
            backward_s[whole_name(op.name)] += cost.backward_s
            if not op.on_host:
                kernels = fused.kernels if (fused := graph.fused.get(op)) else 1
                launches += copies * kernels * (bool(cost.forward_s) + bool(cost.backward_s))
            if graph.weights.isdisjoint(op.outputs):
                saves = folded.multiplicity([op]).before_peak_op
                for sums, level in zip(by_level, folded.levels, strict=True):
                    own = price(level.cost_keys[op], strategy, mesh, analysis.optimizer)
                    is_kept = op not in level.recomputation.dropped
                    sums[0] += copies * own.forward_s * (op in level.recomputation.repeated)
                    sums[1] += saves * own.memory.activation_bytes * is_kept
        totals = time_s, state_bytes, stored_bytes, passes_s, launches * cluster.device.launch_s
        return SerialStep(*totals, by_level.tolist(), forward_s, backward_s)

    def recompute_s(self, room_bytes: float) -> float:
        """The least, by any mix of two levels, for the saved tensors to fit or come nearest."""
        room_bytes = max(room_bytes, min(size for _, size in self.levels))
        return min(
            lean_s + (fast_s - lean_s) * min((room_bytes - lean) / max(full - lean, 1), 1)
            for (fast_s, full), (lean_s, lean) in itertools.product(self.levels, repeat=2)
            if lean <= min(room_bytes, full)
        )


class Floors:
    """Each holds for a pipeline with any count of virtual stages up to its own.

    `chain` gives the segments between which a pipeline may be cut.
    """

    def __init__(
        self, serial: Callable[[Cluster], SerialStep], chain: Callable[[Pipeline], SegmentChain]
    ) -> None:
        self._serial, self._chain = serial, chain
        self.sends_s = functools.cache(self._sends_s)
        self._bottleneck_s = functools.cache(self._longest_segment_s)

    def step_s(self, pipeline: Pipeline, count: int, limit_bytes: float) -> float:
        serial, devices = self._serial(pipeline.cluster), pipeline.cluster.devices
        spare_bytes = devices * limit_bytes - serial.stored_bytes
        in_flight = pipeline.mean_in_flight(range(pipeline.stages), count)
        passes_s = serial.passes_s + serial.recompute_s(spare_bytes * count / in_flight)
        passes_s = max(passes_s / devices, count * serial.launches_s / pipeline.stages)
        even_s = passes_s * (1 + pipeline.bubble(count)) + self.sends_s(pipeline, count)
        return self.uneven_s(pipeline, count, even_s + (serial.time_s - serial.passes_s) / devices)

    def uneven_s(self, pipeline: Pipeline, count: int, even_s: float) -> float:
        """Raises a bound for even stages by what can't be cut:

        time >= one micro-batch's way through all stages + (count - 1) * the longest segment
        """
        if pipeline.stages == 1:
            return even_s
        share = min(pipeline.stages / (count * (1 + pipeline.bubble(count))), 1)
        segment_s = self._bottleneck_s(pipeline) / (count * pipeline.stage_cluster.devices)
        path_s = share * (even_s - self.sends_s(pipeline, count))
        return max(even_s, path_s + (count - 1) * segment_s)

    def _sends_s(self, pipeline: Pipeline, count: int) -> float:
        """Fewer virtual stages than the pipeline's would send less, but have a larger bubble."""
        if pipeline.stages == 1:
            return 0.0
        chain, most = self._chain(pipeline), pipeline.virtual_stages
        passes_s = self._serial(pipeline.cluster).passes_s / pipeline.cluster.devices
        return min(
            chain.least_sends_s(x, count) + passes_s * (x.bubble(count) - pipeline.bubble(count))
            for x in (replace(pipeline, virtual_stages=n) for n in range(min(most, 2), most + 1))
        )

    def _longest_segment_s(self, pipeline: Pipeline) -> float:
        """Micro-batches queue for each pass of a segment, and for both passes of the last."""
        serial, chain = self._serial(pipeline.cluster), self._chain(pipeline)
        alone = np.arange(chain.segments)[:, None]
        forward_s, backward_s = (
            chain.sums(x, alone) for x in (serial.forward_s, serial.backward_s)
        )
        return float(max(forward_s.max(), backward_s.max(), (forward_s + backward_s)[-1, 0]))
